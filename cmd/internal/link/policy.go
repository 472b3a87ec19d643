package link

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	firstTable = 51820 // where wg-quick starts looking for a free one
	// ruleProtocol tags our rules, so that those of a killed daemon can be
	// told from anyone else's. No routing daemon is registered under it.
	ruleProtocol = 87
)

// addDefault routes everything into the tunnel except its own packets, as
// wg-quick does: the route gets a table of its own, and two rules with
// neighbouring priorities lead there.
//
//	lookup main suppress_prefixlength 0
//	not fwmark MARK lookup MARK
func (l *Link) addDefault(p netip.Prefix) error {
	if slices.Contains(l.defaults, p) {
		return nil
	}
	if l.mark == 0 {
		table, err := l.freeTable()
		if err == nil {
			err = l.setMark(table)
		}
		if err != nil {
			return err
		}
		l.mark = table
	}
	// The route comes first, or another daemon's sweep could take the rules.
	if err := l.addRoute(p); err != nil {
		return err
	}
	l.defaults = append(l.defaults, p)
	rules, err := listRules(l.nl, familyOf(p))
	if err != nil {
		return err
	}
	first := 32766 // the main table's
	for _, r := range rules {
		if r.Priority > 2 {
			first = min(first, r.Priority)
		}
	}
	unmarked, specific := newRule(familyOf(p), first-1, int(l.mark)), newRule(familyOf(p), first-2, unix.RT_TABLE_MAIN)
	unmarked.Mark, unmarked.Invert = l.mark, true
	specific.SuppressPrefixlen = 0
	if err := errors.Join(l.nl.RuleAdd(unmarked), l.nl.RuleAdd(specific)); err != nil {
		return fmt.Errorf("add policy rules: %w", err)
	}
	return nil
}

// PolicyMark is the mark that the policy rules rely on, or 0 if there are none.
func (l *Link) PolicyMark() uint32 {
	if len(l.defaults) == 0 {
		return 0
	}
	return l.mark
}

// FilteredOn names a device whose strict reverse-path filter would drop the
// peer's packets, now that the way back to it seems to be the tunnel.
func (l *Link) FilteredOn() (device string) {
	if !slices.ContainsFunc(l.defaults, func(p netip.Prefix) bool { return p.Addr().Is4() }) {
		return ""
	}
	const conf = "/proc/sys/net/ipv4/conf"
	read := func(device string) string {
		raw, _ := os.ReadFile(filepath.Join(conf, device, "rp_filter"))
		return strings.TrimSpace(string(raw))
	}
	devices, _ := os.ReadDir(conf)
	for _, d := range devices {
		if name := d.Name(); !slices.Contains([]string{"all", "default", "lo", l.device.Attrs().Name}, name) && max(read("all"), read(name)) == "1" {
			return name
		}
	}
	return ""
}

func newRule(family, priority, table int) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table, r.Protocol = family, priority, table, ruleProtocol
	return r
}

func listRules(nl *netlink.Handle, family int) ([]netlink.Rule, error) {
	return consistently(func() ([]netlink.Rule, error) { return nl.RuleList(family) })
}

func (l *Link) freeTable() (uint32, error) {
	for table := firstTable; ; table++ {
		r, err := findRoute(l.nl, netlink.FAMILY_ALL, table, func(*netlink.Route) bool { return true })
		if r == nil {
			return uint32(table), err
		}
	}
}

// Sweep removes the policy rules that a killed daemon left behind.
func Sweep() error {
	nl, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer nl.Close()
	return errors.Join(sweep(nl, netlink.FAMILY_V4), sweep(nl, netlink.FAMILY_V6))
}

// sweep removes each pair of our rules that leads to no tunnel.
func sweep(nl *netlink.Handle, family int) error {
	rules, err := listRules(nl, family)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	} else if err != nil {
		return fmt.Errorf("list policy rules: %w", err)
	}
	rules = slices.DeleteFunc(rules, func(r netlink.Rule) bool { return r.Protocol != ruleProtocol })
	live := map[int]bool{} // by priority
	for _, r := range rules {
		if r.Invert {
			if live[r.Priority], err = leadsToTunnel(nl, family, r.Table); err != nil {
				return fmt.Errorf("list routes: %w", err)
			}
		}
	}
	for _, r := range slices.Backward(rules) { // the reverse would briefly route the LAN into the table
		if r.Invert && live[r.Priority] || !r.Invert && live[r.Priority+1] {
			continue
		}
		if err := nl.RuleDel(newRule(family, r.Priority, r.Table)); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove policy rule %d: %w", r.Priority, err)
		}
	}
	return nil
}

func leadsToTunnel(nl *netlink.Handle, family, table int) (bool, error) {
	r, err := findRoute(nl, family, table, func(r *netlink.Route) bool { return isDefault(r) && r.Type == unix.RTN_UNICAST })
	if r == nil {
		return false, err
	}
	device, err := nl.LinkByIndex(r.LinkIndex)
	return err == nil && device.Type() == "tuntap", nil
}
