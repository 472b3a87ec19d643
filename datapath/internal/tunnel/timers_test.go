package tunnel

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"weir/datapath/internal/noise"
	"weir/internal/drop"
	"weir/internal/spec"
)

// The tests spell out the protocol's times, so that a wrong constant fails them.
const (
	second = time.Second
	slack  = 334*time.Millisecond + simTick
)

func simulate(t *testing.T) (s *sim, a, b *site) {
	s = newSim(t)
	t.Cleanup(func() {
		if !t.Failed() {
			s.audit()
		}
	})
	return s, s.a, s.b
}

func connected(t *testing.T) (s *sim, a, b *site) {
	s, a, b = simulate(t)
	s.connect()
	return s, a, b
}

func everything(*datagram) bool { return true }

func within(t *testing.T, what string, got, least, spread time.Duration) {
	t.Helper()
	if got < least || got > least+spread {
		t.Fatalf("%s after %v, want %v to %v", what, got, least, least+spread)
	}
}

func TestInitiatorRekeysOnSendingAfter120Seconds(t *testing.T) {
	s, a, b := connected(t)
	s.pass(120*second - simTick)
	a.say("early")
	s.pass(simTick)
	b.say("a responder never does")
	a.wantSent(noise.TypeInitiation, 0)
	b.wantSent(noise.TypeInitiation, 0)
	old := a.peer.current
	a.say("due")
	a.wantSent(noise.TypeInitiation, 1)
	b.wantHeard("early", "due")
	if a.peer.previous != old || a.peer.handshakes != 2 || b.peer.handshakes != 2 {
		t.Errorf("%d and %d handshakes, want 2 and the old keys kept", a.peer.handshakes, b.peer.handshakes)
	}
}

func TestInitiatorRekeysOnceOnReceivingAfter165Seconds(t *testing.T) {
	s, a, b := connected(t)
	s.lose = func(d *datagram) bool { return d.kind() == noise.TypeInitiation }
	s.pass(165*second - simTick)
	b.say("early")
	a.wantSent(noise.TypeInitiation, 0)
	s.pass(simTick)
	b.say("due")
	a.wantSent(noise.TypeInitiation, 1)
	s.pass(6 * second)
	b.say("again")
	if a.peer.initiations != 2 {
		t.Errorf("%d attempts counted, want 2: more data must not start anew", a.peer.initiations)
	}
}

func TestKeysDieAt180Seconds(t *testing.T) {
	s, a, b := connected(t)
	s.lose = func(d *datagram) bool { return d.from == a }
	s.pass(180*second - simTick)
	b.say("in time")
	b.owner().read(b.packet([]byte("late"), 4))
	b.flush()
	s.now += simTick
	b.say("staged")
	a.wantHeard("in time")
	a.wantDrops(drop.KeyExpired, 1)
	b.wantSent(noise.TypeData, 2)
	s.lose = nil
	s.pass(6 * second)
	a.wantHeard("staged")
}

func TestEitherSideRekeysAndStopsByCounter(t *testing.T) {
	s, a, b := connected(t)
	s.pass(5 * second)
	s.lose = func(d *datagram) bool { return d.kind() == noise.TypeInitiation }
	b.peer.current.sent = 1<<60 - 1
	b.say("before")
	b.wantSent(noise.TypeInitiation, 0)
	b.say("after")
	b.wantSent(noise.TypeInitiation, 1)
	b.peer.current.sent = 1<<64 - 1<<13 - 2
	b.owner().read(b.packet([]byte("two packets"), 6))
	b.say("last")
	b.say("one more")
	a.wantHeard("before", "after", "last")
}

func TestTwentyAttemptsFiveSecondsApart(t *testing.T) {
	s, a, _ := simulate(t)
	s.lose = everything
	a.say("lost")
	s.pass(200 * second)
	sent := a.wantSent(noise.TypeInitiation, 20)
	for i := 1; i < len(sent); i++ {
		within(t, "a retry", sent[i].at-sent[i-1].at, 5*second, slack)
	}
	a.wantDrops(drop.HandshakeTimeout, 1)
	if len(a.sessions()) != 0 || a.peer.due != 0 {
		t.Error("a session or a timer outlived the attempt")
	}
}

func TestTrafficRestartsTheCountButNotThePause(t *testing.T) {
	s, a, _ := simulate(t)
	s.lose = everything
	for range 12 {
		a.say("lost")
		s.pass(second)
	}
	a.wantSent(noise.TypeInitiation, 3)
	s.pass(200 * second)
	a.wantSent(noise.TypeInitiation, 23)
}

func TestPauseCountsFromWhenTheInitiationLeaves(t *testing.T) {
	s, a, _ := simulate(t)
	s.lose = everything
	a.owner().read(a.packet(nil, 0))
	s.now += 3 * second // in the pool's queue
	s.pass(7 * second)
	sent := a.wantSent(noise.TypeInitiation, 2)
	within(t, "a retry", sent[1].at-sent[0].at, 5*second, slack)
}

func TestNoInitiationWithinFiveSecondsOfAResponse(t *testing.T) {
	s, a, b := simulate(t)
	s.lose = func(d *datagram) bool { return d.from == a && len(a.sent) > 1 }
	a.say("lost")
	b.say("may not use unconfirmed keys")
	b.wantSent(noise.TypeData, 0)
	s.pass(6 * second)
	within(t, "the initiation", b.wantSent(noise.TypeInitiation, 1)[0].at-b.sent[0].at, 5*second, slack)
}

func TestKeepaliveAcknowledgesDataOnly(t *testing.T) {
	s, a, b := connected(t)
	start := s.now
	a.say("data")
	s.pass(100 * second)
	keepalive := b.wantSent(noise.TypeData, 1)[0]
	within(t, "the keepalive", keepalive.at-start, 10*second, 0)
	if len(keepalive.data) != 32 || len(a.sent) != 1 {
		t.Errorf("a keepalive of %d bytes, and %d messages the other way", len(keepalive.data), len(a.sent))
	}
}

func TestAnAnswerMakesTheKeepaliveNeedless(t *testing.T) {
	s, a, b := connected(t)
	a.say("question")
	s.pass(9 * second)
	b.say("answer")
	s.pass(60 * second)
	b.wantSent(noise.TypeData, 1)
}

func TestOneWayStreamNeedsNoHandshake(t *testing.T) {
	s, a, b := connected(t)
	for range 100 {
		a.say("data")
		s.pass(second)
	}
	s.pass(19 * second)
	a.wantSent(noise.TypeInitiation, 0)
	b.wantSent(noise.TypeData, 11)
}

func TestSilenceStartsAHandshakeFromAnyAddress(t *testing.T) {
	s, a, _ := connected(t)
	s.lose = everything
	start := s.now
	a.say("first")
	s.pass(10 * second)
	a.say("does not put it off")
	s.pass(6 * second)
	initiation := a.wantSent(noise.TypeInitiation, 1)[0]
	within(t, "the initiation", initiation.at-start, 15*second, slack)
	if a.sent[0].path.Local != a.outer.IP || !initiation.path.Local.IsZero() {
		t.Errorf("data left from %v and the initiation from %v", a.sent[0].path.Local, initiation.path.Local)
	}
}

func TestKeysAreErasedAfter540Seconds(t *testing.T) {
	s, a, b := connected(t)
	held := []*session{a.peer.current, b.peer.current}
	s.pass(540*second - simTick)
	if !held[0].keyed || !held[1].keyed {
		t.Fatal("erased early")
	}
	s.pass(simTick)
	for i, e := range []*site{a, b} {
		if held[i].keys != (noise.Keys{}) || len(e.indexes)+len(e.sent) != 0 || e.peer.due != 0 {
			t.Errorf("site %d kept a key, an index or a timer, or spoke", i)
		}
	}
}

func TestPersistentKeepalive(t *testing.T) {
	s, a, b := simulate(t)
	start := s.now
	a.editPeer(spec.PeerChange{Keepalive: new(uint16(7))})
	s.settle()
	s.pass(10 * second)
	b.owner().tunnels.sendKeepalive(b.peer) // traffic either way restarts it
	s.settle()
	s.pass(15 * second)
	a.editPeer(spec.PeerChange{Keepalive: new(uint16(0))})
	s.pass(60 * second)
	var got []time.Duration
	for _, d := range a.sentOf(noise.TypeData) {
		got = append(got, d.at-start)
	}
	if want := []time.Duration{0, 7 * second, 17 * second, 24 * second}; !slices.Equal(got, want) {
		t.Errorf("keepalives at %v, want %v", got, want)
	}
}

func TestPersistentKeepaliveOutlastsAnOutage(t *testing.T) {
	s, a, b := connected(t)
	a.editPeer(spec.PeerChange{Keepalive: new(uint16(25))})
	s.lose = everything
	s.pass(1000 * second)
	s.lose = nil
	s.pass(26 * second)
	if a.peer.current == nil || b.peer.current == nil {
		t.Error("the tunnel did not come back")
	}
}

func TestTickStopsAtItsLimit(t *testing.T) {
	s, a, _ := simulate(t)
	w, b := a.owner().tunnels, &a.buckets[a.peer.bucket]
	for range 5 {
		p := &Peer{bucket: a.peer.bucket}
		w.arm(p, &p.eraseAt, second)
	}
	s.now += second
	if got := []int{w.Tick(b, 3), w.Tick(b, 3), w.Tick(b, 3)}; !slices.Equal(got, []int{3, 2, 0}) {
		t.Errorf("ticks served %v peers", got)
	}
}

func TestHeapKeepsTheEarliestFirst(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var h peerHeap
		peers := make([]Peer, 40)
		for range 300 {
			h.setDue(&peers[rapid.IntRange(0, len(peers)-1).Draw(t, "peer")], time.Duration(rapid.IntRange(0, 30).Draw(t, "due")))
			listed := 0
			for i := range peers {
				if p := &peers[i]; p.due != 0 {
					listed++
					if h[p.position] != (duePeer{p.due, p}) || h[max(p.position-1, 0)/2].due > p.due {
						t.Fatalf("peer %d is out of place", i)
					}
				}
			}
			if listed != len(h) {
				t.Fatalf("%d entries for %d peers", len(h), listed)
			}
		}
	})
}
