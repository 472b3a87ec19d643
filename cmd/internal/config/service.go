package config

import (
	"cmp"
	"errors"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// idleTimeouts lie above the longest silence that each protocol expects a
// NAT to put up with; docs/configuration.md has the figures.
var idleTimeouts = map[spec.Protocol]time.Duration{
	spec.UDP:       2 * time.Minute,
	spec.DNS:       10 * time.Second,
	spec.QUIC:      2 * time.Minute,
	spec.WireGuard: 4 * time.Minute,
	spec.IPsec:     5 * time.Minute,
	spec.STUN:      11 * time.Minute,
}

var serviceName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)

// claims records who has what, for the checks that span services and tunnels.
type claims struct {
	names     map[string]text.Place
	listeners map[netip.AddrPort]text.Place
	backends  []placedBackend
}

type placedBackend struct {
	address netip.AddrPort
	v       *value
}

func (d *decoder) service(v *value, c *claims) spec.Service {
	f := d.table(v, serviceSection)
	s := spec.Service{
		Name:     d.serviceName(f["name"], c),
		Protocol: choice(d, f["protocol"], spec.UDP, spec.DNS, spec.QUIC, spec.WireGuard, spec.IPsec, spec.STUN),
		Backends: d.backends(f["backends"], c),
	}
	for _, item := range d.list(f["listen"], 1, spec.MaxListeners) {
		addrs, _ := parsed(d, item, `an address and port such as ":53"`, d.host.parseListen)
		d.claimListeners(item, addrs, c)
		s.Listen = append(s.Listen, addrs...)
	}
	s.IdleTimeout = d.duration(f["idle_timeout"], idleTimeouts[s.Protocol], time.Second, 24*time.Hour)
	s.UpstreamAddresses = d.upstreamAddresses(f["upstream_addresses"], s.Backends)
	s.Seed, _ = d.string(f["seed"], "a string")
	s.HashIP = s.Protocol == spec.IPsec // ports 500 and 4500 of a client must meet
	if f["hash"] != nil {
		s.HashIP = choice(d, f["hash"], "flow", "ip") == "ip"
	}
	s.Proxy, s.Filter = d.proxy(f["proxy_protocol"]), d.filter(f)
	d.quicLB(f, &s)
	d.ipsecPorts(f["backends"], &s)
	d.pool(f, &s)
	return s
}

func (d *decoder) serviceName(v *value, c *claims) string {
	name, ok := parsed(d, v, "a name", func(s string) (string, error) {
		if !serviceName.MatchString(s) {
			return "", errors.New("must be up to 63 letters, digits, '-', '_' and '.', starting with a letter or digit")
		}
		return s, nil
	})
	if first, taken := c.names[name]; taken {
		d.failf(v, "%q already names the service at %v", name, first)
	} else if ok {
		c.names[name] = v.at
	}
	return name
}

func (d *decoder) claimListeners(v *value, addrs []netip.AddrPort, c *claims) {
	for _, a := range addrs {
		if first, taken := c.listeners[a]; taken {
			d.failf(v, "%v is already listened on at %v", a, first)
			return
		}
		if c.listeners[a] = v.at; len(c.listeners) == spec.MaxListeners+1 {
			d.failf(v, "a node may listen on at most %d addresses", spec.MaxListeners)
		}
	}
}

func (d *decoder) backends(v *value, c *claims) (backends []spec.Backend) {
	seen := map[spec.Backend]bool{}
	for _, item := range d.list(v, 1, spec.MaxBackends) {
		f := map[string]*value{"address": item}
		if item.kind == unstable.Table {
			f = d.table(item, backendSection)
		}
		b, ok := parsed(d, f["address"], `an address and port such as "192.0.2.2:53"`, parseBackendEntry)
		if seen[b] {
			d.failf(f["address"], "%s is listed twice; give it a weight instead", cmp.Or(b.Host, b.Address.String()))
		} else if ok {
			seen[b] = true
		}
		b.Weight, b.Backup = d.int(f["weight"], 1, 1, 65535), d.bool(f["backup"], false)
		b.ServerID = d.serverID(f["server_id"], &b)
		if ok {
			backends = append(backends, b)
			c.backends = append(c.backends, placedBackend{b.Address, f["address"]})
		}
	}
	return backends
}

func (d *decoder) upstreamAddresses(v *value, backends []spec.Backend) (addrs []netip.Addr) {
	before := len(d.errs)
	for _, item := range d.list(v, 0, spec.MaxUpstreamAddresses) {
		a, ok := parsed(d, item, "an IP address", parseSpecific)
		if ok && slices.Contains(addrs, a) {
			d.failf(item, "%v is listed twice", a)
		}
		addrs = append(addrs, a)
	}
	if len(addrs) == 0 || len(d.errs) > before {
		return nil
	}
	for _, b := range backends {
		if b.Host == "" && !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() == b.Address.Addr().Is4() }) {
			d.failf(v, "backend %v needs an %s address here", b.Address, family(b.Address.Addr()))
			break
		}
	}
	return addrs
}

// refuseLoops finds backends that are listeners of the node's services. Each
// turn of such a loop starts a new flow, so one packet would use every port.
func (d *decoder) refuseLoops(c *claims) {
	for _, b := range c.backends {
		at, loops := c.listeners[b.address]
		if ip := b.address.Addr(); !loops && (ip.IsLoopback() || slices.Contains(d.host.Addresses, ip)) {
			wildcard := netip.IPv6Unspecified()
			if ip.Is4() {
				wildcard = netip.IPv4Unspecified()
			}
			at, loops = c.listeners[netip.AddrPortFrom(wildcard, b.address.Port())]
		}
		if loops {
			d.failf(b.v, "%v is this node's own listener at %v, so packets would loop", b.address, at)
		}
	}
}
