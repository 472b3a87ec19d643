// Package health probes servers on a timer, and turns the results into a
// verdict that one lost packet does not change.
package health

import "time"

// Status is a verdict.
type Status string

// The verdicts.
const (
	Unknown Status = "" // no probe has finished
	Up      Status = "up"
	Down    Status = "down"
)

// State is all that is known of a server's health. It is a plain value, which
// a new Watch, in this process or another, can carry on from.
type State struct {
	Status   Status    `json:"status,omitempty"`
	Since    time.Time `json:"since,omitzero"`
	Against  int       `json:"against,omitempty"` // results in a row that contradict Status
	Failure  string    `json:"failure,omitempty"` // of the last probe that failed
	FailedAt time.Time `json:"failed_at,omitzero"`
}

// after is the state that follows a probe's result. The first result decides
// alone: there is no earlier verdict to protect.
func (s State) after(result error, now time.Time, rise, fall int) State {
	verdict, needed := Up, rise
	if result != nil {
		verdict, needed = Down, fall
		s.Failure, s.FailedAt = result.Error(), now
	}
	if s.Against++; verdict == s.Status {
		s.Against = 0
	} else if s.Status == Unknown || s.Against >= needed {
		s.Status, s.Since, s.Against = verdict, now, 0
	}
	return s
}
