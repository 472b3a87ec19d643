package anycast

import (
	"bytes"
	"math"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/anycast/internal/speaker"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestOnlyOurAddressesAreRemoved(t *testing.T) {
	f := newFixture(t)
	ours, theirs := addressesOf(&f.config), []netip.Addr{f.addr("10.1.%d.2"), f.addr("2001:db8:%d::2")}
	f.must(labtest.Here(t).AddAddrs("lo", theirs[0].String()+"/32", theirs[1].String()+"/128"))
	stale := f.addr("10.1.%d.3")
	f.config.Prefixes = append(f.config.Prefixes, prefixOf(theirs[0]), prefixOf(theirs[1]), prefixOf(stale))
	f.paused().Release() // as if killed
	f.wantBindable(true, append(ours, stale)...)

	f.must(Sweep("another instance"))
	f.config.Prefixes = f.config.Prefixes[:4]
	n := f.paused()
	f.wantBindable(false, stale)
	f.wantBindable(true, ours...)
	n.Close()
	f.wantBindable(false, ours...)
	f.wantBindable(true, theirs...)
}

func TestRemovedAddressAndDeviceComeBack(t *testing.T) {
	f := newFixture(t)
	f.start()
	a, err := netlink.ParseAddr(f.config.Prefixes[0].Prefix.String())
	f.must(err)
	f.must(netlink.AddrDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}, a))
	var routes []netlink.Route
	labtest.Eventually(t, "a route", func() bool {
		routes, _ = netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Table: int(f.config.Speaker.KernelTable)}, netlink.RT_FILTER_TABLE)
		return len(routes) > 0
	})
	f.must(netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: routes[0].LinkIndex}}))
	labtest.Eventually(t, "the address", func() bool { return bindable(f.config.Prefixes[0].Addresses[0]) })
	f.wantMetrics(100, 100)
}

func TestRoutesFollowHealth(t *testing.T) {
	f := newFixture(t)
	f.healthy.Store(0)
	f.unknown.Store(1)
	n := f.start()
	f.await(n, "starting")
	f.wantMetrics()
	f.healthy.Store(1)
	for cause, broken := range map[string]*atomic.Bool{"tunnel wg0": &f.tunnelDown, "check": &f.checkFailed} {
		f.wantMetrics(100, 100)
		broken.Store(true)
		f.await(n, "withdrawn")
		f.wantMetrics()
		if reason := n.Stats().Prefixes[0].Reason; !strings.Contains(reason, cause) {
			t.Errorf("the reason is %q, want it to name the %s", reason, cause)
		}
		broken.Store(false)
	}
}

func TestDrainAndEnable(t *testing.T) {
	f := newFixture(t)
	n := f.start()
	n.Drain("new disk", time.Now())
	f.wantMetrics(200, 200)
	f.await(n, "draining")
	n.Enable()
	f.wantMetrics(100, 100)

	f.busy.Store(true)
	var left atomic.Bool
	go func() {
		n.Withdraw()
		left.Store(true)
	}()
	f.wantMetrics()
	n.Enable() // too late
	time.Sleep(2 * f.config.DrainQuiet)
	if left.Load() || len(f.metrics()) > 0 {
		t.Errorf("with packets arriving: Withdraw returned: %v; routes: %v", left.Load(), f.metrics())
	}
	f.busy.Store(false)
	labtest.Eventually(t, "Withdraw to return", left.Load)
}

func TestRestoredDrainAnnouncesNothing(t *testing.T) {
	f := newFixture(t)
	n := f.paused()
	n.Drain("", time.Now())
	f.must(n.Resume())
	if got := f.metrics(); len(got) > 0 {
		t.Errorf("a drained node has routes: %v", got)
	}
	f.busy.Store(true)
	n.Withdraw() // must not wait
}

func TestDeadSpeakerIsReplaced(t *testing.T) {
	f := newFixture(t)
	n := f.start()
	n.Pause()
	f.must(unix.Kill(n.link.process.PID, unix.SIGKILL))
	f.wantMetrics()
	f.must(n.Resume())
	f.wantMetrics(100, 100)
	labtest.Eventually(t, "the restart to be counted", func() bool { return n.Stats().SpeakerRestarts == 1 })
}

func TestSpeakerWithdrawsForASilentOrAbsentDaemon(t *testing.T) {
	f := newFixture(t)
	labtest.NeedTUN(t)
	p, err := speaker.Start([]string{"speaker"})
	f.must(err)
	order := speaker.Order{Speaker: f.config.Speaker, Routes: []speaker.Route{{Path: f.config.Prefixes[0].Path}}, Lease: tick}
	_, err = p.Exchange(order)
	f.must(err)
	f.wantMetrics()

	order.Lease = time.Hour
	f.must(unix.Kill(p.PID, unix.SIGTERM)) // ignored
	_, err = p.Exchange(order)
	f.must(err)
	f.wantMetrics(100)
	p.Release()
	f.wantMetrics()
	_, err = unix.Wait4(p.PID, nil, 0, nil)
	f.must(err)
}

func TestLargestOrderFits(t *testing.T) {
	f := newFixture(t)
	p, err := speaker.Start([]string{"speaker"})
	f.must(err)
	defer p.Stop()
	const most = math.MaxUint32
	long := netip.MustParseAddr("2001:db8f:ffff:ffff:ffff:ffff:ffff:ffff")
	order := speaker.Order{Speaker: f.config.Speaker, Lease: lease, Routes: slices.Repeat([]speaker.Route{{Draining: true, Path: spec.Path{
		Prefix: netip.PrefixFrom(long, 128), MED: new(uint32(most)), LocalPref: most, Prepend: 32,
		Communities: slices.Repeat([]uint32{most}, spec.MaxCommunities), LargeCommunities: slices.Repeat([][3]uint32{{most, most, most}}, spec.MaxCommunities),
	}}}, spec.MaxPrefixes)}
	order.Speaker.Neighbors = slices.Repeat([]spec.Neighbor{{Address: long, LocalAddress: long, ASN: most, Password: strings.Repeat("<", 80)}}, spec.MaxNeighbors)
	_, err = p.Exchange(order)
	f.must(err)
}

func TestReload(t *testing.T) {
	f := newFixture(t)
	f.config.DrainDelay = 0
	n := f.start()
	next := f.config
	next.Speaker.ASN, next.Speaker.KernelTable = 1, 1
	if err := n.Prepare(next); err == nil || !strings.Contains(err.Error(), "asn, kernel_table") {
		t.Errorf("got %v, want a refusal that names the keys", err)
	}

	added, removed := f.addr("10.1.%d.2"), f.config.Prefixes[1].Addresses[0]
	next = f.config
	next.Prefixes = []spec.Prefix{f.config.Prefixes[0], prefixOf(added)}
	f.must(n.Prepare(next))
	f.wantBindable(true, added, removed)
	n.Abort()
	f.wantBindable(false, added)

	before := n.Stats().Prefixes[0]
	f.must(n.Prepare(next))
	n.Commit()
	if s := n.Stats().Prefixes; s[0].Since != before.Since || s[1].Prefix.Addr() != added || s[1].State != "announced" {
		t.Errorf("after the reload: %+v", s)
	}
	labtest.Eventually(t, "the old address to go", func() bool { return !bindable(removed) })
	f.wantMetrics(100, 100)
}

func TestPrependsForEBGPAloneAndIsNoTransit(t *testing.T) {
	f := newFixture(t)
	upstream, external, internal := f.addRouter(65010), f.addRouter(65020), f.addRouter(ourASN)
	f.config.Prefixes[0].Prepend = 2
	ours := f.config.Prefixes[0].Prefix.String()

	nlri, err := packet.NewIPAddrPrefix(netip.MustParsePrefix("192.0.2.0/24"))
	f.must(err)
	nextHop, err := packet.NewPathAttributeNextHop(upstream.neighbor.Address)
	f.must(err)
	_, err = upstream.AddPath(apiutil.AddPathRequest{Paths: []*apiutil.Path{{
		Family: packet.RF_IPv4_UC, Nlri: nlri, Attrs: []packet.PathAttributeInterface{packet.NewPathAttributeOrigin(0), nextHop},
	}}})
	f.must(err)

	n := f.start()
	f.wantHeard(external, ours+" [65001 65001 65001]")
	f.wantHeard(internal, ours+" []")
	labtest.Eventually(t, "the upstream's session", func() bool { return len(upstream.heard()) > 0 })

	next := f.config
	next.Prefixes = slices.Clone(next.Prefixes)
	next.Prefixes[0].Prepend = 0
	f.must(n.Prepare(next))
	n.Commit()
	f.wantHeard(external, ours+" [65001 65001 65001]", ours+" [65001]")
	f.healthy.Store(0)
	f.wantHeard(external, ours+" [65001 65001 65001]", ours+" [65001]", "withdraw "+ours)
	f.wantHeard(internal, ours+" []", "withdraw "+ours)
}

// adopt is a new daemon's part of a hand-over, up to its Resume.
func (f *fixture) adopt(old *Node) *Node {
	f.Helper()
	old.Pause()
	h, err := old.Export()
	f.must(err)
	if bytes.Contains(h.State, []byte("password")) {
		f.Errorf("the state has neighbors' settings: %s", h.State)
	}
	n, err := Adopt(f.config, f.options(), h)
	f.must(err)
	for _, file := range h.Files {
		f.must(file.Close())
	}
	f.Cleanup(n.Close)
	f.must(n.Resume())
	return n
}

// upgrade hands over a few times, and every other time takes everything back.
// The new daemons' probes have no results yet.
func (f *fixture) upgrade(n *Node, check func()) *Node {
	f.Helper()
	f.await(n, "announced")
	before := n.Stats()
	f.unknown.Store(1)
	f.healthy.Store(0)
	for i := range 6 {
		next := f.adopt(n)
		if i%2 == 0 {
			n, next = next, n
		}
		next.Release()
		next.Close()
		f.must(n.Resume())
		check()
		f.wantBindable(true, addressesOf(&f.config)...)
	}
	if s := n.Stats(); s.SpeakerPID != before.SpeakerPID || s.Prefixes[0].State != "announced" || !s.Prefixes[0].Since.Equal(before.Prefixes[0].Since) {
		f.Errorf("before: %+v\nafter: %+v", before, s)
	}
	return n
}

func TestHandoverKeepsTheSession(t *testing.T) {
	f := newFixture(t)
	r := f.addRouter(65000)
	ours := f.config.Prefixes[0].Prefix.String()
	n := f.upgrade(f.start(), func() { f.wantHeard(r, ours+" [65001]") })
	n.Close()
	f.wantHeard(r, ours+" [65001]", "the session ended")
	f.wantBindable(false, addressesOf(&f.config)...)
}

func TestHandoverKeepsTheTableAndTheDrain(t *testing.T) {
	f := newFixture(t)
	n := f.upgrade(f.start(), func() {
		if got := f.metrics(); len(got) != 2 {
			t.Errorf("routes: %v, want 2", got)
		}
	})
	n.Drain("new disk", time.Now())
	next := f.adopt(n)
	n.Release()
	if d := next.Stats().Drain; d.Phase != "tagged" || d.Reason != "new disk" {
		t.Errorf("the drain became %+v", d)
	}
	f.wantMetrics(200, 200)
	next.Close()
	f.wantMetrics()
}

func TestAdoptRefusesWhatItCannotRead(t *testing.T) {
	f := newFixture(t)
	for state, want := range map[string]string{
		`{"version": 2, "drain": 1}`:        "version 2",
		`{"version": 1, "pipe_version": 9}`: "version 9 of the pipe",
		`{"version": 1, "pipe_version": 1}`: "kernel_table",
		`{"vers`:                            "read",
	} {
		if _, err := Adopt(f.config, f.options(), Handover{State: []byte(state)}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", state, err, want)
		}
	}
}
