package hint

import "weir/internal/clock"

// Record is a hint as an upgrade carries it.
type Record struct {
	Entry uint64
	Set   uint32
	_     uint32
}

// Export returns the hints that are in force. t may be nil.
func (t *Table) Export(now clock.Instant) (records []Record) {
	if t == nil {
		return nil
	}
	for i := range t.sets {
		for way := range ways {
			if e := entry(t.sets[i][way].Load()); e.live(now) {
				records = append(records, Record{Entry: uint64(e), Set: uint32(i)})
			}
		}
	}
	for n := range MaxCID + 1 {
		if t.HasLength(n) {
			records = append(records, Record{Entry: uint64(n), Set: lengthSet})
		}
	}
	return records
}

// lengthSet marks a record that is a length of connection IDs.
const lengthSet = 1<<32 - 1

// Import merges the hints of a table of the same size. t may be nil.
func (t *Table) Import(now clock.Instant, records []Record) {
	for _, r := range records {
		switch {
		case t == nil:
		case r.Set == lengthSet && r.Entry <= MaxCID:
			t.NoteLength(int(r.Entry))
		case int(r.Set) < len(t.sets):
			for !t.merge(now, r) {
				continue
			}
		}
	}
}

// merge reports false if a worker got in its way.
func (t *Table) merge(now clock.Instant, r Record) bool {
	set, place, held := &t.sets[r.Set], -1, entry(0)
	for way := range set {
		e := entry(set[way].Load())
		if e.live(now) && e.is(ID(r.Entry)) {
			return uint16(e) != uint16(r.Entry) || uint64(e) >= r.Entry || set[way].CompareAndSwap(uint64(e), r.Entry)
		}
		if !e.live(now) {
			place, held = way, e
		}
	}
	return place < 0 || set[place].CompareAndSwap(uint64(held), r.Entry)
}
