// Package hint finds the backend of a client that has moved, by what its
// protocol shows in clear. It does no I/O.
//
// Anyone can forge such an identifier. So a hint only ever chooses the backend
// of a new flow, and never takes the place of another that is still in force.
package hint

import (
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/dchest/siphash"

	"weir/internal/clock"
	"weir/internal/inet"
)

// ID is the keyed hash of an identifier. Zero is none.
type ID uint64

// Scope keeps one service's identifiers apart from another's.
type Scope inet.Key

// NewScope derives the scope of a service from the node's key.
func NewScope(key inet.Key, service string) Scope {
	a, b := siphash.Hash128(key[0], key[1], []byte(service))
	return Scope{a, b}
}

// ID hashes an identifier.
func (s *Scope) ID(identifier []byte) ID { return ID(siphash.Hash(s[0], s[1], identifier)) }

const (
	ways = 8 // a cache line
	// tick is the grain of expiry, by which a hint may outlive its time.
	tick = 16 * time.Second

	leastEntries, mostEntries = 1 << 12, 1 << 26
)

// entry is 24 bits of its ID, 24 of the tick in which it expires, and a
// backend's slot. Zero is free.
type entry uint64

func newEntry(id ID, slot uint16, until clock.Instant) entry {
	return entry(id)>>40<<40 | entry(min(until/tick+1, 1<<24-1))<<16 | entry(slot)
}

func (e entry) is(id ID) bool               { return uint64(e)>>40 == uint64(id)>>40 }
func (e entry) live(now clock.Instant) bool { return clock.Instant(e>>16&(1<<24-1))*tick > now }

// Table maps IDs to backend slots. All workers share it, without a lock. Its
// size is fixed, and its pages cost memory once they are used.
type Table struct {
	sets    [][ways]atomic.Uint64
	lengths atomic.Uint32 // a bit for each length of connection ID in use
}

// NewTable makes a table with two entries for each of flows.
func NewTable(flows int) *Table {
	entries := 1 << bits.Len(uint(min(max(2*flows, leastEntries), mostEntries)-1))
	return &Table{sets: make([][ways]atomic.Uint64, entries/ways)}
}

// places are the two sets in which id may be.
func (t *Table) places(id ID) [2]*[ways]atomic.Uint64 {
	mask := ID(len(t.sets) - 1)
	return [...]*[ways]atomic.Uint64{&t.sets[id&mask], &t.sets[(id^(id>>23|1))&mask]}
}

// search returns id's cell, or else a free one in its emptier set, or nil.
func (t *Table) search(now clock.Instant, id ID) (cell *atomic.Uint64, held entry, found bool) {
	most := 0
	for _, set := range t.places(id) {
		free := 0
		for i := range set {
			switch e := entry(set[i].Load()); {
			case !e.live(now):
				if free++; free > most {
					cell, held, most = &set[i], e, free
				}
			case e.is(id):
				return &set[i], e, true
			}
		}
	}
	return cell, held, false
}

// Find returns the slot that id was learned for.
func (t *Table) Find(now clock.Instant, id ID) (slot uint16, ok bool) {
	_, e, found := t.search(now, id)
	return uint16(e), found
}

// Learn makes id lead to slot for at least life, unless it leads elsewhere or
// there is no room. It reports whether id is new.
func (t *Table) Learn(now clock.Instant, id ID, slot uint16, life time.Duration) (added bool) {
	want := newEntry(id, slot, now+life)
	for {
		cell, e, found := t.search(now, id)
		if cell == nil || found && (uint16(e) != slot || e >= want) {
			return false
		}
		if cell.CompareAndSwap(uint64(e), uint64(want)) {
			return !found
		}
	}
}

// Forget removes id if it leads to slot.
func (t *Table) Forget(now clock.Instant, id ID, slot uint16) {
	if cell, e, found := t.search(now, id); found && uint16(e) == slot {
		cell.CompareAndSwap(uint64(e), 0)
	}
}

// NoteLength records that a backend has connection IDs of n bytes, at most MaxCID.
func (t *Table) NoteLength(n int) {
	if t.lengths.Load()&(1<<n) == 0 {
		t.lengths.Or(1 << n)
	}
}

// HasLength reports whether NoteLength was told of n.
func (t *Table) HasLength(n int) bool { return t.lengths.Load()&(1<<n) != 0 }
