package gate

import (
	"fmt"
	"strings"

	"weir/internal/spec"
)

// Verdict is what is known of something that a prefix depends on.
type Verdict int

// The verdicts, from worst to best. Unknown neither starts an announcement nor
// ends one, so a start waits for the first probes, and a reload or an upgrade
// does not flap.
const (
	Down Verdict = iota
	Unknown
	Up
)

// Fact is a Verdict and its cause, which may be empty if it is Up.
type Fact struct {
	Verdict Verdict
	Why     string
}

// Service counts a service's backends.
type Service struct {
	Name             string
	Healthy, Unknown int
}

// Evidence is all that a gate looks at. Load is deliberately not part of it: a
// node that withdrew under load would pass that load on to topple the next.
type Evidence struct {
	Services []Service
	Tunnels  []Fact
	Required []Fact // whatever the prefix says of any and all
}

func (s Service) judge(p *spec.Prefix, started bool) Fact {
	switch {
	case s.Healthy >= p.MinBackends:
		return Fact{Verdict: Up}
	case s.Healthy+s.Unknown >= p.MinBackends:
		return Fact{Unknown, fmt.Sprintf("service %s awaits its probes", s.Name)}
	case s.Healthy > 0:
		return Fact{Down, fmt.Sprintf("service %s has %d of the %d healthy backends it needs", s.Name, s.Healthy, p.MinBackends)}
	case p.StayAnnounced && started:
		return Fact{Up, fmt.Sprintf("service %s has no healthy backend, but stay_announced is set", s.Name)}
	}
	return Fact{Down, fmt.Sprintf("service %s has no healthy backend", s.Name)}
}

func (e Evidence) judge(p *spec.Prefix, started bool) (Verdict, string) {
	var members []Fact
	for _, s := range e.Services {
		members = append(members, s.judge(p, started))
	}
	members = append(members, e.Tunnels...)
	verdict, best := Up, Down
	for _, m := range members {
		verdict, best = min(verdict, m.Verdict), max(best, m.Verdict)
	}
	if p.RequireAny && len(members) > 0 {
		verdict = best
	}
	for _, r := range e.Required {
		verdict = min(verdict, r.Verdict)
	}
	return verdict, explain(append(members, e.Required...))
}

// explain gives the first few causes, the worst first.
func explain(facts []Fact) string {
	const most = 3
	var causes []string
	for v := Down; v <= Up; v++ {
		for _, f := range facts {
			if f.Verdict == v && f.Why != "" {
				causes = append(causes, f.Why)
			}
		}
	}
	switch {
	case len(causes) == 0:
		return "healthy"
	case len(causes) > most:
		causes = append(causes[:most], fmt.Sprintf("and %d more", len(causes)-most))
	}
	return strings.Join(causes, "; ")
}
