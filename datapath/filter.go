package datapath

import (
	"fmt"
	"net/netip"

	"weir/internal/inet"
	"weir/internal/spec"
)

// Firewall drops in the kernel what the workers would drop, which alone can
// limit the rate of an offloaded flow. A call that fails changes nothing.
type Firewall interface {
	// SetFilters is called once the services' listeners are steered.
	SetFilters(services []spec.Service) error
	SetBlocks(sources []netip.Prefix) error
}

// SetBlocks makes every listener drop what comes from sources, and from no
// others. It ends the flows of those that are new, and returns their number.
func (n *Node) SetBlocks(sources []netip.Prefix) (killed int, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return 0, errClosed
	}
	if len(sources) > spec.MaxBlocks {
		return 0, fmt.Errorf("a node has at most %d blocks", spec.MaxBlocks)
	}
	if n.config.Firewall != nil {
		if err := n.config.Firewall.SetBlocks(sources); err != nil {
			return 0, err
		}
	}
	set, grown := make(map[netip.Prefix]bool, len(sources)), false
	for _, p := range sources {
		set[p.Masked()] = true
		grown = grown || !n.blocks[p.Masked()]
	}
	n.blocks = set
	blocks := inet.NewPrefixes(set)
	n.all(func(w *worker) { w.relay.Blocks = blocks })
	if !grown {
		return 0, nil
	}
	counts := make([]int, len(n.workers))
	n.eachBucket(func(w *worker, b *bucket) { counts[w.id] += w.relay.KillBlocked(&b.flows) })
	for _, c := range counts {
		killed += c
	}
	return killed, nil
}
