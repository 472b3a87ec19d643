// Package link does to a tunnel's interface what wg-quick does with ip(8):
// addresses, MTU, routes and policy rules.
package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/wgconf"
)

// Link is a tunnel's interface. Its addresses and routes vanish with the
// device; only policy rules need Close. It is not safe for concurrent use.
type Link struct {
	nl        *netlink.Handle
	device    netlink.Link
	addresses []netip.Prefix
	table     wgconf.Table
	setMark   func(uint32) error

	mark     uint32         // the tunnel's FwMark, which numbers the table of default routes
	defaults []netip.Prefix // the /0 routes in that table
	routed   map[netip.Prefix]bool
}

// AwaitFree waits until no device has the name. That of a killed process
// takes a moment to go.
func AwaitFree(name string) error {
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		device, err := netlink.LinkByName(name)
		if _, free := errors.AsType[netlink.LinkNotFoundError](err); free {
			return nil
		}
		if err != nil {
			return fmt.Errorf("look for interface %s: %w", name, err)
		}
		if device.Type() != "tuntap" || time.Now().After(deadline) {
			return fmt.Errorf("interface %s already exists; if it is wg-quick's, run `wg-quick down %[1]s` first", name)
		}
	}
}

// Open takes charge of the device called name. setMark is called if a default
// route needs a mark on the tunnel's own packets and the file gives none.
func Open(name string, config *wgconf.Interface, setMark func(uint32) error) (*Link, error) {
	nl, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	device, err := nl.LinkByName(name)
	if err != nil {
		nl.Close()
		return nil, fmt.Errorf("find the interface: %w", err)
	}
	return &Link{nl: nl, device: device, addresses: config.Addresses, table: config.Table, mark: config.FwMark, setMark: setMark, routed: map[netip.Prefix]bool{}}, nil
}

// Up sets the MTU and the addresses, and brings the device up.
func (l *Link) Up(mtu int) error {
	if err := l.SetMTU(mtu); err != nil {
		return err
	}
	for _, a := range l.addresses {
		addr := &netlink.Addr{IPNet: ipNet(a), Broadcast: net.IPv4zero} // zero: no broadcast address
		if a.Addr().Is6() {
			addr.Flags, addr.Broadcast = unix.IFA_F_NODAD, nil
		}
		if err := l.nl.AddrReplace(l.device, addr); err != nil {
			return fmt.Errorf("add address %v: %w", a, explain(err, a))
		}
	}
	if err := l.nl.LinkSetUp(l.device); err != nil {
		return fmt.Errorf("bring the interface up: %w", err)
	}
	return nil
}

// Close removes the policy rules.
func (l *Link) Close() error {
	defer l.nl.Close()
	return l.RemoveRoutes(slices.Clone(l.defaults))
}

func explain(err error, p netip.Prefix) error {
	if p.Addr().Is6() && (errors.Is(err, unix.EACCES) || errors.Is(err, unix.EOPNOTSUPP)) {
		return fmt.Errorf("%w (is IPv6 disabled?)", err)
	}
	return err
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

var families = []int{netlink.FAMILY_V4, netlink.FAMILY_V6}

func familyOf(p netip.Prefix) int {
	if p.Addr().Is4() {
		return netlink.FAMILY_V4
	}
	return netlink.FAMILY_V6
}

// consistently repeats a dump that a concurrent change interrupted.
func consistently[T any](dump func() (T, error)) (result T, err error) {
	for range 10 {
		if result, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}
