package tunnel

import (
	"bytes"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/crypto/chacha20poly1305"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
)

// sealed returns the message for one packet, which goes no further.
func (s *site) sealed(text string) datagram {
	s.owner().read(s.packet([]byte(text), len(text)))
	return s.step()[0]
}

// forge makes a data message of any plaintext, key and counter.
func forge(key *[32]byte, index uint32, counter uint64, plain []byte) datagram {
	msg := make([]byte, noise.DataHeaderSize)
	noise.PutDataHeader(msg, index, counter)
	cipher, _ := chacha20poly1305.New(key[:])
	return datagram{data: cipher.Seal(msg, append(make([]byte, 4), msg[8:]...), plain, nil)}
}

func TestPaddingIsZerosUpToTheMTU(t *testing.T) {
	_, a, b := connected(t)
	for packet, want := range map[int]int{28: 32, 32: 32, 33: 48, 1408: 1408, 1409: 1420, 1420: 1420, 1421: 1421} {
		text := string(bytes.Repeat([]byte{'x'}, packet-28))
		d := a.sealed(text)
		padded := slices.Concat(a.packet([]byte(text), len(text))[vnet.HeaderSize:], make([]byte, want-packet))
		if s := a.peer.current; !bytes.Equal(d.data, forge(&s.keys.Send, s.remote, s.sent-1, padded).data) {
			t.Errorf("%d bytes were sealed as %d, want %d ending in zeros", packet, len(d.data)-32, want)
		}
		b.answer(d)
		b.wantHeard(text)
	}
}

func TestLargeReadsSurviveFullBatchesAndScratch(t *testing.T) {
	s, a, b := connected(t)
	var want []string
	for _, segment := range []int{1392, 7, 1000, 1392, 30000, 1392} {
		payload := bytes.Repeat([]byte(strconv.Itoa(segment)+"."), 32000)[:64000]
		a.owner().read(a.packet(payload, segment))
		for at := 0; at < len(payload); at += segment {
			want = append(want, string(payload[at:min(at+segment, len(payload))]))
		}
	}
	s.settle()
	b.wantHeard(want...)
}

func TestOnlyFreshAuthenticDataMovesTheEndpoint(t *testing.T) {
	_, a, b := connected(t)
	first, next, home := a.sealed("first"), a.sealed("next"), a.outer
	b.answer(first)
	a.outer.Port++
	b.answer(first)
	b.answer(forge(new([32]byte), a.peer.current.remote, 1<<40, nil))
	b.wantDrops(drop.Replay, 1)
	b.wantDrops(drop.BadTag, 1)
	if b.peer.endpoint != home {
		t.Fatal("a replay or a forgery moved the endpoint")
	}
	b.answer(next) // the forged counter has not slid the window
	b.wantHeard("first", "next")
	b.say("found you")
	a.wantHeard("found you")
}

func TestOvertakenDataLeavesTheEndpoint(t *testing.T) {
	_, a, b := connected(t)
	late, early, home := a.sealed("late"), a.sealed("early"), a.outer
	roamed := inet.Addr{IP: home.IP, Port: home.Port + 1}
	a.outer = roamed
	b.answer(early)
	a.outer = home
	b.answer(late)
	b.wantHeard("early", "late")
	a.outer = roamed
	b.say("still with you")
	a.wantHeard("still with you")
}

func TestSourceCheckFollowsTheRoutes(t *testing.T) {
	_, a, b := connected(t)
	b.editPeer(spec.PeerChange{ReplaceAllowedIPs: true, AllowedIPs: []spec.AllowedIP{{Prefix: netip.MustParsePrefix("10.0.0.0/24")}}})
	a.say("allowed")
	b.change(spec.TunnelChange{Peers: []spec.PeerChange{{PublicKey: spec.Key{9}, AllowedIPs: []spec.AllowedIP{{Prefix: netip.PrefixFrom(a.inner, 32)}}}}})
	a.outer.Port++
	a.say("another's address")
	b.wantHeard("allowed")
	b.wantDrops(drop.SourceNotAllowed, 1)
	if b.peer.endpoint != a.outer || b.peer.drops[drop.SourceNotAllowed] != 1 {
		t.Error("the endpoint must move, and the drop be the peer's")
	}
}

func TestErasedKeyOpensNothing(t *testing.T) {
	_, a, b := connected(t)
	b.owner().receive(forge(new([32]byte), a.peer.current.remote, 5, a.packet([]byte("forged"), 6)[vnet.HeaderSize:]))
	b.owner().tunnels.forgetKeys(b.peer)
	b.step()
	b.wantHeard()
}

func TestECN(t *testing.T) {
	_, a, b := connected(t)
	for _, c := range []struct{ inner, outer, marked uint8 }{
		{vnet.NotECT, vnet.NotECT, vnet.NotECT}, {vnet.ECT1, vnet.ECT1, vnet.CE}, {vnet.ECT0, vnet.ECT0, vnet.CE}, {vnet.CE, vnet.ECT0, vnet.CE},
	} {
		read := a.packet(nil, 0)
		read[vnet.HeaderSize+1] = 0xb8 | c.inner
		a.owner().read(read)
		d := a.step()[0]
		outer := d.path.TOS
		d.path.TOS = vnet.CE
		b.answer(d)
		if got := b.written[len(b.written)-1][1]; outer != c.outer || got != 0xb8|c.marked {
			t.Errorf("%+v: outer TOS %#x, and inner %#x after congestion", c, outer, got)
		}
	}
}

func TestUnroutedPacketsGetFewErrors(t *testing.T) {
	_, a, _ := simulate(t)
	read := a.packet(nil, 0)
	read[vnet.HeaderSize+19] = 99
	for range 1000 {
		a.owner().read(read)
	}
	a.flush()
	a.wantDrops(drop.NoPeer, 1000)
	if n := len(a.written); n < icmpBurst || n > icmpBurst+1 || a.written[0][9] != 1 {
		t.Errorf("%d ICMP errors, want about %d", n, icmpBurst)
	}
}

func TestStagingKeepsTheNewest128Packets(t *testing.T) {
	s, a, b := simulate(t)
	a.owner().read(a.packet(make([]byte, 100), 1))
	var want []string
	for i := range 130 {
		want = append(want, strconv.Itoa(i))
		a.owner().read(a.packet([]byte(want[i]), 3))
		if i == 28 {
			a.wantDrops(drop.PeerQueueFull, 100)
		}
	}
	s.settle()
	b.wantHeard(want[2:]...)
}

func TestFloodsToSilentPeersLeaveRoomForOthers(t *testing.T) {
	s, a, b := simulate(t)
	flood := a.packet(make([]byte, 60000), 60000)
	for range 8 {
		silent := new(Peer)
		for range maxStaged {
			a.in++
			a.owner().tunnels.stage(silent, flood, 1)
		}
	}
	if used := a.gateway.stagedBytes.Load(); used > maxStagedBytes*2/3 {
		t.Errorf("8 peers hold %d bytes", used)
	}
	a.owner().read(flood)
	s.settle()
	if got := len(b.heard()); got != 1 {
		t.Errorf("%d packets arrived, want 1", got)
	}
	for range 1000 {
		a.in++
		a.owner().tunnels.stage(new(Peer), flood, 1)
	}
	if used := a.gateway.stagedBytes.Load(); used > maxStagedBytes {
		t.Errorf("%d bytes are staged", used)
	}
}

func TestStagedPacketsGoWithThePrivateKey(t *testing.T) {
	s, a, _ := simulate(t)
	s.lose = everything
	a.say("waiting")
	a.change(spec.TunnelChange{PrivateKey: new(spec.Key)})
	s.pass(6 * second)
	a.wantDrops(drop.NoEndpoint, 1)
}

// loopback is a Wire that allocates nothing, and hands messages straight on.
type loopback struct {
	to      *simWorker
	scratch []byte
	packet  engine.Packet
	used    int
	written int
}

func (l *loopback) Send(_ *engine.Socket, _ *engine.Path, data []byte, segment int) {
	l.packet = engine.Packet{Data: data, Segment: segment, Remote: l.to.other.outer}
	l.to.tunnels.FromPeer(l.to.device, 0, &l.packet)
}

func (l *loopback) Write(_ *engine.Socket, _ [][]byte, packets int) { l.written += packets }
func (l *loopback) Settle()                                         { l.used = 0 }

func (l *loopback) Reserve(size int) []byte {
	l.used += size
	return l.scratch[l.used-size : l.used]
}

func TestDataPacketsDoNotAllocate(t *testing.T) {
	s := newSim(t)
	s.connect()
	from, to := s.a.owner().tunnels, s.b.owner().tunnels
	wire := &loopback{to: s.b.owner(), scratch: make([]byte, 1<<20)}
	from.Wire, to.Wire, s.b.device.USO = wire, wire, true
	reads := []engine.Packet{{Data: s.a.packet(make([]byte, 100), 100)}, {Data: s.a.packet(make([]byte, 40*1392), 1392)}}
	allocations := testing.AllocsPerRun(100, func() {
		for i := range 8 {
			from.FromTUN(s.a.device, &reads[i%2])
		}
		from.Flush()
		to.Flush()
		wire.Settle()
	})
	if want := 101 * 4 * 41; allocations != 0 || wire.written != want {
		t.Errorf("%v allocations a batch, and %d packets of %d", allocations, wire.written, want)
	}
}
