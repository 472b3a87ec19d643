package netlab

import (
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// End is one end of a veth pair.
type End struct {
	NS    *NS
	Name  string
	Addrs []string // such as "192.0.2.1/24"
}

// Veth is a cable between two namespaces.
type Veth struct {
	A, B   End
	MTU    int // default 1500
	Queues int // for each direction; default 1
}

// Create makes the pair and returns once it carries packets.
func (v Veth) Create() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = v.A.Name, v.MTU
	attrs.NumRxQueues, attrs.NumTxQueues = max(v.Queues, 1), max(v.Queues, 1)
	pair := netlink.NewVeth(attrs)
	pair.PeerName, pair.PeerNamespace = v.B.Name, netlink.NsFd(v.B.NS.FD())
	if err := v.A.NS.Netlink.LinkAdd(pair); err != nil {
		return fmt.Errorf("create veth pair %s, %s: %w", v.A.Name, v.B.Name, err)
	}
	ends := []End{v.A, v.B}
	for _, end := range ends {
		if err := end.NS.SetUp(end.Name); err != nil {
			return err
		}
	}
	for _, end := range ends {
		if err := end.NS.awaitCarrier(end.Name); err != nil {
			return err
		}
		if err := end.NS.AddAddrs(end.Name, end.Addrs...); err != nil {
			return err
		}
	}
	return nil
}

// awaitCarrier waits for the kernel to notice the carrier, which it does in
// the background. Until then the device discards what it is given.
func (ns *NS) awaitCarrier(dev string) error {
	return await(dev+" to come up", func() (bool, error) {
		link, err := ns.Link(dev)
		return err == nil && link.Attrs().OperState == netlink.OperUp, err
	})
}

func await(what string, done func() (bool, error)) error {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
	return fmt.Errorf("timed out waiting for %s", what)
}

// Link finds a device by name.
func (ns *NS) Link(dev string) (netlink.Link, error) {
	link, err := ns.Netlink.LinkByName(dev)
	if err != nil {
		return nil, fmt.Errorf("find device %s: %w", dev, err)
	}
	return link, nil
}

// SetUp brings a device up.
func (ns *NS) SetUp(dev string) error {
	link, err := ns.Link(dev)
	if err != nil {
		return err
	}
	if err := ns.Netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring %s up: %w", dev, err)
	}
	return nil
}

// SetMTU changes the MTU of a device.
func (ns *NS) SetMTU(dev string, mtu int) error {
	link, err := ns.Link(dev)
	if err != nil {
		return err
	}
	if err := ns.Netlink.LinkSetMTU(link, mtu); err != nil {
		return fmt.Errorf("set the MTU of %s to %d: %w", dev, mtu, err)
	}
	return nil
}

// AddAddrs gives addresses such as "192.0.2.1/24" to a device that is up.
// They are usable when it returns.
func (ns *NS) AddAddrs(dev string, addrs ...string) error {
	link, err := ns.Link(dev)
	if err != nil {
		return err
	}
	for _, text := range addrs {
		prefix, err := netip.ParsePrefix(text)
		if err == nil {
			err = ns.Netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(prefix), Flags: unix.IFA_F_NODAD})
		}
		if err == nil && prefix.Addr().Is6() {
			err = ns.awaitLocal(prefix.Addr())
		}
		if err != nil {
			return fmt.Errorf("add address %s to %s: %w", text, dev, err)
		}
	}
	return nil
}

// awaitLocal waits for an IPv6 address's local route, which the kernel adds
// in the background even without duplicate address detection.
func (ns *NS) awaitLocal(addr netip.Addr) error {
	return await("its local route", func() (bool, error) {
		routes, err := ns.Netlink.RouteGet(addr.AsSlice())
		return addr.IsLinkLocalUnicast() || err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL, nil
	})
}

// Route says how to reach a prefix.
type Route struct {
	To  string // such as "0.0.0.0/0"
	Via string // the gateway, if any
	Dev string // needed only without Via
	MTU int    // default: the device's
}

// SetRoutes adds routes, or replaces those with the same prefixes.
func (ns *NS) SetRoutes(routes ...Route) error {
	for _, r := range routes {
		if err := ns.setRoute(r); err != nil {
			return fmt.Errorf("set the route to %s: %w", r.To, err)
		}
	}
	return nil
}

func (ns *NS) setRoute(r Route) error {
	to, err := netip.ParsePrefix(r.To)
	if err != nil {
		return err
	}
	route := netlink.Route{Dst: ipNet(to.Masked()), MTU: r.MTU, Scope: netlink.SCOPE_LINK}
	if r.Via != "" {
		via, err := netip.ParseAddr(r.Via)
		if err != nil {
			return err
		}
		route.Gw, route.Scope = via.AsSlice(), netlink.SCOPE_UNIVERSE
	}
	if r.Dev != "" {
		link, err := ns.Link(r.Dev)
		if err != nil {
			return err
		}
		route.LinkIndex = link.Attrs().Index
	}
	return ns.Netlink.RouteReplace(&route)
}

// Forward makes the namespace a router, for IPv4 and IPv6.
func (ns *NS) Forward() error {
	if err := ns.Sysctl("net/ipv4/ip_forward", "1"); err != nil {
		return err
	}
	return ns.Sysctl("net/ipv6/conf/all/forwarding", "1")
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
