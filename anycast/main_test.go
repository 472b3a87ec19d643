package anycast

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"
	"github.com/vishvananda/netlink"

	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestMain(m *testing.M) {
	if slices.Equal(os.Args[1:], []string{"speaker"}) {
		if err := Speak(slog.New(slog.DiscardHandler)); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	labtest.Main(m)
}

// host is a daemon with one service, one tunnel and one check.
type host struct {
	healthy, unknown        atomic.Int64
	tunnelDown, checkFailed atomic.Bool
	busy                    atomic.Bool
	packets                 atomic.Uint64
}

func (h *host) Backends(string) (healthy, unknown int) {
	return int(h.healthy.Load()), int(h.unknown.Load())
}
func (h *host) Tunnel(string) error            { return failIf(h.tunnelDown.Load()) }
func (h *host) Check(spec.Check) (bool, error) { return true, failIf(h.checkFailed.Load()) }

func (h *host) Packets() uint64 {
	if h.busy.Load() {
		h.packets.Add(1)
	}
	return h.packets.Load()
}

func failIf(failed bool) error {
	if failed {
		return errors.New("it is broken")
	}
	return nil
}

// fixture gives each test addresses and a table of its own.
type fixture struct {
	*testing.T
	host
	id     int
	config spec.Anycast
}

var fixtures atomic.Int64

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	f := &fixture{T: t, id: int(fixtures.Add(1))}
	f.healthy.Store(1)
	f.config = spec.Anycast{
		Prefixes:   []spec.Prefix{prefixOf(f.addr("10.1.%d.1")), prefixOf(f.addr("2001:db8:%d::1"))},
		Speaker:    spec.Speaker{KernelTable: uint32(1000 + f.id)},
		DrainDelay: time.Hour, DrainQuiet: 2 * tick, StopTimeout: time.Hour,
	}
	return f
}

func (f *fixture) addr(format string) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(format, f.id))
}

func prefixOf(a netip.Addr) spec.Prefix {
	return spec.Prefix{
		Path:      spec.Path{Prefix: netip.PrefixFrom(a, a.BitLen()), LocalPref: 100},
		Addresses: []netip.Addr{a}, Services: []string{"dns"}, Tunnels: []string{"wg0"}, Checks: []spec.Check{{}}, MinBackends: 1,
	}
}

func (f *fixture) must(err error) {
	f.Helper()
	labtest.Must(f, err)
}

func (f *fixture) options() Options {
	return Options{Owner: f.Name(), SpeakerArgs: []string{"speaker"}, Host: &f.host, Log: slog.New(slog.NewTextHandler(f.Output(), nil))}
}

func (f *fixture) paused() *Node {
	f.Helper()
	if f.config.Speaker.KernelTable != 0 {
		labtest.NeedTUN(f)
	}
	n, err := New(f.config, f.options())
	f.must(err)
	f.Cleanup(n.Close)
	return n
}

func (f *fixture) start() *Node {
	f.Helper()
	n := f.paused()
	f.must(n.Resume())
	return n
}

func (f *fixture) await(n *Node, state string) {
	f.Helper()
	labtest.Eventually(f, "the first prefix to be "+state, func() bool { return n.Stats().Prefixes[0].State == state })
}

// wantMetrics waits for the kernel table to hold routes with these metrics.
func (f *fixture) wantMetrics(want ...int) {
	f.Helper()
	labtest.Eventually(f, fmt.Sprint("routes with metrics ", want), func() bool { return slices.Equal(f.metrics(), want) })
}

func (f *fixture) metrics() (metrics []int) {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: int(f.config.Speaker.KernelTable)}, netlink.RT_FILTER_TABLE)
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		return f.metrics()
	}
	f.must(err)
	for _, r := range routes {
		metrics = append(metrics, r.Priority)
	}
	return metrics
}

// wantBindable checks which addresses the host has, in the way that matters.
func (f *fixture) wantBindable(want bool, addrs ...netip.Addr) {
	f.Helper()
	for _, a := range addrs {
		if bindable(a) != want {
			f.Errorf("binding to %v succeeds: %v, want %v", a, !want, want)
		}
	}
}

func bindable(a netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, 0)))
	return err == nil && conn.Close() == nil
}

// router is a BGP neighbour that records every update it gets.
type router struct {
	*server.BgpServer
	neighbor spec.Neighbor

	mu      sync.Mutex
	updates []string
}

const ourASN = 65001

// addRouter makes a router a neighbour of the node to come.
func (f *fixture) addRouter(asn uint32) *router {
	f.Helper()
	host := len(f.config.Speaker.Neighbors) + 2
	ours, theirs := f.addr("10.2.%d.1"), f.addr("10.2.%d."+fmt.Sprint(host))
	if host == 2 {
		f.must(labtest.Here(f).AddAddrs("lo", ours.String()+"/32"))
	}
	f.must(labtest.Here(f).AddAddrs("lo", theirs.String()+"/32"))
	r := &router{
		BgpServer: server.NewBgpServer(),
		neighbor:  spec.Neighbor{Address: theirs, Port: 179, ASN: asn, LocalAddress: ours, Hops: 1, HoldTime: time.Minute},
	}
	go r.Serve()
	f.Cleanup(r.Stop)
	ctx := context.Background()
	f.must(r.StartBgp(ctx, &api.StartBgpRequest{Global: &api.Global{Asn: asn, RouterId: theirs.String(), ListenPort: 179, ListenAddresses: []string{theirs.String()}}}))
	f.must(r.WatchEvent(ctx, server.WatchEventMessageCallbacks{OnPathUpdate: r.record, OnPeerUpdate: r.recordEnd}, server.WatchUpdate(false, "", ""), server.WatchPeer()))
	f.must(r.AddPeer(ctx, &api.AddPeerRequest{Peer: &api.Peer{
		Conf: &api.PeerConf{NeighborAddress: ours.String(), PeerAsn: ourASN}, Transport: &api.Transport{PassiveMode: true},
	}}))
	f.config.Speaker = spec.Speaker{ASN: ourASN, Neighbors: append(f.config.Speaker.Neighbors, r.neighbor)}
	f.config.Prefixes = f.config.Prefixes[:1]
	return r
}

func (r *router) record(paths []*apiutil.Path, _ time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range paths {
		if p.Nlri == nil {
			continue
		}
		update := "withdraw " + p.Nlri.String()
		if !p.Withdrawal {
			update = p.Nlri.String()
			for _, a := range p.Attrs {
				if path, ok := a.(*packet.PathAttributeAsPath); ok {
					update += " [" + packet.AsPathString(path) + "]"
				}
			}
		}
		r.updates = append(r.updates, update)
	}
}

func (r *router) recordEnd(e *apiutil.WatchEventMessage_PeerEvent, _ time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.Peer.State.SessionState == packet.BGP_FSM_IDLE && len(r.updates) > 0 {
		r.updates = append(r.updates, "the session ended")
	}
}

func (r *router) heard() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Compact(slices.Clone(r.updates))
}

// wantHeard waits for as many updates as there are in want, and compares them.
func (f *fixture) wantHeard(r *router, want ...string) {
	f.Helper()
	labtest.Eventually(f, fmt.Sprint("updates ", want), func() bool { return len(r.heard()) >= len(want) })
	if got := r.heard(); !slices.Equal(got, want) {
		f.Fatalf("the router heard %q, want %q", got, want)
	}
}
