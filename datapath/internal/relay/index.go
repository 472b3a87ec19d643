package relay

// index finds flow numbers by hash, with linear probing. The caller compares keys.
type index struct {
	cells []cell // a power of two, at most two thirds full
	used  int
}

type cell struct {
	hash uint32
	next uint32 // the flow's number plus one; 0 in an empty cell
}

// find returns the first number under hash that matches.
func (x *index) find(hash uint32, matches func(id uint32) bool) (uint32, bool) {
	mask := uint32(len(x.cells) - 1)
	for i := hash & mask; x.used > 0 && x.cells[i].next != 0; i = (i + 1) & mask {
		if c := x.cells[i]; c.hash == hash && matches(c.next-1) {
			return c.next - 1, true
		}
	}
	return 0, false
}

func (x *index) add(hash, id uint32) {
	if x.used++; 3*x.used > 2*len(x.cells) {
		old := x.cells
		x.cells = make([]cell, max(8, 2*len(old)))
		for _, c := range old {
			if c.next != 0 {
				x.place(c)
			}
		}
	}
	x.place(cell{hash, id + 1})
}

func (x *index) place(c cell) {
	mask := uint32(len(x.cells) - 1)
	i := c.hash & mask
	for x.cells[i].next != 0 {
		i = (i + 1) & mask
	}
	x.cells[i] = c
}

// remove takes out an entry that is there, and closes the gap.
func (x *index) remove(hash, id uint32) {
	mask := uint32(len(x.cells) - 1)
	gap := hash & mask
	for x.cells[gap].next != id+1 {
		gap = (gap + 1) & mask
	}
	for i := (gap + 1) & mask; x.cells[i].next != 0; i = (i + 1) & mask {
		if fromHome := (i - x.cells[i].hash) & mask; fromHome >= (i-gap)&mask {
			x.cells[gap], gap = x.cells[i], i
		}
	}
	x.cells[gap] = cell{}
	x.used--
}
