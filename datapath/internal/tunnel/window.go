package tunnel

const (
	windowWords = 128
	// windowSize is how far behind the highest counter another is still accepted.
	windowSize = (windowWords - 1) * 64
)

// window rejects replayed counters (RFC 6479). Until a counter arrives out of
// turn it needs no bitmap, which spares most sessions a kilobyte and each
// packet a cache miss.
type window struct {
	next uint64 // the highest counter seen, plus one
	seen *[windowWords]uint64
}

// accept reports whether counter is new, and remembers it.
func (w *window) accept(counter uint64) bool {
	if counter >= rejectAfterMessages {
		return false
	}
	if w.seen == nil {
		if counter <= w.next {
			fresh := counter == w.next
			w.next = max(w.next, counter+1)
			return fresh
		}
		w.spread()
	}
	highest, word := max(w.next, 1)-1, counter/64
	if counter > highest {
		for i := range min(word-highest/64, windowWords) {
			w.seen[(word-i)%windowWords] = 0
		}
	} else if highest-counter > windowSize {
		return false
	}
	w.next = max(w.next, counter+1)
	bits, bit := &w.seen[word%windowWords], uint64(1)<<(counter%64)
	fresh := *bits&bit == 0
	*bits |= bit
	return fresh
}

// isHighest reports whether an accepted counter is the highest so far.
func (w *window) isHighest(counter uint64) bool { return counter+1 == w.next }

// spread makes the bitmap of a window that has seen every counter below next.
func (w *window) spread() {
	w.seen = new([windowWords]uint64)
	if w.next == 0 {
		return
	}
	for i := range w.seen {
		w.seen[i] = ^uint64(0)
	}
	highest := w.next - 1
	w.seen[highest/64%windowWords] >>= 63 - highest%64
}
