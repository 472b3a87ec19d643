package engine

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestMain(m *testing.M) { labtest.Main(m) }

var (
	rings   = []spec.Engine{spec.EngineURing, spec.EngineSQPoll}
	engines = []spec.Engine{spec.EngineURing, spec.EngineSQPoll, spec.EngineMmsg}
)

// datagram is one datagram as a socket received it.
type datagram struct {
	socket *Socket
	path   Path
	data   []byte
}

// rig plays the worker of one engine, on the test's thread.
type rig struct {
	*testing.T
	Engine
	out    *Outbox
	bell   *Bell
	drops  drop.Counts
	files  []int
	got    []datagram
	trains int
	handle func(*Socket, *Packet) // if set, takes packets instead of got
}

func each(t *testing.T, engines []spec.Engine, test func(*rig)) {
	for _, name := range engines {
		t.Run(string(name), func(t *testing.T) { test(newRig(t, Config{Engine: name})) })
	}
}

func newRig(t *testing.T, c Config) *rig {
	if c.Engine != spec.EngineMmsg {
		labtest.NeedURing(t)
	}
	runtime.LockOSThread() // the thread ends with the test
	// A veth delivers on the sender's CPU, so one that moves may overtake itself.
	cpus := usableCPUs(t)
	labtest.Must(t, netlab.OnCPUs(cpus[0])())
	if c.PollerCPU == 0 {
		c.PollerCPU = cpus[len(cpus)-1]
	}
	r := &rig{T: t}
	var err error
	r.bell, err = NewBell()
	r.must(err)
	c.Sockets, c.Bell, c.Drops = 8192, r.bell, &r.drops
	r.Engine, err = New(c)
	r.must(err)
	r.out = r.Outbox()
	t.Cleanup(func() {
		r.Close()
		r.bell.Close()
		for _, fd := range r.files {
			unix.Close(fd)
		}
	})
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	labtest.Must(r.T, err)
}

func (r *rig) Receive(s *Socket, p *Packet) {
	if p.Count() > 1 {
		r.trains++
	}
	if r.handle != nil {
		r.handle(s, p)
		return
	}
	for _, data := range split(p.Data, p.Segment) {
		r.got = append(r.got, datagram{s, Path{p.Remote, p.Local, p.TOS}, bytes.Clone(data)})
	}
}

func (r *rig) Settle() { r.out.Settle() }

func (r *rig) turn(timeout time.Duration) {
	r.Settle()
	r.must(r.Wait(timeout))
	r.Deliver(r)
	r.Settle()
}

func (r *rig) until(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(15 * time.Second); !done(); r.turn(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting for %s; %d datagrams, drops %v", what, len(r.got), r.drops.Named())
		}
	}
}

// take waits for n datagrams.
func (r *rig) take(n int) []datagram {
	r.Helper()
	r.until("datagrams", func() bool { return len(r.got) >= n })
	got := r.got
	r.got = nil
	return got
}

// expect waits for exactly these datagrams, in order.
func (r *rig) expect(want ...[]byte) []datagram {
	r.Helper()
	got := r.take(len(want))
	if len(got) != len(want) {
		r.Fatalf("got %d datagrams, want %d", len(got), len(want))
	}
	for i := range want {
		if !bytes.Equal(got[i].data, want[i]) {
			r.Fatalf("datagram %d of %d is wrong: it has %d bytes, want %d", i, len(want), len(got[i].data), len(want[i]))
		}
	}
	return got
}

// end is a bound socket.
type end struct {
	*Socket
	addr netip.AddrPort
}

func (e end) path() *Path { return &Path{Remote: inet.AddrFrom(e.addr)} }

// bind opens a socket that the engine does not watch.
func (r *rig) bind(ip string, kind Kind, o SocketOptions) end {
	r.Helper()
	o.Buffer = 8 << 20
	addr := netip.MustParseAddr(ip)
	fd, err := Bind(netip.AddrPortFrom(addr, 0), o)
	r.must(err)
	r.files = append(r.files, fd)
	name, err := unix.Getsockname(fd)
	r.must(err)
	port := 0
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		port = name.Port
	case *unix.SockaddrInet6:
		port = name.Port
	}
	return end{&Socket{FD: fd, Kind: kind}, netip.AddrPortFrom(addr, uint16(port))}
}

func (r *rig) open(ip string, kind Kind) end {
	r.Helper()
	e := r.bind(ip, kind, SocketOptions{})
	r.must(r.Watch(e.Socket))
	return e
}

// inject sends to an IPv4 socket without the engine.
func inject(from, to end, data []byte) error {
	return unix.Sendto(from.FD, data, 0, &unix.SockaddrInet4{Addr: to.addr.Addr().As4(), Port: int(to.addr.Port())})
}

// network is a namespace with 192.0.2.1, linked to one with 192.0.2.2 and .3.
type network struct{ near, far *netlab.NS }

func (r *rig) network() network {
	n := network{labtest.NS(r.T), labtest.NS(r.T)}
	r.must(netlab.Veth{
		A: netlab.End{NS: n.near, Name: "near", Addrs: []string{"192.0.2.1/24"}},
		B: netlab.End{NS: n.far, Name: "far", Addrs: []string{"192.0.2.2/24", "192.0.2.3/24"}},
	}.Create())
	return n
}

// openIn is open in another namespace.
func (r *rig) openIn(ns *netlab.NS, ip string, o SocketOptions) end {
	r.Helper()
	defer r.enter(ns)()
	e := r.bind(ip, Listener, o)
	r.must(r.Watch(e.Socket))
	return e
}

func random(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(rand.Uint32())
	}
	return data
}

func split(data []byte, segment int) (parts [][]byte) {
	for len(data) > segment {
		parts, data = append(parts, data[:segment]), data[segment:]
	}
	return append(parts, data)
}

// enter moves the test's thread to ns for a while.
func (r *rig) enter(ns *netlab.NS) (leave func()) {
	home, err := netlab.Current()
	r.must(err)
	r.must(unix.Setns(ns.FD(), unix.CLONE_NEWNET))
	return func() {
		r.must(unix.Setns(home.FD(), unix.CLONE_NEWNET))
		home.Close()
	}
}

func usableCPUs(t *testing.T) (cpus []int) {
	var set unix.CPUSet
	labtest.Must(t, unix.SchedGetaffinity(0, &set))
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
