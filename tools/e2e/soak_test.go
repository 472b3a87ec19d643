//go:build soak

package e2e

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

var (
	soakTime = flag.Duration("soak", time.Minute, "how long TestSoak disturbs the node")
	soakSeed = flag.Uint64("seed", 0, "of the order of TestSoak's disturbances; 0 picks one")
)

// soak is a node under traffic, and the ways to disturb it.
type soak struct {
	*rig
	random   *rand.Rand
	backends []*numbered.Echo
	peer     *client
	idle     int // the service's idle_timeout, in seconds
	answered atomic.Int64
}

// footprint is what must stay flat.
type footprint struct{ residentMiB, descriptors, goroutines int }

func TestSoak(t *testing.T) {
	seed := *soakSeed
	if seed == 0 {
		seed = rand.Uint64()
	}
	t.Log("seed", seed)
	each(t, []mode{offloadModes[1], plain}, func(t *testing.T, r *rig) {
		s := &soak{rig: r, random: rand.New(rand.NewPCG(seed, 0)), idle: 1}
		s.begin()
		// Upgrades would hide a leak within a process, so the second half has none.
		steady := []func(){s.move, s.drainWorker, s.reload, s.flap, s.killBackend, s.peer.rekey}
		s.disturb(*soakTime/8, steady)
		first := s.settle()
		s.disturb(*soakTime*3/8, append(slices.Clone(steady), r.upgrade, r.upgrade))
		s.disturb(*soakTime/8, steady)
		upgraded := s.settle()
		s.disturb(*soakTime*3/8, steady)
		last := s.settle()
		t.Logf("at first %+v, after the upgrades %+v, at last %+v", first, upgraded, last)
		for _, f := range []footprint{upgraded, last} {
			if f.residentMiB > first.residentMiB*5/4+16 || f.descriptors > first.descriptors+8 || f.goroutines > first.goroutines+4 {
				t.Errorf("%+v is not flat", f)
			}
		}
	})
}

func (s *soak) begin() {
	backends := at(echoPort, v4.Backends[:]...)
	s.backends = make([]*numbered.Echo, len(backends))
	for i := range backends {
		s.revive(i)
		s.t.Cleanup(func() { s.backends[i].Close() })
	}
	g := s.newGateway(0)
	s.peer = g.addClient(g.endpoint())
	s.settings["rebalance"], s.settings["buckets"] = "true", "64"
	s.start(service("echo", at(echoPort, v4.VIPs[0]), backends, `idle_timeout = "1s"`,
		`health = { probe = "udp", send = "`+fmt.Sprintf("%0*d", numbered.MinSize, 0)+`", interval = "100ms", timeout = "1s", rise = 1, fall = 1 }`), g.table())
}

func (s *soak) revive(i int) {
	var err error
	s.backends[i], err = numbered.Listen(s.Backends, netip.AddrPortFrom(v4.Backends[i], echoPort))
	s.must(err)
}

// chatter sends in an open loop, as some disturbances do lose packets. Every so
// many packets it becomes a new client.
func (s *soak) chatter(ctx context.Context, to netip.AddrPort, packets int) {
	for payload := make([]byte, 200); ctx.Err() == nil; {
		conn, err := s.Clients.DialUDP(to)
		if err != nil {
			time.Sleep(10 * time.Millisecond) // the link is down
			continue
		}
		for i := 0; i < packets && ctx.Err() == nil; i++ {
			_, _ = conn.Write(payload)
			_ = conn.SetReadDeadline(time.Now().Add(20 * time.Millisecond))
			if _, err := conn.Read(make([]byte, 256)); err == nil {
				s.answered.Add(1)
			}
			time.Sleep(time.Millisecond)
		}
		_ = conn.Close()
	}
}

func (s *soak) disturb(length time.Duration, ways []func()) {
	ctx, cancel := context.WithTimeout(s.t.Context(), length)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer cancel()
	for _, packets := range []int{1, 20, 1 << 30, 1 << 30} {
		clients.Go(func() { s.chatter(ctx, vip(v4, echoPort), packets) })
	}
	for _, to := range at(echoPort, s.peer.there...) {
		clients.Go(func() { s.chatter(ctx, to, 1<<30) })
	}
	for ctx.Err() == nil {
		for _, i := range s.random.Perm(len(ways)) {
			if ctx.Err() == nil {
				ways[i]()
				time.Sleep(50 * time.Millisecond)
			}
		}
	}
}

func (s *soak) move() {
	for range 8 {
		s.must(s.weir.Move(s.random.IntN(64), s.random.IntN(2)))
	}
}

func (s *soak) drainWorker() {
	worker := strconv.Itoa(s.random.IntN(2))
	s.cli("worker", "drain", worker)
	s.cli("worker", "enable", worker)
}

func (s *soak) reload() {
	s.edit("weir.toml", fmt.Sprintf(`idle_timeout = "%ds"`, s.idle), fmt.Sprintf(`idle_timeout = "%ds"`, 3-s.idle))
	s.idle = 3 - s.idle
	s.cli("reload")
}

// flap takes the carrier from the node's link to the backends. The far end
// loses its routes by that, and gets them back.
func (s *soak) flap() {
	nl := s.Backends.Netlink
	link, err := s.Backends.Link(site.Eth)
	s.must(err)
	routes, err := nl.RouteList(link, unix.AF_INET)
	s.must(err)
	s.must(nl.LinkSetDown(link))
	time.Sleep(100 * time.Millisecond)
	s.must(nl.LinkSetUp(link))
	for _, route := range routes {
		if route.Gw != nil {
			route.Flags = 0
			s.must(nl.RouteReplace(&route))
		}
	}
}

func (s *soak) killBackend() {
	i := s.random.IntN(len(s.backends))
	s.backends[i].Close()
	time.Sleep(250 * time.Millisecond)
	s.revive(i)
}

// settle checks that the node serves and that its books balance, and measures
// it once its flows have ended.
func (s *soak) settle() footprint {
	s.awaitHealth("echo", "up", "up", "up")
	flow := numbered.NewFlow(s.dial(vip(v4, echoPort)), small)
	s.exchange(20, append(s.peer.flows(small), flow)...)
	var m samples
	defer func() {
		s.t.Logf("%d answers; %d packets in, %d out, %d unaccounted for; drops %v",
			s.answered.Load(), m.sum("received_packets"), m.sum("sent_packets"), m.unaccounted(), s.status().Drops)
	}()
	s.eventually("the books to balance and the flows to end", func() bool {
		time.Sleep(200 * time.Millisecond)
		m = s.scrape()
		return m.unaccounted() == 0 && s.status().Flows == 0
	})
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.weir.PID()))
	s.must(err)
	// Upstream sockets rest for a while after their flows, and have their own limit.
	return footprint{int(m["process_resident_memory_bytes"]) >> 20, len(files) - s.status().UpstreamPorts, int(m["go_goroutines"])}
}
