package datapath

import (
	"iter"
	"slices"

	"weir/datapath/internal/tunnel"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Tunnels describes every tunnel.
func (n *Node) Tunnels() []stats.Tunnel {
	n.mu.Lock()
	defer n.mu.Unlock()
	var all []stats.Tunnel
	for _, t := range n.devices() {
		s := stats.Tunnel{Name: t.name, ListenPort: t.port, FwMark: t.mark, MTU: int(t.MTU.Load()), Peers: t.Len()}
		s.PrivateKey, s.PublicKey = t.Keys()
		all = append(all, s)
	}
	return all
}

// Peers lists a tunnel's peers in the order in which they were added, a few
// at a time, so that neither their number nor a slow reader holds packets up.
func (n *Node) Peers(name string) iter.Seq[stats.Peer] {
	return func(yield func(stats.Peer) bool) {
		for some := range slices.Chunk(n.findPeers(name, (*tunnel.Device).Peers), peersPerCall) {
			for _, p := range n.describe(some) {
				if p != nil && !yield(*p) {
					return
				}
			}
		}
	}
}

// Peer describes one peer.
func (n *Node) Peer(name string, key spec.Key) (stats.Peer, bool) {
	found := n.describe(n.findPeers(name, func(d *tunnel.Device) []*tunnel.Peer {
		if p := d.Peer(key); p != nil {
			return []*tunnel.Peer{p}
		}
		return nil
	}))
	if len(found) == 0 || found[0] == nil {
		return stats.Peer{}, false
	}
	return *found[0], true
}

func (n *Node) findPeers(name string, find func(*tunnel.Device) []*tunnel.Peer) []*tunnel.Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	t, err := n.device(name)
	if err != nil {
		return nil
	}
	return find(t.Device)
}

// describe gives nil for a peer that has been removed meanwhile.
func (n *Node) describe(peers []*tunnel.Peer) []*stats.Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	described, found := make([]stats.Peer, len(peers)), make([]*stats.Peer, len(peers))
	n.all(func(w *worker) {
		for i, p := range peers {
			if w.buckets[p.Bucket()] != nil {
				var ok bool
				if described[i], ok = w.tunnels.Describe(p); ok {
					found[i] = &described[i]
				}
			}
		}
	})
	return found
}

func (n *Node) peersIn(bucket int) int {
	if n.gateway == nil {
		return 0
	}
	return n.gateway.PeersIn(bucket)
}

// tunDrops is the number of packets that found a TUN's queue full.
func (n *Node) tunDrops() uint64 {
	if n.gateway == nil {
		return 0
	}
	drops := n.gateway.tunDrops
	for _, t := range n.devices() {
		drops += t.tun.drops()
	}
	return drops
}
