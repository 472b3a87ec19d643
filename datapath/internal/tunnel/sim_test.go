package tunnel

import (
	"encoding/binary"
	"flag"
	"net/netip"
	"slices"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

func init() { _ = flag.Set("rapid.seed", "1") }

const (
	simTick    = 50 * time.Millisecond
	simBuckets = 4
	simMTU     = 1420
)

// failer is a *testing.T or a *rapid.T.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// sim is two gateways that are each other's peer, on a simulated clock. Only a
// knows the other's endpoint at first. Every data message is checked as it
// leaves: it must open under a real key, with a nonce never seen before.
type sim struct {
	t      failer
	now    clock.Instant
	a, b   *site
	flight []datagram
	lose   func(*datagram) bool
	nonces map[nonce]bool
}

type nonce struct {
	key     [32]byte
	counter uint64
}

type datagram struct {
	from *site
	at   clock.Instant
	path engine.Path
	data []byte
}

func (d *datagram) kind() noise.Type {
	kind, _ := noise.Classify(d.data)
	return kind
}

// site is a node with two workers and one tunnel.
type site struct {
	*sim
	gateway *Gateway
	device  *Device
	peer    *Peer
	other   *site
	key     spec.Key
	outer   inet.Addr
	inner   netip.Addr

	workers [2]*simWorker
	buckets [simBuckets]Bucket
	route   [simBuckets]int
	moving  bool // no worker has the peer's bucket
	passed  []passed
	indexes map[uint32]int // as steering knows them

	drops   drop.Counts
	in, out int
	sent    []datagram
	written [][]byte // to the TUN, without the virtio-net header
}

type passed struct {
	bucket uint16
	kind   engine.Kind
	packet engine.Packet
}

func (s *site) SetIndex(index uint32, bucket int) { s.indexes[index] = bucket }
func (s *site) ClearIndex(index uint32)           { delete(s.indexes, index) }

func newSim(t failer) *sim {
	s := &sim{t: t, now: time.Hour, nonces: map[nonce]bool{}}
	s.a, s.b = s.newSite(1), s.newSite(2)
	s.a.other, s.b.other = s.b, s.a
	s.a.addPeer()
	s.b.addPeer()
	s.a.editPeer(spec.PeerChange{Endpoint: s.b.outer.Netip()})
	return s
}

func (s *sim) newSite(n byte) *site {
	e := &site{
		sim: s, key: spec.Key{1: n}, inner: netip.AddrFrom4([4]byte{10, 0, 0, n}), indexes: map[uint32]int{},
		outer: inet.Addr{IP: inet.IPv4([4]byte{192, 0, 2, n}), Port: 51820},
	}
	e.gateway = NewGateway(simBuckets, e)
	e.gateway.wall = func() time.Time { return time.Unix(1e9, 0).Add(s.now) }
	e.device = e.gateway.NewDevice(1)
	e.device.MTU.Store(simMTU)
	for id := range e.workers {
		w := &simWorker{site: e, id: id, scratch: make([]byte, 128<<10)}
		w.inbox.Ring = func() {}
		w.tunnels = e.gateway.NewWorker(Config{ID: id, Host: w, Wire: w, Inbox: &w.inbox, Now: &s.now, Drops: &e.drops})
		w.tunnels.Ports[1] = Port{Device: e.device, TUN: new(engine.Socket), V4: new(engine.Socket)}
		e.workers[id] = w
	}
	e.change(spec.TunnelChange{PrivateKey: &e.key})
	return e
}

func (s *site) addPeer() {
	s.editPeer(spec.PeerChange{PresharedKey: &spec.Key{7}, AllowedIPs: []spec.AllowedIP{{Prefix: netip.PrefixFrom(s.other.inner, 32)}}})
	s.peer = s.device.Peer(noise.PublicKey(&s.other.key))
}

func (s *site) editPeer(c spec.PeerChange) {
	c.PublicKey = noise.PublicKey(&s.other.key)
	s.change(spec.TunnelChange{Peers: []spec.PeerChange{c}})
}

func (s *site) change(c spec.TunnelChange) {
	for _, e := range s.device.Change(&c).Edits {
		s.workers[s.route[e.Peer.bucket]].tunnels.Apply(&e)
	}
	s.flush()
}

func (s *site) owner() *simWorker    { return s.workers[s.route[s.peer.bucket]] }
func (s *site) stranger() *simWorker { return s.workers[1-s.route[s.peer.bucket]] }

// release and adopt are the two halves of a move of the peer's bucket.
func (s *site) release() {
	s.flush()
	s.route[s.peer.bucket], s.moving = 1-s.route[s.peer.bucket], true
}

func (s *site) adopt() {
	s.moving = false
	s.flush()
}

// flush ends a batch on both workers, and takes hand-offs to their owners.
func (s *site) flush() {
	for range 2 {
		for _, w := range s.workers {
			w.tunnels.TakeHandshakes()
			w.tunnels.Flush()
			w.Settle()
		}
		for !s.moving && len(s.passed) > 0 {
			p := s.passed[0]
			s.passed = s.passed[1:]
			if w := s.workers[s.route[p.bucket]].tunnels; p.kind == engine.TUN {
				w.FromTUN(s.device, &p.packet)
			} else {
				w.FromPeer(s.device, 0, &p.packet)
			}
		}
	}
}

// work runs the handshake pool until it is idle.
func (s *site) work() {
	for h := s.gateway.poll(); h != nil; h = s.gateway.poll() {
		s.gateway.work(h)
	}
}

func (s *site) busy() bool {
	return len(s.gateway.own)+len(s.gateway.received) > 0 || !s.moving && len(s.passed) > 0
}

// settle runs both sites until nothing is under way. It takes no time.
func (s *sim) settle() {
	for first := true; first || len(s.flight) > 0 || s.a.busy() || s.b.busy(); first = false {
		s.deliver()
		for _, e := range []*site{s.a, s.b} {
			e.work()
			e.flush()
		}
	}
}

// deliver brings what is in flight to its destination, as one batch.
func (s *sim) deliver() {
	for _, d := range s.intercept() {
		if (s.lose == nil || !s.lose(&d)) && d.path.Remote == d.from.other.outer {
			d.from.other.owner().receive(d)
		}
	}
	s.a.flush()
	s.b.flush()
}

// intercept takes what is in flight off the network.
func (s *sim) intercept() (flight []datagram) {
	flight, s.flight = s.flight, nil
	return flight
}

func (s *sim) pass(d time.Duration) {
	for end := s.now + d; s.now < end; {
		s.now = min(end, s.now+simTick)
		s.a.tick()
		s.b.tick()
		s.settle()
	}
}

func (s *site) tick() {
	s.flush()
	for id := range s.buckets {
		if w := s.workers[s.route[id]]; w.Bucket(uint16(id)) != nil {
			w.tunnels.Tick(&s.buckets[id], 1<<30)
		}
	}
}

// connect has a initiate, and leaves no timer running but those of the keys.
func (s *sim) connect() {
	s.t.Helper()
	s.a.owner().tunnels.initiate(s.a.peer)
	s.settle()
	if s.a.peer.current == nil || s.b.peer.current == nil {
		s.t.Fatalf("no session; drops %v and %v", s.a.drops.Named(), s.b.drops.Named())
	}
	s.a.sent, s.b.sent = nil, nil
}

// packet is a read from the TUN: UDP for the other site, in segments of the given size.
func (s *site) packet(payload []byte, segment int) []byte {
	b := make([]byte, vnet.HeaderSize+28, vnet.HeaderSize+28+len(payload))
	if segment < len(payload) {
		b[1] = 5 // VIRTIO_NET_HDR_GSO_UDP_L4
		binary.NativeEndian.PutUint16(b[4:], uint16(segment))
	}
	ip := b[vnet.HeaderSize:]
	ip[0], ip[8], ip[9] = 0x45, 64, 17
	binary.BigEndian.PutUint16(ip[2:], uint16(28+len(payload)))
	copy(ip[12:], s.inner.AsSlice())
	copy(ip[16:], s.other.inner.AsSlice())
	binary.BigEndian.PutUint16(ip[24:], uint16(8+len(payload)))
	return append(b, payload...)
}

// say sends one packet through the tunnel, and settles.
func (s *site) say(text string) {
	s.owner().read(s.packet([]byte(text), len(text)))
	s.settle()
}

// heard returns the payloads written to the TUN since the last call.
func (s *site) heard() (texts []string) {
	for _, packet := range s.written {
		texts = append(texts, string(packet[28:]))
	}
	s.written = nil
	return texts
}

func (s *site) wantHeard(want ...string) {
	s.t.Helper()
	if got := s.heard(); !slices.Equal(got, want) {
		s.t.Fatalf("the TUN got %q, want %q; drops %v", got, want, s.drops.Named())
	}
}

func (s *site) wantDrops(why drop.Reason, want int) {
	s.t.Helper()
	if s.drops[why] != uint64(want) {
		s.t.Fatalf("drops %v, want %d of %v", s.drops.Named(), want, why)
	}
}

func (s *site) sentOf(kind noise.Type) []datagram {
	return slices.DeleteFunc(slices.Clone(s.sent), func(d datagram) bool { return d.kind() != kind })
}

func (s *site) wantSent(kind noise.Type, want int) []datagram {
	s.t.Helper()
	got := s.sentOf(kind)
	if len(got) != want {
		s.t.Fatalf("sent %d messages of type %d, want %d", len(got), kind, want)
	}
	return got
}

// audit checks that every packet, index and staged byte is accounted for.
func (s *sim) audit() {
	s.t.Helper()
	s.a.adopt()
	s.b.adopt()
	s.settle()
	for _, e := range []*site{s.a, s.b} {
		var c stats.TunnelCounts
		for _, w := range e.workers {
			c.Add(w.tunnels.Counts)
		}
		if e.in+c.Originated != e.out+int(e.drops.Total())+c.Absorbed+c.Staged {
			s.t.Fatalf("in %d, out %d, drops %v and %+v do not add up", e.in, e.out, e.drops.Named(), c)
		}
		if got, want := len(e.indexes), len(e.sessions()); got != want {
			s.t.Fatalf("%d indexes are listed for %d sessions", got, want)
		}
		if n := e.gateway.inFlight.Load(); n != 0 {
			s.t.Fatalf("%d handshakes are in flight", n)
		}
		if n := e.gateway.stagedBytes.Load(); (n == 0) != (c.Staged == 0) {
			s.t.Fatalf("%d packets are staged in %d bytes", c.Staged, n)
		}
	}
}

func (s *site) sessions() []*session {
	p := s.peer
	return slices.DeleteFunc([]*session{p.previous, p.current, p.next, p.opening}, func(s *session) bool { return s == nil })
}
