package gate

import "time"

// Phase is how far a Drain has come.
type Phase string

// The phases, in order.
const (
	Enabled Phase = "enabled"
	Tagged  Phase = "tagged"    // routes carry GRACEFUL_SHUTDOWN
	Leaving Phase = "withdrawn" // packets still arrive
	Drained Phase = "drained"
)

// Drain takes a whole node out of service. It overrides every Gate.
type Drain struct {
	Phase  Phase     `json:"phase"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`

	Entered time.Time `json:"entered"` // the phase
	Active  time.Time `json:"active"`  // when packets last came
	Packets uint64    `json:"packets"`
	Sampled time.Time `json:"sampled"`
	Rate    float64   `json:"rate"`
}

// Begin starts a drain, unless one has started. With nothing to tag, it goes
// straight to the withdrawal.
func (d *Drain) Begin(now time.Time, tag bool) {
	switch {
	case d.Phase == Enabled && tag:
		*d = Drain{Phase: Tagged, Since: now, Entered: now}
	case d.Phase == Enabled:
		*d = Drain{Phase: Leaving, Since: now, Entered: now}
	case d.Phase == Tagged && !tag:
		d.Phase, d.Entered = Leaving, now
	}
}

// Step moves a drain on. packets is a running count of the node's traffic.
func (d *Drain) Step(now time.Time, packets uint64, delay, quiet time.Duration) {
	d.sample(now, packets)
	switch {
	case d.Phase == Tagged && now.Sub(d.Entered) >= delay:
		d.Phase, d.Entered = Leaving, now
	case d.Phase == Leaving && now.Sub(d.Entered) >= quiet && now.Sub(d.Active) >= quiet:
		d.Phase, d.Entered, d.Rate = Drained, now, 0
	}
}

func (d *Drain) sample(now time.Time, packets uint64) {
	elapsed := now.Sub(d.Sampled).Seconds()
	if d.Sampled.IsZero() || packets != d.Packets {
		d.Active = now
	}
	if !d.Sampled.IsZero() && elapsed > 0 && packets >= d.Packets {
		d.Rate = float64(packets-d.Packets) / elapsed
	}
	d.Packets, d.Sampled = packets, now
}
