package tunnel

import (
	"iter"
	"net/netip"

	"weir/cmd/internal/api"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Peers streams the selected peers.
func (s *Set) Peers(selector api.PeerSelector) (iter.Seq[api.Peer], error) {
	tunnels, err := s.selected(selector.Tunnel)
	return func(yield func(api.Peer) bool) {
		for _, t := range tunnels {
			for p := range t.matching(selector.Peer) {
				if !yield(t.describe(&p)) {
					return
				}
			}
		}
	}, err
}

// matching yields the running peers with a key or a name, or for "" all of them.
func (t *tunnel) matching(peer string) iter.Seq[stats.Peer] {
	if peer == "" {
		return t.Peers()
	}
	return func(yield func(stats.Peer) bool) {
		t.namesMu.RLock()
		keys := keysOf(peer, t.names)
		t.namesMu.RUnlock()
		for _, key := range keys {
			if p, ok := t.datapath.Peer(t.name, key); ok && !yield(p) {
				return
			}
		}
	}
}

// keysOf returns the keys that peer may stand for.
func keysOf(peer string, names map[spec.Key]string) (keys []spec.Key) {
	if key, err := wgconf.ParseKey(peer); err == nil {
		return []spec.Key{key}
	}
	for key, name := range names {
		if name == peer {
			keys = append(keys, key)
		}
	}
	return keys
}

func (t *tunnel) setName(key spec.Key, name string) {
	t.namesMu.Lock()
	defer t.namesMu.Unlock()
	if name == "" {
		delete(t.names, key)
	} else {
		t.names[key] = name
	}
}

func (t *tunnel) describe(p *stats.Peer) api.Peer {
	t.namesMu.RLock()
	defer t.namesMu.RUnlock()
	return api.Peer{
		Tunnel: t.name, Name: t.names[p.PublicKey], PublicKey: wgconf.FormatKey(p.PublicKey),
		HasPresharedKey: p.PresharedKey != spec.Key{},
		Endpoint:        p.Endpoint, AllowedIPs: append([]netip.Prefix{}, p.AllowedIPs...), KeepaliveSeconds: p.Keepalive,
		LastHandshakeAt: p.LastHandshake, Handshakes: p.Handshakes,
		Rx: api.Traffic(p.Rx), Tx: api.Traffic(p.Tx),
		Bucket: p.Bucket, Worker: p.Worker, Drops: p.Drops.Named(),
	}
}
