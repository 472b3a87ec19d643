package datapath_test

import (
	"encoding/binary"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath"
	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/steering"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const workers, buckets = 4, 16

var vip = netip.MustParseAddrPort("127.0.0.1:5000")

// rig is a node on loopback, with one backend that echoes.
type rig struct {
	*testing.T
	node    *datapath.Node
	config  datapath.Config
	backend *net.UDPConn
	running sync.WaitGroup
}

// each runs test on every engine, with and without eBPF.
func each(t *testing.T, test func(*rig)) {
	for _, engine := range []spec.Engine{spec.EngineURing, spec.EngineSQPoll, spec.EngineMmsg} {
		for _, steer := range []string{"ebpf", "hash"} {
			t.Run(string(engine)+"-"+steer, func(t *testing.T) { test(newRig(t, engine, steer == "ebpf")) })
		}
	}
}

func usableCPUs() (cpus []int) {
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(unix.Getppid(), &set) // a worker may have pinned our first thread
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func newRig(t *testing.T, engine spec.Engine, steered bool) *rig {
	cpus := usableCPUs()
	w := spec.Workers{
		Buckets: buckets, Engine: engine, MaxFlows: 1000, Ports: spec.PortRange{First: 20000, Last: 20999}, SocketBuffer: 4 << 20,
	}
	if engine != spec.EngineMmsg {
		labtest.NeedURing(t)
	}
	if engine == spec.EngineSQPoll {
		w.PollerCPUs, cpus = cpus[len(cpus)-1:], cpus[:max(1, len(cpus)-1)]
	}
	for i := range workers {
		w.CPUs = append(w.CPUs, cpus[i%len(cpus)])
	}
	before := runtime.GOMAXPROCS(2*workers + 2)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
	r := &rig{T: t, config: datapath.Config{Workers: w, Key: inet.NewKey(), Log: slog.New(slog.DiscardHandler)}}
	t.Cleanup(r.running.Wait)
	if steered {
		labtest.NeedBPF(t)
		kernel, err := steering.Load(steering.Config{Workers: workers, Buckets: buckets, Key: r.config.Key, Log: r.config.Log})
		r.must(err)
		t.Cleanup(func() { kernel.Close() })
		r.config.Steering = kernel
	}
	r.backend = r.listen("127.0.0.2:0")
	r.pinned(r.echo)
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	labtest.Must(r.T, err)
}

func (r *rig) start(services ...datapath.Service) {
	var err error
	r.node, err = datapath.Start(r.config)
	r.must(err)
	r.Cleanup(r.node.Close)
	r.must(r.node.Apply(services))
}

type poolFunc func(netip.AddrPort) (int, bool)

func (f poolFunc) Pick(client netip.AddrPort) (int, bool) { return f(client) }

func (r *rig) service(name string, listen ...netip.AddrPort) datapath.Service {
	return datapath.Service{
		Service: spec.Service{
			Name: name, Listen: listen, Protocol: spec.UDP, IdleTimeout: time.Hour,
			Backends: []spec.Backend{{Address: addrOf(r.backend), Weight: 1}},
		},
		Pool: poolFunc(func(netip.AddrPort) (int, bool) { return 0, true }),
	}
}

func addrOf(c *net.UDPConn) netip.AddrPort { return c.LocalAddr().(*net.UDPAddr).AddrPort() }

func (r *rig) listen(addr string) *net.UDPConn {
	c, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
	r.must(err)
	r.Cleanup(func() { c.Close() })
	raw, err := c.SyscallConn()
	r.must(err)
	r.must(raw.Control(func(fd uintptr) {
		if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20) != nil {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 4<<20)
		}
	}))
	return c
}

// pinned runs a sender on one CPU. Loopback delivers on the sender's, so one
// that moves may overtake itself.
func (r *rig) pinned(f func()) {
	r.running.Go(func() {
		runtime.LockOSThread()
		if err := netlab.OnCPUs(usableCPUs()[0])(); err != nil {
			r.Error(err)
		}
		f()
	})
}

// A packet has its flow's number and then its own. echo checks that a flow
// keeps its source; the client checks the order.
func (r *rig) echo() {
	var sources [256]netip.AddrPort
	for buf := make([]byte, 2000); ; {
		n, from, err := r.backend.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		if known := sources[buf[0]]; known.IsValid() && known != from {
			r.Errorf("flow %d came from %s, then from %s", buf[0], known, from)
		}
		sources[buf[0]] = from
		_, _ = r.backend.WriteToUDPAddrPort(buf[:n], from) // the client notices a loss
	}
}

// flow is one client.
type flow struct {
	*net.UDPConn
	id          byte
	to          netip.AddrPort
	sent, heard uint32
	buf         [100]byte
}

func (r *rig) flow(id int, to netip.AddrPort) *flow {
	return &flow{UDPConn: r.listen("127.0.0.3:0"), id: byte(id), to: to}
}

// exchange has each flow send a burst, and then hear all of it in order.
func (r *rig) exchange(burst int, flows ...*flow) bool {
	for range burst {
		for _, f := range flows {
			f.buf[0] = f.id
			binary.BigEndian.PutUint32(f.buf[1:], f.sent)
			f.sent++
			_, _ = f.WriteToUDPAddrPort(f.buf[:], f.to) // a loss shows below
		}
	}
	for _, f := range flows {
		_ = f.SetReadDeadline(time.Now().Add(20 * time.Second))
		for ; f.heard < f.sent; f.heard++ {
			_, err := f.Read(f.buf[:])
			if got := binary.BigEndian.Uint32(f.buf[1:]); err != nil || f.buf[0] != f.id || got != f.heard {
				r.Errorf("flow %d: got %d of flow %d, want %d; %v", f.id, got, f.buf[0], f.heard, err)
				return false
			}
		}
	}
	return true
}

// traffic keeps numbered flows going. stop returns how many packets they sent.
func (r *rig) traffic(n int) (stop func() uint64) {
	var flows []*flow
	for id := range n {
		flows = append(flows, r.flow(id, vip))
	}
	var stopping atomic.Bool
	total := make(chan uint64, 1)
	r.pinned(func() {
		for r.exchange(8, flows...) && !stopping.Load() {
			continue
		}
		total <- uint64(flows[0].sent) * uint64(n)
	})
	stop = sync.OnceValue(func() uint64 {
		stopping.Store(true)
		return <-total
	})
	r.Cleanup(func() { stop() })
	return stop
}
