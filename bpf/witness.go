package bpf

import "weir/internal/drop"

type (
	// Event is a record of events.
	Event = weirEvent
	// Outcome is what became of an Event's packet.
	Outcome = weirOutcome
	// Tracing is the value of tracing.
	Tracing = weirTracing
	// Victim is one CPU's value of victims.
	Victim = weirVictim
)

// Meaning returns the reason of a drop, or the cause for which a packet went
// to its worker, or neither for one that was forwarded.
func (o Outcome) Meaning() (why drop.Reason, cause string) { return dropReasons[o], causes[o] }

var dropReasons = map[Outcome]drop.Reason{
	weirOutcomeDROP_TRUNCATED: drop.Truncated, weirOutcomeDROP_MALFORMED: drop.Malformed, weirOutcomeDROP_UNKNOWN_INDEX: drop.UnknownIndex,
	weirOutcomeDROP_BLOCKED: drop.Blocked, weirOutcomeDROP_DENIED: drop.Denied, weirOutcomeDROP_RATE_LIMITED: drop.RateLimited,
}

var causes = map[Outcome]string{
	weirOutcomeBACK_REVOKED: "revoked", weirOutcomeBACK_GUARD: "guard", weirOutcomeBACK_NO_ROUTE: "no_route",
	weirOutcomeBACK_NO_NEIGHBOUR: "no_neighbor", weirOutcomeBACK_TOO_BIG: "too_big", weirOutcomeBACK_EGRESS: "egress",
}
