// Package table announces routes by putting them in a spare kernel table, for
// a routing daemon to pick up.
//
// They point at a TUN device that carries nothing. The kernel deletes the
// device, and the routes with it, when the process ends, however it ends.
package table

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/anycast/internal/speaker"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Operators' filters match these.
const (
	protocol       = 201
	healthyMetric  = 100
	drainingMetric = 200
)

type entry struct {
	prefix netip.Prefix
	metric int
}

// Table is a speaker.Voice.
type Table struct {
	number uint32
	tun    int
	device netlink.Link
	added  map[entry]bool
}

// Open makes the device.
func Open(number uint32) (*Table, error) {
	t := &Table{number: number}
	if err := t.makeDevice(); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Table) makeDevice() error {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("kernel_table needs /dev/net/tun: %w", err)
	}
	request, _ := unix.NewIfreq("weir-anycast%d") // the name fits
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	var device netlink.Link
	if err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err == nil {
		device, err = netlink.LinkByName(request.Name())
	}
	if err != nil {
		unix.Close(fd)
		return fmt.Errorf("make a device for the routes of kernel_table, which needs CAP_NET_ADMIN: %w", err)
	}
	t.tun, t.device, t.added = fd, device, map[entry]bool{}
	return nil
}

// raise brings the device up, and makes another if someone has deleted it.
func (t *Table) raise() error {
	err := netlink.LinkSetUp(t.device)
	if old := t.tun; errors.Is(err, unix.ENODEV) {
		if err = t.makeDevice(); err == nil {
			unix.Close(old)
			err = netlink.LinkSetUp(t.device)
		}
	}
	return err
}

// Apply adds before it deletes, so a prefix whose metric changes always has a route.
func (t *Table) Apply(_ spec.Speaker, routes []speaker.Route) (err error) {
	if err := t.raise(); err != nil {
		return fmt.Errorf("bring up %s: %w", t.device.Attrs().Name, err)
	}
	want := map[entry]bool{}
	for _, r := range routes {
		e := entry{r.Prefix, healthyMetric}
		if r.Draining {
			e.metric = drainingMetric
		}
		want[e] = true
		if failure := netlink.RouteAdd(t.route(e)); failure == nil {
			t.added[e] = true
		} else if !t.added[e] || !errors.Is(failure, unix.EEXIST) {
			err = fmt.Errorf("add %v to table %d: %w", e.prefix, t.number, failure)
		}
	}
	for e := range t.added {
		if want[e] {
			continue
		}
		if failure := netlink.RouteDel(t.route(e)); failure == nil || errors.Is(failure, unix.ESRCH) {
			delete(t.added, e)
		} else {
			err = fmt.Errorf("delete %v from table %d: %w", e.prefix, t.number, failure)
		}
	}
	return err
}

func (t *Table) route(e entry) *netlink.Route {
	a := e.prefix.Addr()
	r := &netlink.Route{
		Dst:       &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(e.prefix.Bits(), a.BitLen())},
		LinkIndex: t.device.Attrs().Index, Table: int(t.number), Protocol: protocol, Priority: e.metric,
	}
	if a.Is4() {
		r.Scope = netlink.SCOPE_LINK
	}
	return r
}

// Neighbors are the routing daemon's business.
func (*Table) Neighbors() []stats.Neighbor { return nil }

// Close deletes the routes one by one: the kernel tells no one of the IPv4
// routes that go with a device.
func (t *Table) Close() {
	for e := range t.added {
		_ = netlink.RouteDel(t.route(e)) // or else it goes with the device
	}
	unix.Close(t.tun)
}
