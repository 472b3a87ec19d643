package link

import (
	"maps"
	"net/netip"
	"slices"
)

// State is what a Link has done to the host, for the process that takes it over.
type State struct {
	Mark     uint32         `json:"mark"`
	Defaults []netip.Prefix `json:"defaults"`
	Routed   []netip.Prefix `json:"routed"`
}

// Export describes l.
func (l *Link) Export() State {
	return State{Mark: l.mark, Defaults: slices.Clone(l.defaults), Routed: slices.Collect(maps.Keys(l.routed))}
}

// Restore follows Open, in the place of Up and AddRoutes. It changes nothing on the host.
func (l *Link) Restore(s State) {
	l.mark, l.defaults = s.Mark, s.Defaults
	for _, p := range s.Routed {
		l.routed[p] = true
	}
}
