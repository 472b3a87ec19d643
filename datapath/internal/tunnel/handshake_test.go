package tunnel

import (
	"bytes"
	"sync"
	"testing"
	"time"

	"weir/datapath/internal/noise"
	"weir/internal/drop"
	"weir/internal/spec"
)

// answer gives s a message and returns what it sends, which goes no further.
func (s *site) answer(d datagram) []datagram {
	s.owner().receive(d)
	return s.step()
}

func (s *site) step() []datagram {
	s.flush()
	s.work()
	s.flush()
	return s.intercept()
}

// initiation makes s initiate now, whatever its timers say.
func (s *site) initiation() datagram {
	s.peer.quietUntil = 0
	s.owner().tunnels.initiate(s.peer)
	return s.step()[0]
}

func TestHandshakeInBothRoles(t *testing.T) {
	_, a, b := simulate(t)
	b.say("nowhere to go")
	b.wantDrops(drop.NoEndpoint, 1)
	b.written = nil // an ICMP error
	a.say("ping")
	b.say("pong")
	b.wantHeard("ping")
	a.wantHeard("pong")
	for _, d := range []datagram{a.wantSent(noise.TypeInitiation, 1)[0], b.wantSent(noise.TypeResponse, 1)[0]} {
		if d.path.TOS != 0x88 {
			t.Errorf("a handshake has TOS %#x", d.path.TOS)
		}
	}
	a.wantSent(noise.TypeData, 1) // no keepalive, as data confirmed the keys
}

func TestWrongKeysGetNoSession(t *testing.T) {
	s, a, b := simulate(t)
	b.editPeer(spec.PeerChange{PresharedKey: &spec.Key{8}})
	a.say("secret")
	a.wantDrops(drop.BadHandshake, 1)
	b.editPeer(spec.PeerChange{Remove: true})
	s.pass(6 * second)
	b.wantDrops(drop.UnknownPeer, 1)
	b.change(spec.TunnelChange{PrivateKey: &spec.Key{1: 9}})
	s.pass(5 * second)
	b.wantDrops(drop.BadMAC1, 1)
	a.wantSent(noise.TypeData, 0)
	b.wantSent(noise.TypeResponse, 1)
}

func TestCrossingInitiations(t *testing.T) {
	for _, late := range []string{"neither", "one response", "one initiation"} {
		t.Run(late, func(t *testing.T) {
			s, a, b := simulate(t)
			b.editPeer(spec.PeerChange{Endpoint: a.outer.Netip()})
			var held []datagram
			s.lose = func(d *datagram) bool {
				hold := d.from == a && (late == "one response" && d.kind() == noise.TypeResponse || late == "one initiation" && d.kind() == noise.TypeInitiation)
				if hold {
					held = append(held, *d)
				}
				return hold
			}
			b.owner().read(b.packet([]byte("b1"), 2))
			a.say("a1")
			s.lose, s.flight = nil, held
			s.settle()
			a.say("a2")
			b.say("b2")
			a.wantHeard("b1", "b2")
			b.wantHeard("a1", "a2")
			s.pass(60 * second)
			a.wantSent(noise.TypeInitiation, 1)
			b.wantSent(noise.TypeInitiation, 1)
		})
	}
}

func TestOldKeysServeUntilTheNewAreConfirmed(t *testing.T) {
	s, a, b := connected(t)
	s.pass(second)
	a.owner().read(a.packet([]byte("slow"), 4))
	slow := a.step()[0]
	confirmation := a.answer(b.answer(a.initiation())[0])[0]
	old := b.peer.current
	b.say("under the old keys")
	a.wantHeard("under the old keys")
	if old.sent != 1 {
		t.Fatal("the responder sent with keys that were not confirmed")
	}
	b.answer(confirmation)
	b.answer(slow)
	b.wantHeard("slow")
	if b.peer.previous != old || b.peer.next != nil {
		t.Error("the confirmation did not rotate the keys")
	}
}

func TestInitiationsAreNotReplayedOrRushed(t *testing.T) {
	s, a, b := simulate(t)
	first := a.initiation()
	s.now += second
	newer := a.initiation()
	s.now += second
	newest := a.initiation()
	b.answer(newer)
	s.now += 20 * time.Millisecond
	b.answer(newest)
	b.wantDrops(drop.HandshakeRate, 1)
	s.now += time.Millisecond
	a.outer.Port++
	b.answer(first)
	b.answer(newer)
	b.wantDrops(drop.HandshakeReplay, 2)
	if b.peer.endpoint == a.outer {
		t.Error("a replay moved the endpoint")
	}
	b.answer(newest)
	b.wantSent(noise.TypeResponse, 2)
}

func TestPoolMayFinishOutOfOrder(t *testing.T) {
	s, a, b := simulate(t)
	for range 2 {
		s.now += second
		b.owner().receive(a.initiation())
	}
	b.work()
	work := b.owner().inbox.work
	work[0], work[1] = work[1], work[0]
	a.say("hello")
	b.wantHeard("hello")
	b.wantDrops(drop.HandshakeReplay, 1)
}

func TestAResponseInstallsKeysOnce(t *testing.T) {
	s, a, b := simulate(t)
	a.owner().read(a.packet([]byte("first"), 5))
	response := b.answer(a.step()[0])[0]
	forged := response
	forged.data = bytes.Clone(response.data)
	forged.data[20] ^= 1
	a.owner().receive(forged)
	a.owner().receive(response)
	a.stranger().receive(response) // in the pool together with the first
	s.settle()
	a.say("second")
	a.answer(response)
	a.say("third")
	b.wantHeard("first", "second", "third")
	a.wantDrops(drop.BadMAC1, 1)
	a.wantDrops(drop.HandshakeReplay, 2)
}

func TestHandshakeUnderWayDiesWithItsPeerOrKey(t *testing.T) {
	for name, revoke := range map[string]func(*site){
		"peer": func(s *site) { s.editPeer(spec.PeerChange{Remove: true}) },
		"key":  func(s *site) { s.change(spec.TunnelChange{PrivateKey: &spec.Key{1: 9}}) },
	} {
		t.Run(name, func(t *testing.T) {
			s, a, b := simulate(t)
			response := b.answer(a.initiation())[0]
			a.owner().receive(response)
			a.flush()
			s.now += second
			a.owner().receive(b.initiation())
			a.owner().tunnels.submit(&handshake{step: stepInitiate, device: a.device, identity: a.device.identity.Load(), peer: a.peer})
			revoke(a)
			if sent := a.step(); len(sent)+len(a.indexes) != 0 {
				t.Errorf("%d messages sent and %d indexes listed", len(sent), len(a.indexes))
			}
		})
	}
}

func TestRemovalErasesSecretsAndSealsTheBatchFirst(t *testing.T) {
	s, a, b := connected(t)
	held := a.peer.current
	a.owner().read(a.packet([]byte("in the batch"), 100))
	a.editPeer(spec.PeerChange{Remove: true})
	s.settle()
	b.wantHeard("in the batch")
	b.say("revoked")
	a.wantDrops(drop.UnknownIndex, 1)
	if p := a.peer; held.keys != (noise.Keys{}) || p.psk != (spec.Key{}) || p.secret != (noise.Secret{}) || p.due != 0 {
		t.Error("a secret or a timer outlived its peer")
	}
}

// flood puts s under load with copies of an initiation.
func (s *site) flood(d datagram) {
	for range loadThreshold {
		s.owner().receive(d)
	}
}

func TestCookiesUnderLoad(t *testing.T) {
	s, a, b := simulate(t)
	old := a.initiation()
	b.answer(old)
	s.now += second
	b.flood(old)
	b.owner().receive(a.initiation())
	s.settle()
	reply := b.wantSent(noise.TypeCookieReply, 1)[0]
	if reply.path.TOS != 0 || reply.path.Local != b.outer.IP || a.peer.cookie.Expires == 0 {
		t.Fatalf("the reply took %+v; drops %v", reply.path, a.drops.Named())
	}
	a.wantSent(noise.TypeInitiation, 2) // the cookie waits for the timer

	s.now += second - time.Millisecond
	proved := a.initiation()
	a.outer.Port++
	b.answer(proved)
	b.wantDrops(drop.CookieRequired, 2)
	a.outer.Port--
	b.answer(proved)
	b.wantSent(noise.TypeResponse, 2)

	s.now += time.Millisecond
	b.answer(old)
	b.wantDrops(drop.CookieRequired, 2) // the load is over
}

func TestResponsesNeedCookiesToo(t *testing.T) {
	s, a, b := connected(t)
	s.now += second
	a.gateway.loadedUntil.Store(int64(s.now + time.Minute))
	s.flight = []datagram{a.initiation()}
	s.pass(6 * second)
	a.wantDrops(drop.CookieRequired, 1)
	if b.peer.handshakes != 2 {
		t.Errorf("%d handshakes, want 2", b.peer.handshakes)
	}
}

func TestOnlyFailuresUseUpAnAllowance(t *testing.T) {
	s, a, b := simulate(t)
	b.gateway.limiter = noise.NewLimiter([2]uint64{}, 1, 3)
	b.gateway.loadedUntil.Store(int64(s.now + time.Minute))
	a.answer(b.answer(a.initiation())[0])
	var last datagram
	for range 10 {
		s.now += 21 * time.Millisecond
		last = a.initiation()
		b.answer(last)
	}
	b.wantSent(noise.TypeResponse, 10)
	for range 10 {
		b.answer(last)
	}
	b.wantDrops(drop.HandshakeReplay, 3)
	b.wantDrops(drop.HandshakeRate, 7)
}

func TestQueueIsBoundedAndSkipsWhatWaitedTooLong(t *testing.T) {
	s, a, b := simulate(t)
	b.gateway.loadedUntil.Store(int64(s.now + time.Minute))
	b.gateway.limiter = noise.NewLimiter([2]uint64{}, 1, handshakeQueue+1)
	a.answer(b.answer(a.initiation())[0])
	proved := a.initiation()
	for range handshakeQueue + 10 {
		b.owner().receive(proved)
	}
	b.wantDrops(drop.HandshakeQueueFull, 10)
	s.now += 5 * second
	b.step()
	b.wantDrops(drop.HandshakeQueueFull, handshakeQueue+10)
	s.pass(second)
	b.wantSent(noise.TypeResponse, 1)
}

func TestHandshakeWaitsForAMovingBucket(t *testing.T) {
	s, a, b := simulate(t)
	b.release()
	a.say("hello")
	b.wantSent(noise.TypeResponse, 0)
	b.adopt()
	s.settle()
	b.wantHeard("hello")
}

func TestPoolRingsForEveryResult(t *testing.T) {
	_, a, b := simulate(t)
	const copies = 2*resultsPerRing + 3
	initiation, w, rung := a.initiation(), b.owner(), make(chan struct{}, copies)
	w.inbox.Ring = func() { rung <- struct{}{} }
	for range copies {
		w.receive(initiation)
	}
	var pool sync.WaitGroup
	stop := make(chan struct{})
	defer pool.Wait()
	defer close(stop)
	for range 2 {
		pool.Go(func() { b.gateway.Serve(stop) })
	}
	for range copies {
		select {
		case <-rung:
			w.tunnels.TakeHandshakes()
		case <-time.After(time.Minute):
			t.Fatal("a result was left without a ring")
		}
	}
	b.flush()
	b.wantSent(noise.TypeResponse, 1)
	b.wantDrops(drop.HandshakeReplay, copies-1)
}
