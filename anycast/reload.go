package anycast

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"weir/internal/spec"
)

// Accepts returns an error, which names the keys, if c cannot be applied
// without a new speaker, and so without losing every route.
func (n *Node) Accepts(c spec.Anycast) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return compatible(n.config.Speaker, c.Speaker)
}

func compatible(old, next spec.Speaker) error {
	var keys []string
	for key, same := range map[string]bool{
		"asn": old.ASN == next.ASN, "router_id": old.RouterID == next.RouterID,
		"listen": slices.Equal(old.Listen, next.Listen), "kernel_table": old.KernelTable == next.KernelTable,
	} {
		if !same {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 {
		return nil
	}
	slices.Sort(keys)
	return fmt.Errorf("[anycast]: changing %s needs a restart", strings.Join(keys, ", "))
}

// Prepare adds the addresses of c, and holds every prefix as it is until
// Commit or Abort. After an error nothing has changed.
func (n *Node) Prepare(c spec.Anycast) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := compatible(n.config.Speaker, c.Speaker); err != nil {
		return err
	}
	n.incoming = &c
	err := n.keepAddresses(time.Now())
	if err != nil {
		n.abort()
	}
	return err
}

// Abort undoes Prepare.
func (n *Node) Abort() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.abort()
}

func (n *Node) abort() {
	n.incoming = nil
	_ = n.keepAddresses(time.Now()) // step tries again, and reports
}

// Commit switches to what was prepared. A prefix that stays keeps its state,
// and a neighbour that is unchanged its session.
func (n *Node) Commit() {
	n.mu.Lock()
	defer n.mu.Unlock()
	old := addressesOf(&n.config)
	n.config, n.incoming = *n.incoming, nil
	n.retire(old)
	n.stepUnlessPaused()
}

// retire forgets the prefixes that are no longer configured, and gives
// routers time to notice before any of the old addresses goes.
func (n *Node) retire(old []netip.Addr) {
	maps.DeleteFunc(n.prefixes, func(p netip.Prefix, _ *prefix) bool {
		return !slices.ContainsFunc(n.config.Prefixes, func(c spec.Prefix) bool { return c.Prefix == p })
	})
	for _, a := range old {
		n.addresses.retiring[a] = time.Now().Add(n.config.DrainDelay)
	}
}
