package stats

import (
	"math/bits"
	"time"
)

// Latency is a histogram of packets by the time that they spent in a worker.
type Latency struct {
	// Packets[i] took less than 2^i microseconds, and are in no earlier element.
	// The last has no bound.
	Packets [18]uint64
	Micros  uint64 // the sum over all packets
}

// Observe counts packets that each took d.
func (l *Latency) Observe(d time.Duration, packets uint64) {
	micros := uint64(d) / 1000
	l.Packets[min(bits.Len64(micros), len(l.Packets)-1)] += packets
	l.Micros += (uint64(d)*packets + 500) / 1000
}

// Add adds other to l.
func (l *Latency) Add(other *Latency) {
	for i, n := range other.Packets {
		l.Packets[i] += n
	}
	l.Micros += other.Micros
}
