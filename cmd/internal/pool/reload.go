package pool

import (
	"context"
	"fmt"
	"maps"

	"weir/cmd/internal/api"
	"weir/internal/spec"
)

// Plan is a change of the services that is ready to be made.
type Plan struct {
	Changes []api.Change

	set       *Set
	old, next []spec.Service
	answers   map[string]Answer
	before    Memory
}

// Plan changes nothing. Only one Plan may be in use at a time.
func (s *Set) Plan(ctx context.Context, services []spec.Service) (*Plan, error) {
	p := &Plan{set: s, old: s.Services(), next: services, answers: s.lookUpNew(ctx, services)}
	// Unlike a start, a reload has something to fall back on.
	for _, v := range services {
		for _, b := range v.Backends {
			if answer, isNew := p.answers[b.Host]; isNew && len(answer.Addresses) == 0 {
				return nil, fmt.Errorf("service %s: resolve backend %s: %s", v.Name, written(&b), answer.Failure)
			}
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p.Changes = diff(p.old, p.next, s.drains)
	return p, nil
}

// Apply makes the change, whole or not at all.
func (p *Plan) Apply() error {
	s := p.set
	return s.locked(func() error {
		p.before = s.memory()
		maps.Copy(s.answers, p.answers)
		s.wanted = p.next
		err := s.reconcile()
		if err != nil {
			s.wanted, s.answers = p.old, p.before.Answers
		}
		return err
	})
}

// Undo takes back an Apply that succeeded.
func (p *Plan) Undo() {
	s := p.set
	if err := s.enact(func() { s.wanted, s.answers, s.From = p.old, p.before.Answers, p.before }); err != nil {
		s.Log.Error("could not restore the services", "error", err)
	}
}
