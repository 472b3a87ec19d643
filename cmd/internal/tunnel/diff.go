package tunnel

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"weir/cmd/internal/table"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

// peer is the settings of a peer, in a file or in a running tunnel.
type peer struct {
	presharedKey spec.Key
	keepalive    uint16
	endpoint     netip.AddrPort
	prefixes     []netip.Prefix // sorted
}

// roster is a tunnel's peers.
type roster struct {
	order []spec.Key
	peers map[spec.Key]*peer
}

// entry returns the peer with that key, which it adds if there is none.
func (r *roster) entry(key spec.Key) *peer {
	if r.peers == nil {
		r.peers = map[spec.Key]*peer{}
	}
	if r.peers[key] == nil {
		r.order, r.peers[key] = append(r.order, key), &peer{}
	}
	return r.peers[key]
}

// fold returns the peers that a file's sections leave in an empty tunnel,
// without their endpoints. A tunnel ignores a peer with its own key.
func fold(changes []spec.PeerChange, own spec.Key) (r roster) {
	owners := make(map[netip.Prefix]*peer, len(changes))
	for i := range changes {
		c := &changes[i]
		if c.PublicKey == own {
			continue
		}
		p := r.entry(c.PublicKey)
		if c.PresharedKey != nil {
			p.presharedKey = *c.PresharedKey
		}
		if c.Keepalive != nil {
			p.keepalive = *c.Keepalive
		}
		release := func(prefix netip.Prefix) {
			if owners[prefix] == p {
				delete(owners, prefix)
			}
		}
		for j := 0; c.ReplaceAllowedIPs && j < len(p.prefixes); j++ {
			release(p.prefixes[j])
		}
		for _, a := range c.AllowedIPs {
			if a.Remove {
				release(a.Prefix)
			} else {
				owners[a.Prefix], p.prefixes = p, append(p.prefixes, a.Prefix)
			}
		}
	}
	for _, p := range r.peers {
		p.prefixes = slices.DeleteFunc(p.prefixes, func(prefix netip.Prefix) bool { return owners[prefix] != p })
		slices.SortFunc(p.prefixes, netip.Prefix.Compare)
		p.prefixes = slices.Compact(p.prefixes)
	}
	return r
}

// live returns the running peers.
func (t *tunnel) live() (r roster) {
	for p := range t.Peers() {
		*r.entry(p.PublicKey) = peer{p.PresharedKey, p.Keepalive, p.Endpoint, slices.SortedFunc(slices.Values(p.AllowedIPs), netip.Prefix.Compare)}
	}
	return r
}

// changesTo returns the least that turns r into next. It does not mention a
// peer that stays as it is, nor a prefix that a peer keeps.
func (r *roster) changesTo(next *roster) (changes []spec.PeerChange) {
	for _, key := range r.order {
		if next.peers[key] == nil {
			changes = append(changes, spec.PeerChange{PublicKey: key, Remove: true})
		}
	}
	for _, key := range next.order {
		from, to, c := r.peers[key], next.peers[key], spec.PeerChange{PublicKey: key}
		isNew := from == nil
		if isNew {
			from = &peer{}
		}
		if to.presharedKey != from.presharedKey {
			c.PresharedKey = new(to.presharedKey)
		}
		if to.keepalive != from.keepalive {
			c.Keepalive = new(to.keepalive)
		}
		if to.endpoint != from.endpoint {
			c.Endpoint = to.endpoint
		}
		if !slices.Equal(from.prefixes, to.prefixes) {
			for _, prefix := range without(to.prefixes, from.prefixes) {
				c.AllowedIPs = append(c.AllowedIPs, spec.AllowedIP{Prefix: prefix})
			}
			for _, prefix := range without(from.prefixes, to.prefixes) {
				c.AllowedIPs = append(c.AllowedIPs, spec.AllowedIP{Prefix: prefix, Remove: true})
			}
		}
		if isNew || changedKeys(&c) != "" {
			changes = append(changes, c)
		}
	}
	return changes
}

// changedKeys names what c sets, as a file does.
func changedKeys(c *spec.PeerChange) string {
	return join(table.If(len(c.AllowedIPs) > 0, "AllowedIPs"), table.If(c.Endpoint.IsValid(), "Endpoint"),
		table.If(c.Keepalive != nil, "PersistentKeepalive"), table.If(c.PresharedKey != nil, "PresharedKey"))
}

// join lists the words that are not empty.
func join(words ...string) string {
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), ", ")
}

// filedEndpoint is an Endpoint line: an address, or else a name.
type filedEndpoint struct {
	address netip.AddrPort
	name    wgconf.Endpoint
}

func filedEndpoints(f *wgconf.File) map[spec.Key]filedEndpoint {
	endpoints := map[spec.Key]filedEndpoint{}
	for i := range f.Changes {
		if c := &f.Changes[i]; c.Endpoint.IsValid() {
			endpoints[c.PublicKey] = filedEndpoint{address: c.Endpoint}
		}
	}
	for _, h := range f.Hostnames {
		endpoints[h.PublicKey] = filedEndpoint{name: h.Endpoint}
	}
	return endpoints
}

// noteEndpoint records an Endpoint line that is already in force.
func (t *tunnel) noteEndpoint(key spec.Key, e wgconf.Endpoint) {
	if address, numeric := e.Numeric(); numeric {
		t.endpoints[key] = filedEndpoint{address: address}
	} else if e.Host != "" {
		t.endpoints[key] = filedEndpoint{name: e}
	}
}

// routesFor returns the routes to add and to remove so that r has just its own.
func (t *tunnel) routesFor(r *roster) (add, remove []netip.Prefix) {
	t.linkMu.Lock()
	defer t.linkMu.Unlock()
	stale := t.link.Routed()
	for _, p := range r.peers {
		for _, prefix := range p.prefixes {
			if stale[prefix] {
				delete(stale, prefix)
			} else if t.link.NeedsRoute(prefix) {
				add = append(add, prefix)
			}
		}
	}
	slices.SortFunc(add, netip.Prefix.Compare)
	return add, slices.SortedFunc(maps.Keys(stale), netip.Prefix.Compare)
}
