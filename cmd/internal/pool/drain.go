package pool

import (
	"fmt"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/state"
	"weir/internal/spec"
)

const maxDrains = 16384

// drain is a record of the saved state, under the key SERVICE/ADDRESS. It
// outlasts its backend, which a slip in a file or in DNS may briefly remove.
type drain struct {
	Since    time.Time `json:"since"`
	Deadline time.Time `json:"deadline,omitzero"`
}

func (d drain) overdue(now time.Time) bool { return !d.Deadline.IsZero() && !now.Before(d.Deadline) }

func (s *Set) savedDrains() state.Records[drain] {
	return state.Table[drain](s.Saved, "backend_drains")
}

func (s *Set) loadDrains() error {
	saved, err := s.savedDrains().All()
	s.drains = make(map[Ref]drain, len(saved))
	for key, d := range saved {
		ref, err := ParseRef(key)
		if err != nil || ref.String() != key {
			return s.savedDrains().Damaged(key, errBadKey)
		}
		s.drains[ref] = d
		s.Log.Info("restored a drain", "backend", key)
	}
	return err
}

// drainOf returns the drain of b's address or of its name: the more urgent.
func (s *Set) drainOf(service string, b *spec.Backend) (drain, bool) {
	if len(s.drains) == 0 {
		return drain{}, false
	}
	own, hasOwn := s.drains[Ref{service, b.Address.String()}]
	named, hasNamed := s.drains[Ref{service, written(b)}]
	if hasNamed && (own.Deadline.IsZero() || named.overdue(own.Deadline)) {
		return named, true
	}
	return own, hasOwn
}

// untilDeadline is at most a minute, since the wall clock may be set.
func (s *Set) untilDeadline(now time.Time) time.Duration {
	wait := time.Minute
	for _, d := range s.drains {
		if d.Deadline.After(now) {
			wait = min(wait, d.Deadline.Sub(now))
		}
	}
	return wait
}

// Drain gives a backend no new clients. With a timeout, the flows that it
// still has then are moved; without, an earlier drain keeps its deadline.
func (s *Set) Drain(ref Ref, timeout *time.Duration) (api.Drain, error) {
	s.saving.Lock()
	defer s.saving.Unlock()
	d, already := s.drains[ref] // only holders of saving write to it
	if err := s.exists(ref); err != nil && !already {
		return api.Drain{}, err
	} else if !already && len(s.drains) >= maxDrains {
		return api.Drain{}, fmt.Errorf("there are %d drains already; end old ones with `weir backend enable`", maxDrains)
	}
	now := time.Now().UTC().Truncate(time.Millisecond)
	if !already {
		d.Since = now
	}
	if timeout != nil {
		d.Deadline = now.Add(*timeout)
	}
	if !already || timeout != nil {
		if err := s.savedDrains().Put(ref.String(), d); err != nil {
			return api.Drain{}, fmt.Errorf("nothing has changed: %w", err)
		}
		s.Log.Info("draining a backend", "backend", ref.String())
	}
	if err := s.enact(func() { s.drains[ref] = d }); err != nil {
		return api.Drain{}, err
	}
	return s.Progress(ref), nil
}

// Enable ends a drain, even that of a backend that is gone.
func (s *Set) Enable(ref Ref) (api.Drain, error) {
	s.saving.Lock()
	defer s.saving.Unlock()
	_, drained := s.drains[ref]
	if err := s.locked(func() error { return s.canEnable(ref, drained) }); err != nil {
		return api.Drain{}, err
	}
	if drained {
		if err := s.savedDrains().Delete(ref.String()); err != nil {
			return api.Drain{}, fmt.Errorf("nothing has changed: %w", err)
		}
		s.Log.Info("enabled a backend", "backend", ref.String())
	}
	if err := s.enact(func() { delete(s.drains, ref) }); err != nil {
		return api.Drain{}, err
	}
	return s.Progress(ref), nil
}

func (s *Set) canEnable(ref Ref, drained bool) error {
	b, err := s.find(ref)
	if err != nil && drained {
		return nil
	} else if err != nil {
		return err
	}
	byName := Ref{ref.Service, written(b)}
	if _, ok := s.drains[byName]; ok && byName != ref {
		return fmt.Errorf("%v is drained by its name; enable %v", ref, byName)
	}
	return nil
}

func (s *Set) exists(ref Ref) error {
	return s.locked(func() error {
		_, err := s.find(ref)
		return err
	})
}

// enact puts a saved order into force.
func (s *Set) enact(order func()) error {
	defer s.poke() // for a new deadline, or to try again
	return s.locked(func() error {
		order()
		return s.reconcile()
	})
}

// Progress describes a backend's drain, or the lack of one.
func (s *Set) Progress(ref Ref) api.Drain {
	counted := s.counters()
	s.mu.Lock()
	defer s.mu.Unlock()
	d, drained := s.drains[ref]
	p := api.Drain{Backend: ref.String(), Drained: drained, Since: d.Since, Deadline: d.Deadline}
	if v, err := s.service(ref.Service); err == nil {
		p.HealthyBackends = v.summarize().Healthy
		for i := range v.Backends {
			if b := &v.Backends[i]; ref.matches(b) {
				p.Flows += counted[v.Name][b.Address].Flows
			}
		}
	}
	return p
}

// Drained lists the drains, with those whose backend is gone.
func (s *Set) Drained() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	refs := make([]string, 0, len(s.drains))
	for ref := range s.drains {
		refs = append(refs, ref.String())
	}
	slices.Sort(refs)
	return refs
}
