package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrGone means that someone has deleted the device.
var ErrGone = errors.New("the interface was deleted")

// MTU reads the device's MTU.
func (l *Link) MTU() (int, error) {
	device, err := l.nl.LinkByIndex(l.device.Attrs().Index)
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
		return 0, ErrGone
	} else if err != nil {
		return 0, fmt.Errorf("read the MTU: %w", err)
	}
	return device.Attrs().MTU, nil
}

// SetMTU changes the device's MTU.
func (l *Link) SetMTU(mtu int) error {
	if err := l.nl.LinkSetMTU(l.device, mtu); err != nil {
		return fmt.Errorf("set the MTU to %d: %w", mtu, err)
	}
	return nil
}

// OutsideMTU is the smallest MTU of the routes to endpoints, or else that of
// the default route, or else 0.
func (l *Link) OutsideMTU(endpoints []netip.Addr) (least int) {
	for _, a := range endpoints {
		routes, _ := l.nl.RouteGetWithOptions(a.AsSlice(), &netlink.RouteGetOptions{Mark: l.mark}) // it may have none
		for _, r := range routes {
			if mtu := l.routeMTU(&r); mtu > 0 && (least == 0 || mtu < least) {
				least = mtu
			}
		}
	}
	for _, family := range families {
		if least > 0 {
			break
		}
		if r, _ := findRoute(l.nl, family, unix.RT_TABLE_MAIN, isDefault); r != nil {
			least = l.routeMTU(r)
		}
	}
	return least
}

func (l *Link) routeMTU(r *netlink.Route) int {
	index := r.LinkIndex
	if len(r.MultiPath) > 0 {
		index = r.MultiPath[0].LinkIndex
	}
	if index == 0 || index == l.device.Attrs().Index {
		return 0
	}
	device, err := l.nl.LinkByIndex(index)
	if err != nil || r.Type != unix.RTN_UNICAST && r.Type != unix.RTN_LOCAL {
		return 0
	}
	return cmp.Or(r.MTU, device.Attrs().MTU)
}

// Watch calls changed at once, and then after changes to any device, until ctx
// ends or changed fails.
func Watch(ctx context.Context, changed func() error) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("watch interfaces: %w", err)
	}
	events := os.NewFile(uintptr(fd), "netlink")
	defer events.Close()
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}); err != nil {
		return fmt.Errorf("watch interfaces: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = events.Close() })()
	var message [64]byte // only its arrival matters, so an overflow is as good
	for ctx.Err() == nil {
		if err := changed(); err != nil {
			return err
		}
		// Wait for one event, and take those of the next moment along with it.
		_ = events.SetReadDeadline(time.Time{})
		_, _ = events.Read(message[:])
		_ = events.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
		for {
			if _, err := events.Read(message[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				break
			}
		}
	}
	return nil
}
