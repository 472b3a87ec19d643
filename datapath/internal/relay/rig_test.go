package relay

import (
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// rig is a Relay with one bucket and one service of three backends. The test
// sets its clock and hands it packets; what it sends goes to closed ports.
type rig struct {
	*Relay
	t       testing.TB
	now     clock.Instant
	drops   drop.Counts
	bucket  Bucket
	service spec.Service
	kernel  kernel
	prefer  int // the backend that the pool picks if it is open
}

func newRig(t testing.TB, protocol spec.Protocol, ports ...uint16) *rig {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	r := &rig{t: t, now: time.Hour, kernel: kernel{flows: map[spec.OffloadHandle]*installed{}}}
	bell, err := engine.NewBell()
	labtest.Must(t, err)
	e, err := engine.New(engine.Config{Engine: spec.EngineMmsg, Sockets: 4096, Bell: bell, Drops: new(drop.Counts)})
	labtest.Must(t, err)
	r.Relay = New(Config{
		Engine: e, Now: &r.now, Drops: &r.drops, Key: inet.Key{1, 2}, Offloader: &r.kernel,
		Budget: NewBudget(1000, spec.PortRange{First: 20000, Last: 29999}, 2000),
	})
	t.Cleanup(func() {
		e.Close()
		bell.Close()
		r.Reap()
		r.Discard(&r.bucket)
	})
	r.service = spec.Service{Name: "s", Protocol: protocol, IdleTimeout: time.Minute}
	for i := range byte(3) {
		r.service.Backends = append(r.service.Backends, spec.Backend{Address: netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 2, 0, i}), ports[0]), Weight: 1})
	}
	for id, port := range ports {
		addr := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)
		fd, err := engine.Bind(addr, engine.SocketOptions{Shared: true})
		labtest.Must(t, err)
		t.Cleanup(func() { _ = unix.Close(fd) })
		r.Listeners[id] = &Listener{Socket: &engine.Socket{FD: fd, ID: uint32(id)}, Addr: inet.AddrFrom(addr)}
		labtest.Must(t, e.Watch(r.Listeners[id].Socket))
		r.service.Listen = append(r.service.Listen, addr)
	}
	r.apply()
	return r
}

func (r *rig) Pick(netip.AddrPort) (int, bool) {
	backends := r.service.Effective()
	if backends[r.prefer].Open() {
		return r.prefer, true
	}
	i := slices.IndexFunc(backends, spec.Backend.Open)
	return i, i >= 0
}

// apply gives the relay r.service, and reports whether that took a walk over the flows.
func (r *rig) apply() bool {
	next := r.table.Next(Change{Services: []spec.Service{r.service}, Pools: []Pool{r}, Key: r.Key, MaxFlows: 1000, Now: r.now})
	r.SetTable(next)
	for _, l := range r.Listeners[:len(r.service.Listen)] {
		l.Service = next.Services[0]
	}
	if next.Unsettled {
		r.Reconcile(&r.bucket)
	}
	return next.Unsettled
}

// pass lets time go by, with a sweep each second.
func (r *rig) pass(d time.Duration) {
	for ; d > 0; d -= time.Second {
		r.now += min(d, time.Second)
		r.Sweep(&r.bucket)
		r.Reap()
	}
}

func (r *rig) list() []stats.Flow { return r.List(&r.bucket, &stats.FlowFilter{}, 0, nil) }

// caller is one end of a flow.
type caller struct {
	r    *rig
	addr inet.Addr
	to   *Listener
}

func (r *rig) caller(host byte, port int) caller {
	return caller{r, inet.Addr{IP: inet.IPv4([4]byte{127, 1, 0, host}), Port: uint16(port)}, r.Listeners[0]}
}

func (c caller) hash() uint64 { return c.r.Key.Hash(&c.addr, &c.to.Addr) }

func (c caller) flow() *flow {
	if id, ok := c.r.bucket.findClient(c.hash(), &c.addr, &c.to.Addr); ok {
		return c.r.bucket.flows.at(id)
	}
	return nil
}

// backend is the index of the flow's backend, or -1 without a flow.
func (c caller) backend() int {
	if f := c.flow(); f != nil {
		return int(f.backend.IP[15])
	}
	return -1
}

func (c caller) send(d []byte) caller {
	c.r.FromClient(&c.r.bucket, c.to, c.hash(), &engine.Packet{Data: d, Segment: len(d), Remote: c.addr})
	c.r.out.Settle()
	return c
}

func (c caller) hear(d []byte) caller {
	f := c.flow()
	c.r.FromBackend(&c.r.bucket, &c.r.bucket.upstreams[f.upstream].Socket, &engine.Packet{Data: d, Segment: len(d), Remote: f.backend, Local: f.source})
	c.r.out.Settle()
	return c
}

func (c caller) wantOn(backend int, why string) caller {
	c.r.t.Helper()
	if got := c.backend(); got != backend {
		c.r.t.Fatalf("%s: on backend %d, want %d", why, got, backend)
	}
	return c
}

// prove makes the flow long-lived, and returns its entry in the kernel or nil.
func (c caller) prove(d []byte) *installed {
	c.r.pass(provenAge)
	for range provenPackets {
		c.send(d)
	}
	if f := c.flow(); f.offload != 0 {
		return c.r.kernel.flows[c.r.bucket.offloads[f.offload-1].handle]
	}
	return nil
}

// kernel is an Offloader that forwards nothing.
type kernel struct {
	flows  map[spec.OffloadHandle]*installed
	last   spec.OffloadHandle
	answer spec.OffloadResult
}

type installed struct {
	spec.Offload
	counts spec.OffloadCounts
}

func (k *kernel) Install(f *spec.Offload) (spec.OffloadHandle, spec.OffloadResult) {
	if k.answer != spec.Offloaded {
		return 0, k.answer
	}
	k.last++
	k.flows[k.last] = &installed{Offload: *f}
	return k.last, spec.Offloaded
}

func (k *kernel) Counts(h spec.OffloadHandle) spec.OffloadCounts { return k.flows[h].counts }

func (k *kernel) SetGuards(h spec.OffloadHandle, up, down *spec.Guard) {
	k.flows[h].Up, k.flows[h].Down = *up, *down
}

func (k *kernel) Remove(h spec.OffloadHandle) spec.OffloadCounts {
	defer delete(k.flows, h)
	return k.Counts(h)
}

// forwards reports whether the kernel would keep d from the worker.
func forwards(g spec.Guard, d []byte) bool {
	if len(d) < int(g.Len) {
		return false
	}
	same := true
	for i := range g.Len {
		same = same && (d[i]^g.Value[i])&g.Mask[i] == 0
	}
	return same != g.Not
}
