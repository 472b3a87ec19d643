package link

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/wgconf"
)

// NeedsRoute reports whether traffic for p would miss the device without a
// route of its own. The kernel already routes the prefixes of its addresses.
func (l *Link) NeedsRoute(p netip.Prefix) bool {
	switch l.table {
	case wgconf.TableOff:
		return false
	case wgconf.TableAuto, unix.RT_TABLE_MAIN:
		return !slices.ContainsFunc(l.addresses, func(a netip.Prefix) bool { return a.Bits() <= p.Bits() && a.Contains(p.Addr()) })
	}
	return true
}

func (l *Link) byPolicy(p netip.Prefix) bool { return l.table == wgconf.TableAuto && p.Bits() == 0 }

func (l *Link) route(p netip.Prefix) *netlink.Route {
	r := &netlink.Route{LinkIndex: l.device.Attrs().Index, Dst: ipNet(p), Scope: netlink.SCOPE_LINK, Table: int(l.table)}
	if l.byPolicy(p) {
		r.Table = int(l.mark)
	} else if l.table == wgconf.TableAuto {
		r.Table = unix.RT_TABLE_MAIN
	}
	return r
}

// AddRoutes routes prefixes to the device. It never replaces another route.
func (l *Link) AddRoutes(prefixes []netip.Prefix) error {
	for _, p := range prefixes {
		if !l.NeedsRoute(p) {
			continue
		}
		add := l.addRoute
		if l.byPolicy(p) {
			add = l.addDefault
		}
		if err := add(p); err != nil {
			return fmt.Errorf("add a route for %v: %w", p, explain(err, p))
		}
		l.routed[p] = true
	}
	return nil
}

// Routed returns the prefixes that have been given routes.
func (l *Link) Routed() map[netip.Prefix]bool { return maps.Clone(l.routed) }

func (l *Link) addRoute(p netip.Prefix) error {
	r := l.route(p)
	err := l.nl.RouteAdd(r)
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	ours, err := consistently(func() ([]netlink.Route, error) {
		return l.nl.RouteListFiltered(familyOf(p), r, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_DST|netlink.RT_FILTER_OIF)
	})
	if err == nil && len(ours) == 0 {
		return errors.New("the host already routes it elsewhere; remove that route, or set Table = off")
	}
	return err
}

// RemoveRoutes undoes AddRoutes. A route that is not there is no error.
func (l *Link) RemoveRoutes(prefixes []netip.Prefix) error {
	var errs []error
	for _, p := range prefixes {
		if !l.NeedsRoute(p) || l.byPolicy(p) && !slices.Contains(l.defaults, p) {
			continue
		}
		delete(l.routed, p)
		if err := l.nl.RouteDel(l.route(p)); err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("remove the route for %v: %w", p, err))
		}
		if l.byPolicy(p) {
			l.defaults = slices.DeleteFunc(l.defaults, func(q netip.Prefix) bool { return q == p })
			errs = append(errs, sweep(l.nl, familyOf(p)))
		}
	}
	return errors.Join(errs...)
}

// findRoute returns the first route of a table that match accepts, or nil.
func findRoute(nl *netlink.Handle, family, table int, match func(*netlink.Route) bool) (*netlink.Route, error) {
	return consistently(func() (found *netlink.Route, err error) {
		err = nl.RouteListFilteredIter(family, &netlink.Route{Table: table}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
			if found == nil && match(&r) {
				found = &r
			}
			return true // the dump has to be read to its end
		})
		return found, err
	})
}

func isDefault(r *netlink.Route) bool {
	if r.Dst == nil {
		return true
	}
	bits, _ := r.Dst.Mask.Size()
	return bits == 0
}
