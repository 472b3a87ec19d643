package pool

import (
	"time"

	"weir/cmd/internal/health"
	"weir/internal/spec"
)

// evictionTime spreads the flows that a drain's deadline moves, so that their
// new backends do not get all of the handshakes at once.
const evictionTime = 5 * time.Second

// standing is what bears on whether a backend gets traffic.
type standing struct {
	status  health.Status // Up where there is no probe
	backup  bool
	drained bool
	overdue bool // the drain's deadline has passed
}

// rank orders backends from the most wanted. A backend that awaits its first
// probe is a last resort, except while its whole service does: then trusting
// it keeps this node's choices equal to those of its neighbours.
func (s standing) rank(starting bool) int {
	rank := 0
	switch {
	case s.status == health.Down:
		rank = 4
	case s.status == health.Unknown && !starting:
		rank = 2
	}
	if s.backup {
		rank++
	}
	return rank
}

// decide sets the states of backends, which match standings. Of those that are
// not drained, the ones of the best rank share the new clients by weight.
// If these are down, spec.Service.FailOpen has the last word.
func decide(backends []spec.Backend, standings []standing, starting bool) {
	best := -1
	for _, s := range standings {
		if rank := s.rank(starting); !s.drained && (best < 0 || rank < best) {
			best = rank
		}
	}
	for i, s := range standings {
		b := &backends[i]
		b.Down, b.Closed, b.Evict = s.status == health.Down, s.drained || s.rank(starting) != best, 0
		if s.overdue {
			b.Evict = evictionTime
		}
	}
}
