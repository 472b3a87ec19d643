package relay

import (
	"encoding/binary"
	"sync/atomic"

	"weir/datapath/internal/hint"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
)

// filter is a spec.Filter as the packet path wants it.
type filter struct {
	rules          *inet.Prefixes[spec.Verdict]
	packets, flows spec.Pace
	masks          [2]inet.IP // by family: what counts as one source
	scope          hint.Scope
	limiter        *limiter
}

func (t *Table) newFilter(want *spec.Filter, scope hint.Scope) filter {
	l := want.Limit
	if t.limiter == nil && l.Packets+l.Flows > 0 {
		t.limiter = new(limiter)
	}
	return filter{
		rules: inet.NewPrefixes(want.Rules()), packets: l.Pace(l.Packets), flows: l.Pace(l.Flows),
		masks: [...]inet.IP{inet.Mask(l.Bits4, true), inet.Mask(l.Bits6, false)}, scope: scope, limiter: t.limiter,
	}
}

// admit judges a client that has no flow. One that has was admitted before,
// and its flow ends if that changes.
func (r *Relay) admit(f *filter, client *inet.IP) drop.Reason {
	switch verdict := f.rules.Find(client); {
	case r.Blocks.Find(client):
		return drop.Blocked
	case verdict == spec.Denied:
		return drop.Denied
	case verdict == spec.Allowed && f.flows.Interval > 0 && !f.limiter.take(*r.Now, f.source(client)+flowsOffset, f.flows, 1):
		return drop.RateLimited
	}
	return drop.None
}

// flowsOffset gives a source other cells for its flows than for its packets.
const flowsOffset = 1<<32 | 1

// allows counts a client's packets against its rate.
func (f *filter) allows(now clock.Instant, client *inet.IP, packets int) bool {
	return f.packets.Interval == 0 || f.rules.Find(client) != spec.Allowed ||
		f.limiter.take(now, f.source(client), f.packets, packets)
}

func (f *filter) source(client *inet.IP) uint64 {
	var source inet.IP
	mask, le := &f.masks[family(client)], binary.LittleEndian
	le.PutUint64(source[:], le.Uint64(client[:])&le.Uint64(mask[:]))
	le.PutUint64(source[8:], le.Uint64(client[8:])&le.Uint64(mask[8:]))
	return uint64(f.scope.ID(source[:]))
}

// limiter paces any number of sources in a fixed space, for all workers. A cell
// holds the time until which its sources have spent their allowance. A source
// has two cells and is judged by the better, so it suffers only if it shares
// both with busy ones. Workers that race may let a packet too many through.
type limiter [spec.LimiterCells]atomic.Int64

// take lets n events through if the first is due.
func (l *limiter) take(now clock.Instant, source uint64, pace spec.Pace, n int) bool {
	cells := [...]*atomic.Int64{&l[source%spec.LimiterCells], &l[source>>32%spec.LimiterCells]}
	spent := max(now, clock.Instant(min(cells[0].Load(), cells[1].Load())))
	if spent-now > pace.Tolerance {
		return false
	}
	until := int64(spent) + int64(n)*int64(pace.Interval)
	for _, c := range cells {
		if c.Load() < until {
			c.Store(until)
		}
	}
	return true
}
