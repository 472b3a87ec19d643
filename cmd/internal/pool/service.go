package pool

import (
	"net/netip"
	"reflect"
	"slices"
	"time"

	"weir/cmd/internal/health"
	"weir/cmd/internal/probe"
	"weir/internal/spec"
	"weir/steering"
)

// service is a service at one moment: its names are resolved, and its
// backends' states are set.
type service struct {
	spec.Service
	standings  []standing     // of Backends
	unresolved []spec.Backend // names that stand for no backend
	probed     bool
	pool       *steering.Pool
}

// watch is a health.Watch and what it was started with.
type watch struct {
	*health.Watch
	probe  spec.Probe
	target probe.Target
}

func (v *service) checked() bool { return v.Health.Kind != "" }

func (v *service) ref(b *spec.Backend) Ref { return Ref{v.Name, b.Address.String()} }

// build returns what follows old, which may be nil.
func (s *Set) build(want spec.Service, old *service, listeners map[netip.AddrPort]bool, now time.Time) *service {
	v := &service{Service: want}
	v.Backends, v.unresolved = expand(want, s.answers, listeners)
	v.standings = make([]standing, len(v.Backends))
	unknown := 0
	for i := range v.Backends {
		b := &v.Backends[i]
		d, drained := s.drainOf(v.Name, b)
		v.standings[i] = standing{status: health.Up, backup: b.Backup, drained: drained, overdue: drained && d.overdue(now)}
		if v.checked() {
			v.standings[i].status = s.healthOf(v.ref(b)).Status
		}
		if v.standings[i].status == health.Unknown {
			unknown++
		}
	}
	wasProbed := old != nil && old.probed || s.From.Probed[v.Name]
	v.probed = unknown == 0 || wasProbed && unknown < len(v.Backends)
	decide(v.Backends, v.standings, !v.probed)
	v.Pins = s.pinsOf(v)
	if old != nil && reflect.DeepEqual(old.Service, v.Service) {
		v.pool = old.pool
	} else {
		v.pool = steering.NewPool(v.Service)
	}
	return v
}

func (s *Set) healthOf(ref Ref) health.State {
	if w := s.watches[ref]; w != nil {
		return w.State()
	}
	return s.From.Health[ref.String()]
}

func (v *service) summarize() Health {
	h := Health{Backends: len(v.Backends), Probed: v.probed}
	for _, s := range v.standings {
		if s.drained {
			h.Drained++
		} else if s.status == health.Up {
			h.Healthy++
		}
	}
	return h
}

// syncWatches probes every backend of a checked service, and no other. A
// backend keeps its health when its probe changes.
func (s *Set) syncWatches() {
	kept := make(map[Ref]*watch, len(s.watches))
	for _, v := range s.services {
		for i := 0; v.checked() && i < len(v.Backends); i++ {
			b := &v.Backends[i]
			ref, target := v.ref(b), probe.Target{Address: b.Address, Source: sourceFor(&v.Service, b.Address.Addr())}
			if w := s.watches[ref]; w != nil && w.probe == v.Health && w.target == target {
				kept[ref] = w
			} else {
				kept[ref] = &watch{s.Monitor.Watch(v.Health, target, s.healthOf(ref), s.poke), v.Health, target}
			}
		}
	}
	for ref, w := range s.watches {
		if kept[ref] != w {
			w.Stop()
		}
	}
	s.watches = kept
}

// sourceFor returns the service's first upstream address of a's family, if any.
func sourceFor(s *spec.Service, a netip.Addr) netip.Addr {
	if i := slices.IndexFunc(s.UpstreamAddresses, func(source netip.Addr) bool { return source.Is4() == a.Is4() }); i >= 0 {
		return s.UpstreamAddresses[i]
	}
	return netip.Addr{}
}

// logHealth reports how v differs from old, which may be nil.
func (s *Set) logHealth(old, v *service) {
	if old == nil || old.pool == v.pool {
		return
	}
	wasDown := map[netip.AddrPort]bool{}
	for _, b := range old.Backends {
		wasDown[b.Address] = b.Down
	}
	for i := range v.Backends {
		switch b := &v.Backends[i]; {
		case b.Down && !wasDown[b.Address]:
			s.Log.Warn("a backend is down", "backend", v.ref(b).String(), "cause", s.healthOf(v.ref(b)).Failure)
		case !b.Down && wasDown[b.Address]:
			s.Log.Info("a backend is up", "backend", v.ref(b).String())
		}
	}
	if slices.ContainsFunc(old.Backends, spec.Backend.Open) && !slices.ContainsFunc(v.Backends, spec.Backend.Open) {
		s.Log.Error("a service has no healthy backend", "service", v.Name, "drops_new_flows", !slices.ContainsFunc(v.Effective(), spec.Backend.Open))
	}
}
