package tunnel

import (
	"bytes"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/spec"
)

func TestMovesNeedNoHandshakeAndLoseNothing(t *testing.T) {
	s, a, b := connected(t)
	var want []string
	say := func() {
		want = append(want, strconv.Itoa(len(want)))
		a.owner().read(a.packet([]byte(want[len(want)-1]), 10))
	}
	for i := range 40 {
		mover := []*site{a, a, b}[i%3]
		say()
		mover.release()
		say()
		s.pass(second)
		mover.adopt()
	}
	s.settle()
	b.wantHeard(want...)
	a.wantSent(noise.TypeInitiation, 0)
}

// The simulation checks every nonce. This makes it do so amid moves, replays,
// losses, a slow pool, rekeys and changes, with batches left open across them.
func TestNoNonceRepeatsWhateverHappens(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSim(t)
		s.b.editPeer(spec.PeerChange{Endpoint: s.a.outer.Netip()})
		said := 0
		for range 150 {
			e := []*site{s.a, s.b}[rapid.IntRange(0, 1).Draw(t, "site")]
			w := e.workers[rapid.IntRange(0, 1).Draw(t, "worker")]
			switch action := rapid.Uint32().Draw(t, "action") % 16; action {
			case 0, 1, 2:
				said++
				w.read(e.packet([]byte(strconv.Itoa(said)), 10))
			case 3, 4:
				if sent := e.other.sent; len(sent) > 0 {
					w.receive(sent[max(0, len(sent)-1-rapid.IntRange(0, 20).Draw(t, "age"))])
				}
			case 5:
				if e.moving {
					e.adopt()
				} else {
					e.release()
				}
			case 6:
				e.work()
			case 7:
				s.deliver()
			case 8:
				s.intercept()
			case 9, 10:
				s.a.flush()
				s.b.flush()
				s.now += rapid.SampledFrom([]time.Duration{21 * time.Millisecond, 6 * second, 16 * second, 121 * second, 170 * second}).Draw(t, "time")
				e.tick()
			case 11:
				e.adopt()
				e.change(spec.TunnelChange{PrivateKey: new(spec.Key)})
				e.change(spec.TunnelChange{PrivateKey: &e.key})
			case 12:
				e.adopt()
				e.change(spec.TunnelChange{ReplacePeers: true})
				e.addPeer()
				e.editPeer(spec.PeerChange{Endpoint: e.other.outer.Netip(), Keepalive: new(uint16(5))})
			default:
				s.settle()
			}
		}
		s.audit()
		for _, e := range []*site{s.a, s.b} {
			seen := map[string]bool{}
			for _, text := range e.heard() {
				if seen[text] {
					t.Fatalf("packet %q arrived twice", text)
				}
				seen[text] = true
			}
		}
		// Whatever state that left, the timers alone mend it.
		s.a.say("probe")
		s.pass(30 * second)
		s.b.heard()
		s.a.say("mended")
		s.pass(6 * second)
		s.b.wantHeard("mended")
	})
}

// FuzzPackets gives a connected gateway the bytes as a read from its TUN, as a
// train from the network, with a live index, and as the plaintext of its peer.
func FuzzPackets(f *testing.F) {
	s := newSim(f)
	s.a.say("seed")
	for _, d := range append(s.a.sent, s.b.sent...) {
		f.Add(d.data, uint16(len(d.data)))
	}
	f.Add(s.a.packet(make([]byte, 300), 100)[vnet.HeaderSize:], uint16(32))
	f.Add(s.b.packet(make([]byte, 300), 100), uint16(64))
	s.b.device.USO = true
	f.Fuzz(func(t *testing.T, data []byte, segment uint16) {
		if len(data) > 65535 {
			return
		}
		s.t = t
		w, theirs := s.b.owner(), s.a.peer.current
		w.read(bytes.Clone(data))
		for _, aimed := range []bool{false, true} {
			train := engine.Packet{Data: bytes.Clone(data), Segment: max(1, int(segment)), Remote: s.a.outer}
			if aimed && len(data) >= 16 {
				noise.PutDataHeader(train.Data, theirs.remote, noise.DataCounter(data))
				train.Data[0] = data[0]
			}
			w.in += train.Count()
			w.tunnels.FromPeer(w.device, 0, &train)
		}
		for range 2 {
			w.receive(forge(&theirs.keys.Send, theirs.remote, theirs.sent, data))
			theirs.sent++
		}
		s.audit()
		s.a.sent, s.b.sent, s.a.written, s.b.written = nil, nil, nil, nil
		clear(s.nonces)
	})
}
