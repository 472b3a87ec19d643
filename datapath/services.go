package datapath

import (
	"fmt"
	"net/netip"

	"weir/datapath/internal/relay"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Pool chooses backends. Every worker calls it, when a flow starts.
type Pool interface {
	// Pick returns an index into the service's backends.
	Pick(client netip.AddrPort) (backend int, ok bool)
}

// Service is a service and the way to choose among its backends.
type Service struct {
	spec.Service
	Pool Pool
}

// Apply makes services the node's services, whole or not at all. Flows whose
// listener and backend stay are not disturbed.
func (n *Node) Apply(services []Service) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errClosed
	}
	gone := map[netip.AddrPort]*listener{}
	for _, l := range n.listeners {
		if l != nil && l.tunnel == 0 {
			gone[l.addr] = l
		}
	}
	serves := map[*listener]int{}
	var added []*listener
	specs, pools := make([]spec.Service, len(services)), make([]relay.Pool, len(services))
	for i, s := range services {
		specs[i], pools[i] = s.Service, s.Pool
		for _, addr := range s.Listen {
			l := gone[addr]
			delete(gone, addr)
			if l == nil {
				var err error
				if l, err = n.listen(addr, 0); err != nil {
					for _, l := range added {
						n.closeListener(l)
					}
					return fmt.Errorf("service %s: %w", s.Name, err)
				}
				added = append(added, l)
			}
			serves[l] = i
		}
	}
	n.table = n.table.Next(specs, pools)
	n.install(serves, added, gone)
	return nil
}

// install gives the workers the new table and listeners.
func (n *Node) install(serves map[*listener]int, added []*listener, gone map[netip.AddrPort]*listener) {
	n.together(func(w *worker) {
		for _, l := range gone {
			w.unwatch(l)
			w.relay.Listeners[l.id] = nil
		}
		for _, l := range added {
			w.watch(l)
		}
		w.relay.SetTable(n.table)
		for l, service := range serves {
			w.relay.Listeners[l.id] = &relay.Listener{Socket: &w.listeners[l.id].Socket, Addr: boundAddr(l.addr), Service: n.table.Services[service]}
		}
	})
	n.eachBucket(func(w *worker, b *bucket) { w.relay.Reconcile(&b.flows) })
	for _, l := range gone {
		n.closeListener(l)
	}
}

// boundAddr converts a listener's address. A wildcard becomes the zero IP.
func boundAddr(addr netip.AddrPort) inet.Addr {
	if addr.Addr().IsUnspecified() {
		return inet.Addr{Port: addr.Port()}
	}
	return inet.AddrFrom(addr)
}
