// Package gate decides when a prefix is announced. It does no I/O and reads no
// clock, and its state is plain data that can move to another process.
package gate

import (
	"fmt"
	"time"

	"weir/internal/spec"
)

// State is where a Gate stands.
type State string

// The states.
const (
	Starting  State = "starting"  // never open yet
	Open      State = "announced" // healthy
	Withdrawn State = "withdrawn" // failing
	Held      State = "held"      // healthy again, but not for long enough
)

// Gate follows the health of one prefix. Its zero value is ready for Step.
type Gate struct {
	State       State         `json:"state"`
	Reason      string        `json:"reason"`
	Since       time.Time     `json:"since"`
	Hold        time.Duration `json:"hold"` // what the latest failure earned
	Withdrawals int           `json:"withdrawals"`
}

// Step brings the gate up to date.
func (g *Gate) Step(now time.Time, p *spec.Prefix, e Evidence) {
	if g.State == "" {
		g.enter(now, Starting)
	}
	verdict, reason := e.judge(p, g.State != Starting)
	g.Reason = reason
	switch {
	case verdict == Down && g.State == Open:
		// A prefix that fails again soon waits twice as long.
		if now.Sub(g.Since) >= p.MaxHoldDown {
			g.Hold = 0
		}
		g.Hold = min(max(2*g.Hold, p.HoldDown), p.MaxHoldDown)
		g.Withdrawals++
		g.enter(now, Withdrawn)
	case verdict == Down && g.State == Held:
		g.enter(now, Withdrawn)
	case verdict == Up && g.State == Starting:
		g.enter(now, Open)
	case verdict == Up && g.State == Withdrawn:
		g.enter(now, Held)
	}
	if verdict == Up && g.State == Held {
		// A reload may have shortened the limit.
		if left := min(g.Hold, p.MaxHoldDown) - now.Sub(g.Since); left > 0 {
			g.Reason = fmt.Sprintf("healthy again; the hold-down ends in %v", (left + time.Second - 1).Truncate(time.Second))
		} else {
			g.enter(now, Open)
		}
	}
}

func (g *Gate) enter(now time.Time, s State) { g.State, g.Since = s, now }
