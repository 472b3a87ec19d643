package datapath_test

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath"
	"weir/internal/drop"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

// shuffle moves random buckets for a while, and at least a few times.
func (r *rig) shuffle(d time.Duration) {
	random := rand.New(rand.NewPCG(1, 2))
	for i, began := 0, time.Now(); (i < 5 || time.Since(began) < d) && !r.Failed(); i++ {
		var moves []spec.Move
		for _, b := range random.Perm(buckets)[:1+random.IntN(buckets)] {
			moves = append(moves, spec.Move{Bucket: b, To: random.IntN(workers)})
		}
		r.must(r.node.Move(moves))
		for id, b := range r.node.Buckets() {
			for _, m := range moves {
				if m.Bucket == id && m.To != b.Worker {
					r.Fatalf("bucket %d is on worker %d, want %d", id, b.Worker, m.To)
				}
			}
		}
	}
}

// wantBalance waits until every packet that came in has gone out or was dropped.
func (r *rig) wantBalance(wantOut uint64, allowed drop.Reason) {
	r.Helper()
	labtest.Eventually(r.T, "the counters to add up", func() bool {
		s := r.node.Stats()
		var in, out uint64
		for _, w := range s.Workers {
			in, out = in+w.In.Packets, out+w.Out.Packets
		}
		if s.Drops.Total() != s.Drops[allowed] || out > wantOut {
			r.Fatalf("%d went out, want %d; drops %v", out, wantOut, s.Drops.Named())
		}
		return out == wantOut && in == out+s.Drops.Total()
	})
}

// wantFree waits, as older kernels let go of a registered file a little later.
func (r *rig) wantFree(addr netip.AddrPort) {
	r.Helper()
	labtest.Eventually(r.T, addr.String()+" to be free", func() bool {
		c, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(addr))
		return err == nil && c.Close() == nil
	})
}

func TestMovesAmongFourWorkers(t *testing.T) {
	each(t, func(r *rig) {
		r.start(r.service("echo", vip))
		stop := r.traffic(32)
		r.shuffle(700 * time.Millisecond)
		r.wantBalance(2*stop(), drop.None)
	})
}

// For each packet that a worker refuses, another joins its queue.
func TestMovesOffASocketThatNeverEmpties(t *testing.T) {
	each(t, func(r *rig) {
		flooder, s := r.listen("127.0.0.4:0"), r.service("echo", vip)
		var calm atomic.Bool
		flood := func() { _, _ = flooder.WriteToUDPAddrPort(make([]byte, 500), vip) }
		s.Pool = poolFunc(func(client netip.AddrPort) (int, bool) {
			flooding := client == addrOf(flooder)
			if flooding && !calm.Load() {
				flood()
			}
			return 0, !flooding
		})
		r.start(s)
		for range 600 {
			flood()
		}
		stop := r.traffic(16)
		r.shuffle(200 * time.Millisecond)
		calm.Store(true)
		r.wantBalance(2*stop(), drop.NoBackend)
	})
}

func TestBadMovesChangeNothing(t *testing.T) {
	r := newRig(t, spec.EngineMmsg, false)
	r.start()
	for _, bad := range []spec.Move{{Bucket: -1}, {Bucket: buckets}, {Bucket: 1, To: workers}, {Bucket: 1, To: -1}, {Bucket: 0, To: 2}} {
		if r.node.Move([]spec.Move{{Bucket: 0, To: 1}, bad}) == nil || r.node.Buckets()[0].Worker != 0 {
			t.Errorf("%+v was accepted", bad)
		}
	}
}

func TestApplyIsWholeOrNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.start(r.service("echo", vip))
		old := r.flow(0, vip)
		r.exchange(1, old)
		second, foreign := netip.MustParseAddrPort("127.0.0.1:5001"), netip.MustParseAddrPort("192.0.2.1:5000")
		err := r.node.Apply([]datapath.Service{r.service("new", second), r.service("bad", foreign)})
		if s := r.node.Stats().Services; !errors.Is(err, unix.EADDRNOTAVAIL) || len(s) != 1 || s[0].Name != "echo" {
			r.Fatalf("got %v, and the services %+v", err, s)
		}
		r.wantFree(second)
		r.exchange(1, old)

		r.must(r.node.Apply([]datapath.Service{r.service("new", second), r.service("echo", vip)}))
		r.exchange(1, old, r.flow(1, second))
		r.must(r.node.Apply([]datapath.Service{r.service("new", second)}))
		r.wantFree(vip)
		if flows := r.node.Stats().Flows; flows != 1 {
			r.Errorf("%d flows, want 1", flows)
		}
	})
}

func TestPacketsAllocateNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.start(r.service("echo", vip))
		var flows []*flow
		for id := range 16 {
			flows = append(flows, r.flow(id, vip))
		}
		const rounds, burst = 20, 16
		done := make(chan struct{})
		var before, after runtime.MemStats
		r.pinned(func() {
			defer close(done)
			r.exchange(burst, flows...)
			runtime.ReadMemStats(&before)
			for i := 0; i < rounds && r.exchange(burst, flows...); i++ {
				continue
			}
			runtime.ReadMemStats(&after)
		})
		<-done
		// The runtime makes a few of its own, for threads and timers.
		if n := after.Mallocs - before.Mallocs; n > 100 {
			r.Errorf("%d allocations for %d packets", n, 2*rounds*burst*len(flows))
		}
	})
}

func TestCloseLeavesNothing(t *testing.T) {
	each(t, func(r *rig) {
		held := func() [2]int {
			files, err := os.ReadDir("/proc/self/fd")
			r.must(err)
			maps, err := os.ReadFile("/proc/self/maps")
			r.must(err)
			return [2]int{len(files), strings.Count(string(maps), "io_uring")}
		}
		flows := []*flow{r.flow(0, vip), r.flow(1, vip), r.flow(2, vip)}
		before := held()
		r.start(r.service("echo", vip))
		r.exchange(1, flows...)
		r.node.Close()
		if after := held(); after != before {
			r.Errorf("files and ring mappings: %v, before %v", after, before)
		}
		r.wantFree(vip)
		if r.node.Apply(nil) == nil || r.node.Move(nil) == nil {
			r.Error("a closed node took a change")
		}
	})
}
