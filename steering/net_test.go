package steering

import (
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

// network is a client, the node (the tests' own namespace) and a backend. The
// node's devices are front and back; the others each have an eth0.
type network struct {
	client, node, backend *netlab.NS
}

// ends is the addresses of one relayed flow.
type ends struct{ client, listen, upstream, backend netip.AddrPort }

var (
	flow4 = ends{addrPort("198.51.100.2:4000"), addrPort("198.51.100.1:443"), addrPort("192.0.2.1:20000"), addrPort("192.0.2.2:8443")}
	flow6 = ends{addrPort("[2001:db8:c::2]:4000"), addrPort("[2001:db8:c::1]:443"), addrPort("[2001:db8:b::1]:20000"), addrPort("[2001:db8:b::2]:8443")}
)

// offload leaves the upstream address to the route.
func (e ends) offload() *spec.Offload {
	return &spec.Offload{
		Client: inet.AddrFrom(e.client), Listen: inet.AddrFrom(e.listen), Upstream: inet.Addr{Port: e.upstream.Port()},
		Backend: inet.AddrFrom(e.backend), Slot: 9, Answered: true,
	}
}

func install(t testing.TB, k *Kernel, f *spec.Offload) spec.OffloadHandle {
	t.Helper()
	h, result := k.Install(f)
	if result != spec.Offloaded {
		t.Fatalf("Install: result %d", result)
	}
	return h
}

func newNetwork(t testing.TB, forwarding bool) *network {
	labtest.NeedBPF(t)
	n := &network{client: labtest.NS(t), node: labtest.Here(t), backend: labtest.NS(t)}
	for _, v := range []netlab.Veth{
		{
			A: netlab.End{NS: n.node, Name: "front", Addrs: []string{"198.51.100.1/24", "2001:db8:c::1/64"}},
			B: netlab.End{NS: n.client, Name: "eth0", Addrs: []string{"198.51.100.2/24", "2001:db8:c::2/64"}},
		},
		{
			A: netlab.End{NS: n.node, Name: "back", Addrs: []string{"192.0.2.1/24", "2001:db8:b::1/64"}},
			B: netlab.End{NS: n.backend, Name: "eth0", Addrs: []string{"192.0.2.2/24", "2001:db8:b::2/64"}},
		},
	} {
		labtest.Must(t, v.Create())
		t.Cleanup(func() { _ = netlink.LinkDel(device(t, n.node, v.A.Name)) })
	}
	on := map[bool]string{true: "1", false: "0"}[forwarding]
	labtest.Must(t, n.node.Sysctl("net/ipv4/ip_forward", on))
	labtest.Must(t, n.node.Sysctl("net/ipv6/conf/all/forwarding", on))
	for _, e := range []ends{flow4, flow6} {
		n.setNeighbour(t, "front", e.client.Addr(), mac(t, n.client, "eth0"), netlink.NUD_PERMANENT)
		n.setNeighbour(t, "back", e.backend.Addr(), mac(t, n.backend, "eth0"), netlink.NUD_PERMANENT)
	}
	// A veth receives XDP frames only with GRO.
	labtest.Must(t, n.client.SetFeatures("eth0", true, netlab.GRO))
	labtest.Must(t, n.backend.SetFeatures("eth0", true, netlab.GRO))
	return n
}

func device(t testing.TB, ns *netlab.NS, name string) netlink.Link {
	t.Helper()
	l, err := ns.Link(name)
	labtest.Must(t, err)
	return l
}

func mac(t testing.TB, ns *netlab.NS, name string) net.HardwareAddr {
	return device(t, ns, name).Attrs().HardwareAddr
}

func (n *network) setNeighbour(t testing.TB, dev string, a netip.Addr, mac net.HardwareAddr, state int) {
	t.Helper()
	labtest.Must(t, netlink.NeighSet(&netlink.Neigh{LinkIndex: device(t, n.node, dev).Attrs().Index, IP: a.AsSlice(), HardwareAddr: mac, State: state}))
}

// attach loads the programs onto both of the node's devices.
func (n *network) attach(t testing.TB, c Config) *Kernel {
	t.Helper()
	k := load(t, c)
	labtest.Must(t, k.Attach("front"))
	labtest.Must(t, k.Attach("back"))
	return k
}
