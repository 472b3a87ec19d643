package config

import (
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

const (
	maxChecks          = 8   // of one prefix
	maxPrefixAddresses = 256 // besides those that its services listen on
)

var (
	// These may stand in a prefix, or in [anycast] for every prefix.
	gateKeys  = []string{"require", "min_backends", "stay_announced", "hold_down", "max_hold_down", "checks"}
	routeKeys = []string{"communities", "large_communities", "med", "local_pref", "prepend"}

	anycastSection = section{
		name: "[anycast]",
		keys: slices.Concat(gateKeys, routeKeys, []string{
			"prefixes", "asn", "router_id", "neighbors", "listen", "kernel_table", "drain_delay", "drain_quiet", "stop_timeout",
		}),
		required: []string{"prefixes"},
	}
	prefixSection = section{
		name:     "a prefix",
		keys:     slices.Concat(gateKeys, routeKeys, []string{"prefix", "addresses", "services", "tunnels"}),
		required: []string{"prefix"},
	}
	checkSection = section{
		name:     "a check",
		keys:     []string{"probe", "address", "interval", "timeout", "rise", "fall", "path", "host", "status"},
		required: []string{"probe", "address"},
	}
)

// anycast reads [anycast], once c has its services and tunnels.
func (d *decoder) anycast(v *value, c *Config) *spec.Anycast {
	sound := len(d.errs) == 0 // or else what is missing may only be misspelt
	f := d.table(v, anycastSection)
	if f == nil {
		return nil
	}
	a := &spec.Anycast{
		Speaker:     d.speaker(v),
		DrainDelay:  d.duration(f["drain_delay"], 5*time.Second, 0, time.Hour),
		DrainQuiet:  d.duration(f["drain_quiet"], 3*time.Second, 100*time.Millisecond, time.Hour),
		StopTimeout: d.duration(f["stop_timeout"], 8*time.Second, 0, time.Hour),
	}
	shared := d.prefixRules(f, spec.Prefix{
		Path: spec.Path{LocalPref: 100}, MinBackends: 1, HoldDown: 10 * time.Second, MaxHoldDown: 5 * time.Minute,
	}, a)
	for _, item := range d.list(f["prefixes"], 1, spec.MaxPrefixes) {
		own := map[string]*value{"prefix": item}
		if item.kind == unstable.Table {
			own = d.table(item, prefixSection)
		}
		p := d.prefixRules(own, shared, a)
		var ok bool
		if p.Prefix, ok = parsed(d, own["prefix"], `a prefix such as "203.0.113.1/32"`, parseAnnounced); !ok {
			continue
		}
		if slices.ContainsFunc(a.Prefixes, func(o spec.Prefix) bool { return o.Prefix == p.Prefix }) {
			d.failf(item, "%v is listed twice", p.Prefix)
		}
		if sound {
			d.prefixMembers(&p, own, c)
		}
		if len(d.errs) == 0 {
			d.checkPrefix(item, &p, own["addresses"] != nil, c, a)
		}
		a.Prefixes = append(a.Prefixes, p)
	}
	return a
}

// parseAnnounced takes an address for its host route.
func parseAnnounced(s string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(s)
	if a, failure := netip.ParseAddr(s); failure == nil && a.Zone() == "" {
		p, err = netip.PrefixFrom(a, a.BitLen()), nil
	}
	switch {
	case err != nil || p.Addr().Is4In6():
		return p, errors.New("is not a prefix such as 203.0.113.1/32 or 2001:db8:f::/48")
	case p != p.Masked():
		return p, errors.New("has bits beyond its length; the prefix is " + p.Masked().String())
	case !p.Addr().IsGlobalUnicast():
		return p, errors.New("is not a prefix of routable unicast addresses")
	}
	return p, nil
}

// prefixRules lays the gateKeys and routeKeys of f over p.
func (d *decoder) prefixRules(f map[string]*value, p spec.Prefix, a *spec.Anycast) spec.Prefix {
	if f["require"] != nil {
		p.RequireAny = choice(d, f["require"], "all", "any") == "any"
	}
	p.MinBackends = d.int(f["min_backends"], p.MinBackends, 1, spec.MaxBackends)
	p.StayAnnounced = d.bool(f["stay_announced"], p.StayAnnounced)
	p.HoldDown = d.duration(f["hold_down"], p.HoldDown, 0, 24*time.Hour)
	p.MaxHoldDown = d.duration(f["max_hold_down"], max(p.MaxHoldDown, p.HoldDown), p.HoldDown, 24*time.Hour)
	if f["checks"] != nil {
		p.Checks = d.checks(f["checks"])
	}
	if f["communities"] != nil {
		p.Communities = each(d, f["communities"], spec.MaxCommunities, `a community such as "65000:100"`, parseCommunity)
	}
	if f["large_communities"] != nil {
		p.LargeCommunities = each(d, f["large_communities"], spec.MaxCommunities, `a large community such as "65000:1:2"`, parseLargeCommunity)
	}
	if f["med"] != nil {
		p.MED = new(uint32(d.int(f["med"], 0, 0, math.MaxUint32)))
	}
	p.LocalPref = uint32(d.int(f["local_pref"], int(p.LocalPref), 0, math.MaxUint32))
	p.Prepend = uint8(d.int(f["prepend"], int(p.Prepend), 0, 32))
	if a.Speaker.KernelTable != 0 {
		d.refuseBesideTable(f, routeKeys...)
	}
	return p
}

// each reads a list of strings through parse, and leaves out repeats.
func each[T comparable](d *decoder, v *value, most int, want string, parse func(string) (T, error)) (all []T) {
	for _, item := range d.list(v, 0, most) {
		if one, ok := parsed(d, item, want, parse); ok && !slices.Contains(all, one) {
			all = append(all, one)
		}
	}
	return all
}

func (d *decoder) checks(v *value) (checks []spec.Check) {
	for _, item := range d.list(v, 0, maxChecks) {
		f := maps.Clone(d.table(item, checkSection))
		address, _ := parsed(d, f["address"], `an address and port such as "203.0.113.1:53"`, parseCheckAddress)
		delete(f, "address")
		kind := choice(d, f["probe"], spec.ProbeTCP, spec.ProbeHTTP)
		checks = append(checks, spec.Check{Address: address, Probe: d.probe(f, kind)})
	}
	return checks
}

func parseCheckAddress(s string) (netip.AddrPort, error) {
	host, port, err := splitHostPort(s)
	if err != nil {
		return netip.AddrPort{}, err
	}
	a, err := parseSpecific(host)
	return netip.AddrPortFrom(a, port), err
}

// prefixMembers finds what a prefix serves: by default, whatever listens on
// an address within it. A tunnel listens on every address.
func (d *decoder) prefixMembers(p *spec.Prefix, f map[string]*value, c *Config) {
	p.Addresses = each(d, f["addresses"], maxPrefixAddresses, "an IP address", func(s string) (netip.Addr, error) {
		a, err := parseSpecific(s)
		if err == nil && !p.Prefix.Contains(a) {
			err = errors.New("is outside " + p.Prefix.String())
		}
		return a, err
	})
	if p.Prefix.IsSingleIP() {
		p.Addresses = append(p.Addresses, p.Prefix.Addr())
	}
	var services []string
	for _, s := range c.Services {
		services = append(services, s.Name)
		for _, l := range s.Listen {
			inside := p.Prefix.Contains(l.Addr())
			if inside {
				p.Addresses = append(p.Addresses, l.Addr())
			}
			if inside || l.Addr().IsUnspecified() && l.Addr().Is4() == p.Prefix.Addr().Is4() {
				p.Services = append(p.Services, s.Name)
			}
		}
	}
	slices.SortFunc(p.Addresses, netip.Addr.Compare)
	p.Addresses, p.Services = slices.Compact(p.Addresses), slices.Compact(p.Services)
	for _, t := range c.Tunnels {
		p.Tunnels = append(p.Tunnels, t.Name)
	}
	if f["services"] != nil {
		p.Services = each(d, f["services"], spec.MaxListeners, "a service's name", oneOf("service", services))
	}
	if f["tunnels"] != nil {
		p.Tunnels = each(d, f["tunnels"], spec.MaxTunnels, "a tunnel's name", oneOf("tunnel", p.Tunnels))
	}
}

func oneOf(what string, names []string) func(string) (string, error) {
	return func(s string) (string, error) {
		switch {
		case slices.Contains(names, s):
			return s, nil
		case len(names) == 0:
			return s, errors.New("names no " + what + "; there are none")
		}
		return s, errors.New("names no " + what + "; the nearest is " + text.Quote(text.Nearest(s, names)))
	}
}

// checkPrefix refuses a prefix that could never be announced, or never answer.
func (d *decoder) checkPrefix(v *value, p *spec.Prefix, addressesGiven bool, c *Config, a *spec.Anycast) {
	sameFamily := func(n spec.Neighbor) bool { return n.Address.Is4() == p.Prefix.Addr().Is4() }
	switch {
	case len(p.Services)+len(p.Tunnels)+len(p.Checks) == 0:
		d.failf(v, "no service or tunnel listens in %v; give it one, or a check", p.Prefix)
	case len(p.Addresses) == 0 && !addressesGiven:
		d.failf(v, `nothing names an address in %v; write { prefix = "%[1]v", addresses = [...] }`, p.Prefix)
	case a.Speaker.KernelTable == 0 && !slices.ContainsFunc(a.Speaker.Neighbors, sameFamily):
		d.failf(v, "%v needs a neighbor with an %s address", p.Prefix, family(p.Prefix.Addr()))
	}
	for _, s := range c.Services {
		named := slices.ContainsFunc(s.Backends, func(b spec.Backend) bool { return b.Host != "" }) // a name may stand for many
		if slices.Contains(p.Services, s.Name) && !named && len(s.Backends) < p.MinBackends {
			d.failf(v, "%v needs min_backends = %d, but service %s has %d", p.Prefix, p.MinBackends, s.Name, len(s.Backends))
		}
		if i := slices.IndexFunc(s.UpstreamAddresses, p.Prefix.Contains); i >= 0 {
			d.failf(v, "%v holds %v, an upstream address of service %s, whose replies would go to other nodes", p.Prefix, s.UpstreamAddresses[i], s.Name)
		}
	}
}
