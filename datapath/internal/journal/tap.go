package journal

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// tapEvents is how many events may wait for a Tap's reader.
const tapEvents = 2048

// Tap carries a trace's events from all workers to one reader. The reader
// polls, so that no worker has to wake it, and its pace bounds their work.
type Tap struct {
	filter  stats.TraceFilter
	events  chan stats.Event
	skipped atomic.Uint64
}

// NewTap makes a tap for SetTap.
func NewTap(f stats.TraceFilter) *Tap {
	return &Tap{filter: f, events: make(chan stats.Event, tapEvents)}
}

// Take appends the events so far, and counts those that found no room since
// the last call.
func (t *Tap) Take(events []stats.Event) ([]stats.Event, uint64) {
	for range len(t.events) {
		events = append(events, <-t.events)
	}
	return events, t.skipped.Swap(0)
}

// SetTap starts tracing, or with nil ends it.
func (j *Journal) SetTap(t *Tap) { j.tap = t }

// Tracing guards every other call of this file.
func (j *Journal) Tracing() bool { return j != nil && j.tap != nil }

// Follows reports whether the trace is about a client.
func (j *Journal) Follows(client *inet.Addr) bool {
	f := &j.tap.filter
	return f.Client.IsValid() && f.Matches(client.Netip())
}

// FollowsPeer reports whether the trace is about a peer: by its key, its
// endpoint, or its address inside the tunnel, which may be zero.
func (j *Journal) FollowsPeer(key *spec.Key, endpoint *inet.Addr, inner netip.Addr) bool {
	f := &j.tap.filter
	if f.Peer != (spec.Key{}) {
		return f.Peer == *key
	}
	return j.Follows(endpoint) || f.Port == 0 && f.Client.Contains(inner)
}

// Emit passes an event on, with a copy of the start of its Data.
func (j *Journal) Emit(e *stats.Event) {
	t := j.tap
	if len(t.events) == cap(t.events) {
		t.skipped.Add(1)
		return
	}
	out := *e
	out.At, out.Worker, out.Data = clock.Now(), j.worker, nil
	if t.filter.Payload && e.Data != nil {
		out.Data = slices.Clone(e.Data[:min(len(e.Data), stats.SnapLength)])
	}
	select {
	case t.events <- out:
	default:
		t.skipped.Add(1)
	}
}
