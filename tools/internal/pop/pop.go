// Package pop builds a point of presence for the demo and the end-to-end tests:
//
//	                  /-- front node 1 back --\
//	clients -- router --- front node 2 back --- backends
//	                  \-- front node 3 back --/
//
// The router runs BIRD 2 and spreads flows over the nodes that announce a
// prefix. The nodes do not forward, so whatever crosses one went through weir.
package pop

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"

	"weir/internal/netlab"
	"weir/tools/internal/node"
)

// The autonomous systems.
const (
	RouterASN = 65000
	NodeASN   = 65001
)

// The virtual addresses and the backends'.
var (
	VIP4     = ip("203.0.113.1")
	VIP6     = ip("2001:db8:f::1")
	Backends = []netip.Addr{ip("192.0.2.2"), ip("192.0.2.3"), ip("192.0.2.4")}
)

func ip(format string, args ...any) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(format, args...))
}

// POP is the network and what runs in it.
type POP struct {
	Clients, Router, Backends *netlab.NS
	Nodes                     []*Node
	Dir                       string

	undo []func()
}

// Node is a machine that runs weir.
type Node struct {
	*netlab.NS
	Weir   *node.Node // the latest one started
	Number int        // from 1
	Dir    string
	// The two ends of its link to the router, in IPv4 and IPv6.
	Own, Gateway [2]netip.Addr

	pop *POP
}

// New wires a POP. Its files go in dir, whose path must be short enough for a socket's.
func New(dir string, nodes int) (*POP, error) {
	p := &POP{Dir: dir}
	err := p.wire()
	for i := 1; i <= nodes && err == nil; i++ {
		err = p.addNode(i)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *POP) later(f func()) { p.undo = append(p.undo, f) }

// Close ends everything that was started.
func (p *POP) Close() {
	for _, f := range slices.Backward(p.undo) {
		f()
	}
}

func (p *POP) namespace() (*netlab.NS, error) {
	ns, err := netlab.New()
	if err != nil {
		return nil, err
	}
	p.later(ns.Close)
	// A namespace inherits this from the machine, and a draining node still
	// sends from an address that the router no longer routes to it.
	return ns, errors.Join(ns.Sysctl("net/ipv4/conf/all/rp_filter", "0"), ns.Sysctl("net/ipv4/conf/default/rp_filter", "0"))
}

func (p *POP) wire() (err error) {
	for _, ns := range []**netlab.NS{&p.Clients, &p.Router, &p.Backends} {
		if *ns, err = p.namespace(); err != nil {
			return err
		}
	}
	err = errors.Join(p.Router.Forward(), netlab.Veth{
		A: netlab.End{NS: p.Clients, Name: "eth0", Addrs: []string{"198.51.100.130/25", "2001:db8:c::2/64"}},
		B: netlab.End{NS: p.Router, Name: "clients", Addrs: []string{"198.51.100.129/25", "2001:db8:c::1/64"}},
	}.Create(), p.Clients.SetRoutes(netlab.Route{To: "0.0.0.0/0", Via: "198.51.100.129"}, netlab.Route{To: "::/0", Via: "2001:db8:c::1"}))
	for _, family := range []string{"net/ipv4/", "net/ipv6/"} {
		// Addresses, protocol and ports. Policy 1 would reuse the sender's
		// hash, which over a veth can change within one flow.
		err = errors.Join(err, p.Router.Sysctl(family+"fib_multipath_hash_fields", "0x37"), p.Router.Sysctl(family+"fib_multipath_hash_policy", "3"))
	}
	for _, a := range Backends {
		err = errors.Join(err, p.Backends.AddAddrs("lo", a.String()+"/32"))
	}
	return err
}

func (p *POP) addNode(i int) (err error) {
	n := &Node{
		Number: i, Dir: filepath.Join(p.Dir, fmt.Sprint("node", i)), pop: p,
		Gateway: [2]netip.Addr{ip("198.51.100.%d", 4*i+1), ip("2001:db8:a:%d::1", i)},
		Own:     [2]netip.Addr{ip("198.51.100.%d", 4*i+2), ip("2001:db8:a:%d::2", i)},
	}
	if n.NS, err = p.namespace(); err != nil {
		return err
	}
	p.Nodes = append(p.Nodes, n)
	link := func(a [2]netip.Addr) []string { return []string{a[0].String() + "/30", a[1].String() + "/64"} }
	back, backends := ip("192.0.2.%d", 128+4*i+1).String(), ip("192.0.2.%d", 128+4*i+2).String()
	return errors.Join(
		os.Mkdir(n.Dir, 0o700),
		netlab.Veth{
			A: netlab.End{NS: p.Router, Name: n.String(), Addrs: link(n.Gateway)},
			B: netlab.End{NS: n.NS, Name: "front", Addrs: link(n.Own)},
		}.Create(),
		netlab.Veth{
			A: netlab.End{NS: n.NS, Name: "back", Addrs: []string{back + "/30"}},
			B: netlab.End{NS: p.Backends, Name: n.String(), Addrs: []string{backends + "/30"}},
		}.Create(),
		n.SetRoutes(
			netlab.Route{To: "0.0.0.0/0", Via: n.Gateway[0].String()}, netlab.Route{To: "::/0", Via: n.Gateway[1].String()},
			netlab.Route{To: "192.0.2.0/25", Via: backends},
		),
	)
}

// String is also the name of the router's and the backends' device towards the node.
func (n *Node) String() string { return fmt.Sprint("node", n.Number) }

// Configure writes the node's weir.toml.
func (n *Node) Configure(config string) error {
	return os.WriteFile(filepath.Join(n.Dir, "weir.toml"), []byte(config), 0o600)
}

// Start runs weir as configured, and waits until it serves.
func (n *Node) Start(binary string, setup ...func() error) error {
	weir, err := node.Start(n.NS, node.Config{
		Binary: binary, Dir: n.Dir, Args: []string{"-c", filepath.Join(n.Dir, "weir.toml")}, Setup: setup,
		Env: []string{"WEIR_UAPI_DIR=" + n.Dir, "WEIR_PIN_DIR=" + filepath.Join("/sys/fs/bpf", filepath.Base(n.pop.Dir)+n.String())},
	})
	if err == nil {
		n.Weir = weir
		n.pop.later(func() { _ = weir.Stop(syscall.SIGKILL) })
	}
	return err
}

// Cut makes the node's link to the router lose every packet while both ends
// stay up, as a fault in a switch between them would. mend undoes that.
func (n *Node) Cut() (mend func() error, err error) {
	each := func(change func(*netlink.Handle, netlink.Qdisc) error) error {
		for ns, dev := range map[*netlab.NS]string{n.NS: "front", n.pop.Router: n.String()} {
			link, err := ns.Link(dev)
			if err == nil {
				attrs := netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.HANDLE_ROOT, Handle: netlink.MakeHandle(1, 0)}
				err = change(ns.Netlink, &netlink.GenericQdisc{QdiscAttrs: attrs, QdiscType: "blackhole"})
			}
			if err != nil {
				return fmt.Errorf("change the queue of %s: %w", dev, err)
			}
		}
		return nil
	}
	return func() error { return each((*netlink.Handle).QdiscDel) }, each((*netlink.Handle).QdiscAdd)
}

// Paths lists the nodes to which the router's kernel sends packets for an address.
func (p *POP) Paths(to netip.Addr) (nodes []*Node) {
	routes, _ := p.Router.Netlink.RouteList(nil, netlink.FAMILY_ALL) // a failure looks like no route, and callers ask again
	var hops []string
	for _, r := range routes {
		if r.Dst != nil && r.Dst.Contains(to.AsSlice()) {
			hops = append(hops, r.Gw.String())
			for _, hop := range r.MultiPath {
				hops = append(hops, hop.Gw.String())
			}
		}
	}
	for _, n := range p.Nodes {
		if slices.Contains(hops, n.Own[0].String()) || slices.Contains(hops, n.Own[1].String()) {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// AwaitPaths waits until the router uses exactly these nodes, and returns how long that took.
func (p *POP) AwaitPaths(to netip.Addr, want ...*Node) (time.Duration, error) {
	began := time.Now()
	for ; !slices.Equal(p.Paths(to), want); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > patience {
			return 0, fmt.Errorf("the router sends %v to %v, not to %v", to, p.Paths(to), want)
		}
	}
	return time.Since(began), nil
}

// Others lists the nodes but one.
func (p *POP) Others(n *Node) []*Node {
	return slices.DeleteFunc(slices.Clone(p.Nodes), func(other *Node) bool { return other == n })
}

const patience = 40 * time.Second
