package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"weir/internal/spec"
)

var rateLimitSection = section{name: "rate_limit", keys: []string{"packets", "flows", "burst", "ipv4_prefix", "ipv6_prefix", "exempt"}}

// filter reads a service's allow, deny and rate_limit.
func (d *decoder) filter(service map[string]*value) (filter spec.Filter) {
	filter.Allow, filter.Deny = d.prefixes(service["allow"], 1), d.prefixes(service["deny"], 0)
	before, v := len(d.errs), service["rate_limit"]
	if v == nil {
		return filter
	}
	f := d.table(v, rateLimitSection)
	filter.Limit = spec.RateLimit{
		Packets: d.int(f["packets"], 0, 1, spec.MaxRate), Flows: d.int(f["flows"], 0, 1, spec.MaxRate),
		Burst: d.duration(f["burst"], time.Second, 10*time.Millisecond, time.Minute),
		Bits4: d.int(f["ipv4_prefix"], 32, 0, 32), Bits6: d.int(f["ipv6_prefix"], 64, 0, 128),
	}
	filter.Exempt = d.prefixes(f["exempt"], 0)
	if len(d.errs) == before && filter.Limit.Packets+filter.Limit.Flows == 0 {
		d.failf(v, `needs "packets" or "flows", each a number for one second`)
	}
	return filter
}

func (d *decoder) prefixes(v *value, least int) (list []netip.Prefix) {
	for _, item := range d.list(v, least, spec.MaxFilterPrefixes) {
		if p, ok := parsed(d, item, `a prefix such as "192.0.2.0/24"`, parsePrefix); ok {
			list = append(list, p)
		}
	}
	return list
}

// parsePrefix also takes a single address.
func parsePrefix(s string) (netip.Prefix, error) {
	if a, err := netip.ParseAddr(s); err == nil && !strings.Contains(s, "%") {
		return netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen()), nil
	}
	p, err := netip.ParsePrefix(s)
	switch {
	case err != nil:
		return p, errors.New("is not an address or a prefix, such as 192.0.2.0/24")
	case p != p.Masked():
		return p, fmt.Errorf("has bits set beyond its length; write %v or %v", p.Masked(), p.Addr())
	case p.Addr().Is4In6():
		return netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96), nil
	}
	return p, nil
}
