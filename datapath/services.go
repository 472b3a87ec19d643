package datapath

import (
	"fmt"
	"net/netip"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/relay"
	"weir/internal/clock"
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
// listener and backend stay are not disturbed. A call that changes only the
// states of backends visits no flow and no socket.
func (n *Node) Apply(services []Service) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errClosed
	}
	change := relay.Change{Key: n.config.Key, MaxFlows: n.config.Workers.MaxFlows, Now: clock.Now()}
	for _, s := range services {
		change.Services, change.Pools = append(change.Services, s.Service), append(change.Pools, s.Pool)
	}
	plan, err := n.bindServices(change.Services)
	if err == nil && n.config.Firewall != nil {
		err = n.config.Firewall.SetFilters(change.Services)
	}
	if err != nil {
		for _, l := range plan.added {
			n.closeListener(l)
		}
		return err
	}
	n.install(n.table.Next(change), &plan)
	return nil
}

// listenerPlan is what becomes of the services' listeners.
type listenerPlan struct {
	serves map[*listener]int // to an index among the services
	added  []*listener
	gone   map[netip.AddrPort]*listener
}

// bindServices binds the addresses that are new. Those that it has bound are in
// the plan even if it fails.
func (n *Node) bindServices(services []spec.Service) (plan listenerPlan, err error) {
	plan = listenerPlan{serves: map[*listener]int{}, gone: map[netip.AddrPort]*listener{}}
	for _, l := range n.listeners {
		if l != nil && l.tunnel == 0 {
			plan.gone[l.addr] = l
		}
	}
	for i, s := range services {
		for _, addr := range s.Listen {
			l := plan.gone[addr]
			delete(plan.gone, addr)
			if l == nil {
				if l, err = n.listen(addr, 0); err != nil {
					return plan, fmt.Errorf("service %s: %w", s.Name, err)
				}
				plan.added = append(plan.added, l)
			}
			plan.serves[l] = i
		}
	}
	return plan, nil
}

// install gives the workers the new table and listeners.
func (n *Node) install(next *relay.Table, plan *listenerPlan) {
	for l, service := range plan.serves {
		l.setFragments(next.Services[service].Fragments)
	}
	n.recall(next)
	n.table = next
	onWorkers := n.all
	if len(plan.added)+len(plan.gone) > 0 {
		onWorkers = n.together
	}
	onWorkers(func(w *worker) {
		for _, l := range plan.gone {
			w.unwatch(l)
			w.relay.Listeners[l.id] = nil
		}
		for _, l := range plan.added {
			w.watch(l)
		}
		w.relay.SetTable(next)
		for l, service := range plan.serves {
			w.relay.Listeners[l.id] = &relay.Listener{Socket: &w.listeners[l.id].Socket, Addr: boundAddr(l.addr), Service: next.Services[service]}
		}
	})
	if next.Unsettled {
		n.eachBucket(func(w *worker, b *bucket) { w.relay.Reconcile(&b.flows) })
	}
	for _, l := range plan.gone {
		n.closeListener(l)
	}
}

func (l *listener) setFragments(want engine.Fragments) {
	if l.fragments == want {
		return
	}
	l.fragments = want
	for _, fd := range l.sockets {
		_ = engine.SetFragments(fd, l.addr.Addr().Is4(), want) // every UDP socket has this option
	}
}

// boundAddr converts a listener's address. A wildcard becomes the zero IP.
func boundAddr(addr netip.AddrPort) inet.Addr {
	if addr.Addr().IsUnspecified() {
		return inet.Addr{Port: addr.Port()}
	}
	return inet.AddrFrom(addr)
}
