package pool

import (
	"cmp"
	"net/netip"

	"weir/cmd/internal/api"
	"weir/cmd/internal/health"
	"weir/cmd/internal/table"
	"weir/internal/spec"
	"weir/internal/stats"
)

// counters are the datapath's, by service and backend.
type counters map[string]map[netip.AddrPort]stats.Backend

func countersOf(node *stats.Node) counters {
	c := counters{}
	for _, s := range node.Services {
		c[s.Name] = make(map[netip.AddrPort]stats.Backend, len(s.Backends))
		for _, b := range s.Backends {
			c[s.Name][b.Address] = b
		}
	}
	return c
}

func (s *Set) counters() counters {
	node := s.Datapath.Stats()
	return countersOf(&node)
}

// Describe returns the state of each service.
func (s *Set) Describe(node *stats.Node) []api.Service {
	counted, now := countersOf(node), s.summary.Load()
	services := make([]api.Service, len(now.services))
	for i, v := range now.services {
		var sum stats.Backend
		for _, b := range counted[v.Name] {
			sum.Flows += b.Flows
			sum.Up.Add(b.Up)
			sum.Down.Add(b.Down)
		}
		h := now.health[v.Name]
		services[i] = api.Service{
			Name: v.Name, Protocol: string(v.Protocol), Listen: v.Listen,
			Backends: h.Backends, HealthyBackends: h.Healthy, Probe: cmp.Or(string(v.Health.Kind), "none"),
			Flows: sum.Flows, Up: api.Traffic(sum.Up), Down: api.Traffic(sum.Down),
		}
	}
	return services
}

// Backends returns the state of a service's backends, or for "" of all.
func (s *Set) Backends(service string) (backends []api.Backend) {
	counted := s.counters()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range s.services {
		if service != "" && v.Name != service {
			continue
		}
		for i := range v.Backends {
			backends = append(backends, s.describeBackend(v, i, counted[v.Name][v.Backends[i].Address]))
		}
		for i := range v.unresolved {
			backends = append(backends, s.describeUnresolved(v, &v.unresolved[i]))
		}
	}
	return backends
}

func (s *Set) describeBackend(v *service, i int, c stats.Backend) api.Backend {
	b, h := &v.Backends[i], s.healthOf(v.ref(&v.Backends[i]))
	d, drained := s.drainOf(v.Name, b)
	out := api.Backend{
		Service: v.Name, Address: b.Address.String(), Name: table.If(b.Host != "", written(b)),
		Weight: b.Weight, Backup: b.Backup, Share: v.pool.Share(i),
		Health: cmp.Or(string(v.standings[i].status), api.HealthChecking), HealthSince: h.Since,
		LastFailure: h.Failure, LastFailureAt: h.FailedAt, LookupFailure: s.answers[b.Host].Failure, DrainDeadline: d.Deadline,
		Flows: c.Flows, Up: api.Traffic(c.Up), Down: api.Traffic(c.Down),
	}
	if !v.checked() {
		out.Health = api.HealthUnchecked
	}
	switch {
	case drained && c.Flows > 0:
		out.State = api.StateDraining
	case drained:
		out.State = api.StateDrained
	case b.Closed || v.standings[i].status == health.Down && !v.FailOpen:
		out.State = api.StateStandby
	default:
		out.State = api.StateActive
	}
	return out
}

func (s *Set) describeUnresolved(v *service, b *spec.Backend) api.Backend {
	return api.Backend{
		Service: v.Name, Address: written(b), Name: written(b), Weight: b.Weight, Backup: b.Backup,
		Health: api.HealthUnchecked, State: api.StateUnresolved, LookupFailure: whyUnresolved(s.answers[b.Host]),
	}
}

func whyUnresolved(a Answer) string {
	if len(a.Addresses) > 0 {
		return "each of its addresses is this node's own listener, or of a family that upstream_addresses lacks"
	}
	return a.Failure
}
