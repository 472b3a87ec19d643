// Package site builds the network that the demo and the end-to-end tests use:
//
//	clients eth0 --- front node back --- eth0 backends
//
// The virtual addresses are on the node's lo. The node does not forward, so
// whatever crosses it went through weir.
package site

import (
	"net/netip"

	"weir/internal/netlab"
)

// The devices.
const (
	Front = "front" // the node's, towards the clients
	Back  = "back"  // the node's, towards the backends
	Eth   = "eth0"  // the clients' and the backends'
)

// Family holds the site's addresses of one IP version.
type Family struct {
	Name        string
	Any         netip.Addr
	VIPs        [2]netip.Addr
	Front, Back netip.Addr
	Clients     [2]netip.Addr
	Backends    [3]netip.Addr
	linkBits    int
}

// The site's addresses, all from the ranges reserved for documentation.
var (
	V4 = family("ipv4", netip.IPv4Unspecified(), "203.0.113.", "198.51.100.", "192.0.2.", 24)
	V6 = family("ipv6", netip.IPv6Unspecified(), "2001:db8:f::", "2001:db8:c::", "2001:db8:b::", 64)

	Families = []Family{V4, V6}
)

func family(name string, unspecified netip.Addr, vips, front, back string, linkBits int) Family {
	ip := netip.MustParseAddr
	return Family{
		Name:     name,
		Any:      unspecified,
		VIPs:     [2]netip.Addr{ip(vips + "1"), ip(vips + "2")},
		Front:    ip(front + "1"),
		Clients:  [2]netip.Addr{ip(front + "2"), ip(front + "3")},
		Back:     ip(back + "1"),
		Backends: [3]netip.Addr{ip(back + "2"), ip(back + "3"), ip(back + "4")},
		linkBits: linkBits,
	}
}

// Site is three namespaces.
type Site struct{ Clients, Node, Backends *netlab.NS }

// Wire connects the namespaces and gives them their addresses and routes.
func (s Site) Wire() error {
	clients, front := netlab.End{NS: s.Clients, Name: Eth}, netlab.End{NS: s.Node, Name: Front}
	backends, back := netlab.End{NS: s.Backends, Name: Eth}, netlab.End{NS: s.Node, Name: Back}
	for _, f := range Families {
		clients.Addrs = append(clients.Addrs, prefixes(f.linkBits, f.Clients[:]...)...)
		front.Addrs = append(front.Addrs, prefixes(f.linkBits, f.Front)...)
		back.Addrs = append(back.Addrs, prefixes(f.linkBits, f.Back)...)
		backends.Addrs = append(backends.Addrs, prefixes(f.linkBits, f.Backends[:]...)...)
	}
	for _, cable := range []netlab.Veth{{A: clients, B: front}, {A: back, B: backends}} {
		if err := cable.Create(); err != nil {
			return err
		}
	}
	for _, f := range Families {
		if err := s.route(f); err != nil {
			return err
		}
	}
	return nil
}

func (s Site) route(f Family) error {
	if err := s.Node.AddAddrs("lo", prefixes(f.Any.BitLen(), f.VIPs[:]...)...); err != nil {
		return err
	}
	everywhere := netip.PrefixFrom(f.Any, 0).String()
	if err := s.Clients.SetRoutes(netlab.Route{To: everywhere, Via: f.Front.String()}); err != nil {
		return err
	}
	return s.Backends.SetRoutes(netlab.Route{To: everywhere, Via: f.Back.String()})
}

func prefixes(bits int, addrs ...netip.Addr) (list []string) {
	for _, addr := range addrs {
		list = append(list, netip.PrefixFrom(addr, bits).String())
	}
	return list
}
