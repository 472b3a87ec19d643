package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/pop"
)

// popRig is a POP. Its methods end the test on failure.
type popRig struct {
	*pop.POP
	t        *testing.T
	router   *pop.BIRD
	settings string // more keys for [node]
	tables   string // beside the service

	probeTimeout time.Duration
}

func newPOP(t *testing.T, nodes int) *popRig {
	t.Helper()
	t.Parallel()
	_, err := pop.FindBIRD()
	labtest.Need(t, "BIRD 2", err)
	p := &popRig{t: t, probeTimeout: 2 * time.Second}
	dir, err := os.MkdirTemp("/run", "pop") //nolint:usetesting // t.TempDir can be too long for a socket
	p.must(err)
	p.POP, err = pop.New(dir, nodes)
	p.must(err)
	t.Cleanup(func() {
		for _, n := range p.Nodes {
			if t.Failed() && n.Weir != nil {
				t.Logf("%v's log:\n%s", n, n.Weir.Log())
			}
		}
		if t.Failed() && p.router != nil {
			t.Logf("the router's log:\n%s", p.router.Log())
		}
		p.Close()
		p.must(os.RemoveAll(dir))
	})
	return p
}

func (p *popRig) must(err error) {
	p.t.Helper()
	labtest.Must(p.t, err)
}

func (p *popRig) serve(backends ...netip.Addr) (stop func()) {
	p.t.Helper()
	stop, err := p.Serve(backends...)
	p.must(err)
	return stop
}

// route starts the router, with the same options for every session.
func (p *popRig) route(options string) {
	p.t.Helper()
	var err error
	p.router, err = p.StartRouter(func(*pop.Node, int) string { return options })
	p.must(err)
}

// configure announces both virtual addresses, with more keys for [anycast].
func (p *popRig) configure(n *pop.Node, keys ...string) {
	p.t.Helper()
	p.must(n.Configure("[node]\nworkers = 1\n" + p.settings + pop.Service(p.probeTimeout) + p.tables +
		"[anycast]\nprefixes = " + list(pop.VIP4, pop.VIP6) + "\n" + strings.Join(keys, "\n")))
}

// startAll brings up the whole POP, and waits until the router uses every node.
func (p *popRig) startAll(bfd bool, keys ...string) {
	p.t.Helper()
	p.serve(pop.Backends...)
	p.route(pop.Dialled + map[bool]string{true: "bfd on;"}[bfd])
	for _, n := range p.Nodes {
		p.configure(n, append(keys, n.Neighbors(fmt.Sprint(", bfd = ", bfd)))...)
		p.must(n.Start(built("weir")))
	}
	p.wantPaths(p.Nodes...)
}

// wantPaths waits until the router uses these nodes for both addresses, and returns how long that took.
func (p *popRig) wantPaths(nodes ...*pop.Node) time.Duration {
	p.t.Helper()
	began := time.Now()
	for _, vip := range []netip.Addr{pop.VIP4, pop.VIP6} {
		_, err := p.AwaitPaths(vip, nodes...)
		p.must(err)
	}
	return time.Since(began)
}

func (p *popRig) connect(vip netip.Addr, count int) []*pop.Client {
	p.t.Helper()
	clients, err := p.Connect(vip, count)
	p.must(err)
	return clients
}

func (p *popRig) cli(n *pop.Node, args ...string) string {
	p.t.Helper()
	out, err := n.Weir.Run(args...)
	p.must(err)
	return out
}

// await waits for the node's first prefix to have a state, and a reason that holds some words.
func (p *popRig) await(n *pop.Node, state, reason string) (prefix node.Prefix) {
	p.t.Helper()
	labtest.Eventually(p.t, fmt.Sprintf("the prefix to be %s (%s)", state, reason), func() bool {
		time.Sleep(50 * time.Millisecond)
		all, err := node.Ask[[]node.Prefix](n.Weir, "anycast", "list")
		p.must(err)
		prefix = all[0]
		return prefix.State == state && strings.Contains(prefix.Reason, reason)
	})
	return prefix
}

// wantRoute waits for the router's routes to a virtual address to show all of the phrases.
func (p *popRig) wantRoute(vip netip.Addr, phrases ...string) {
	p.t.Helper()
	var shown string
	defer func() {
		if p.t.Failed() {
			p.t.Log(shown)
		}
	}()
	labtest.Eventually(p.t, fmt.Sprintf("a route with %q", phrases), func() bool {
		time.Sleep(50 * time.Millisecond)
		shown = p.router.Ask("show route all for " + vip.String())
		return !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(shown, phrase) })
	})
}

func (p *popRig) hasAddress(n *pop.Node, a netip.Addr) bool {
	conn, err := n.ListenUDP(netip.AddrPortFrom(a, 0))
	return err == nil && conn.Close() == nil
}

func TestPOPSpreadsAndDrains(t *testing.T) {
	p := newPOP(t, 3)
	p.settings = "interfaces = [\"front\", \"back\"]\n" // offloaded packets are traffic too
	p.startAll(false, `drain_delay = "1s"`, `drain_quiet = "1s"`)
	clients, clients6 := p.connect(pop.VIP4, 60), p.connect(pop.VIP6, 60)
	for _, spread := range [][]int{p.Spread(clients), p.Spread(clients6)} {
		if slices.Contains(spread, 0) {
			t.Errorf("the nodes have %v clients", spread)
		}
	}

	// BIRD takes an IPv6 route out of the kernel before it puts in the new
	// one, so only IPv4 keeps sending meanwhile.
	n := p.Nodes[0]
	stop := pop.Load(clients)
	drain, err := node.Ask[node.Drain](n.Weir, "node", "drain", "--reason", "new disk", "--wait")
	r, failure := stop()
	p.must(err)
	p.must(failure)
	if spread := p.Spread(clients); drain != (node.Drain{Phase: "drained", Reason: "new disk"}) || spread[0] != 0 || r.Rerouted == 0 {
		t.Errorf("after %+v the nodes have %v clients, and %d moved", drain, spread, r.Rerouted)
	}
	p.wantPaths(p.Others(n)...)
	_, err = pop.Load(clients6)()
	p.must(err)

	p.must(n.Weir.Stop(syscall.SIGTERM))
	if p.hasAddress(n, pop.VIP4) || p.hasAddress(n, pop.VIP6) {
		t.Error("a stopped node still has a virtual address")
	}
	p.must(n.Start(built("weir")))
	labtest.Eventually(t, "the session", func() bool { return p.await(n, "drained", "new disk").Neighbors[0].State == "established" })
	if paths := p.Paths(pop.VIP4); len(paths) != 2 {
		t.Errorf("after a restart of the drained node the router uses %v", paths)
	}
	p.cli(n, "node", "enable")
	p.wantPaths(p.Nodes...)
}

// slowRouter freezes BIRD for three seconds, while the router's kernel forwards as before.
func (p *popRig) slowRouter() {
	p.router.Signal(syscall.SIGSTOP)
	time.AfterFunc(3*time.Second, func() { p.router.Signal(syscall.SIGCONT) })
}

func TestPOPRouterIsSlow(t *testing.T) {
	p := newPOP(t, 3)
	p.settings = "interfaces = [\"front\", \"back\"]\n"
	p.startAll(false, `drain_delay = "0s"`, `drain_quiet = "1500ms"`)
	stop := pop.Load(p.connect(pop.VIP4, 40))
	defer stop() //nolint:errcheck // checked below

	p.slowRouter()
	if _, err := p.Nodes[0].Weir.Run("node", "drain", "--wait", "--timeout", "100ms"); err == nil || !strings.Contains(err.Error(), "the drain goes on") {
		t.Errorf("a drain that timed out gave %v", err)
	}
	p.cli(p.Nodes[0], "node", "drain", "--wait")
	_ = p.Nodes[0].Weir.Stop(syscall.SIGKILL) // which is its error

	p.slowRouter()
	p.must(p.Nodes[1].Weir.Stop(syscall.SIGTERM))
	p.wantPaths(p.Nodes[2])
	_, err := stop()
	p.must(err)
}

func TestPOPDropsDeadNodes(t *testing.T) {
	p := newPOP(t, 3)
	p.startAll(true)
	dropped := func(cause string, n *pop.Node) {
		t.Helper()
		took := p.wantPaths(p.Others(n)...)
		if t.Logf("%s: dropped after %v", cause, took); took > pop.BFDDeadline+time.Second {
			t.Errorf("that is over a second after BFD's deadline of %v", pop.BFDDeadline)
		}
	}

	n := p.Nodes[0]
	p.must(n.AwaitBFD())
	labtest.Eventually(t, "the router's side of BFD", func() bool { return strings.Count(p.router.Ask("show bfd sessions"), " Up ") == 6 })
	mend, err := n.Cut()
	p.must(err)
	dropped("a cut link", n)
	p.await(n, "pending", "no session")
	p.must(mend())
	p.wantPaths(p.Nodes...)

	n = p.Nodes[1]
	n.Weir.Signal(syscall.SIGKILL)
	dropped("kill -9", n)
	_ = n.Weir.Wait()
	p.must(n.Start(built("weir")))
	p.cli(n, "node", "drain") // so that it stops at once
	p.must(n.Weir.Stop(syscall.SIGTERM))
	if p.hasAddress(n, pop.VIP4) || p.hasAddress(n, pop.VIP6) {
		t.Error("the killed daemon's successor left a virtual address")
	}
}

func TestPOPWireGuardClientRecovers(t *testing.T) {
	p := newPOP(t, 2)
	labtest.NeedTUN(t)
	var err error
	p.tables, err = p.Tunnel()
	p.must(err)
	p.startAll(false)
	peer, err := p.ConnectPeer()
	p.must(err)
	n, err := peer.Node(p.Nodes)
	p.must(err)
	_ = n.Weir.Stop(syscall.SIGKILL)
	gap, err := peer.AwaitReply()
	p.must(err)
	t.Logf("the gap was %v", gap)
	n, err = peer.Node(p.Others(n))
	p.must(err)

	wg0, err := n.Link("wg0")
	p.must(err)
	p.must(n.Netlink.LinkSetDown(wg0))
	p.await(n, "withdrawn", "tunnel wg0: its interface is down")
	p.wantPaths()
}
