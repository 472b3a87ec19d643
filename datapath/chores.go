package datapath

import (
	"time"

	"weir/internal/clock"
)

const (
	// Every bucket is swept once a second, a part of them at each tick.
	ticksPerSweep = 20
	tick          = time.Second / ticksPerSweep
	// pathMemory is how long a path goes without segmentation before it is tried again.
	pathMemory = 10 * time.Minute
)

// chores is the state of what a worker does by the clock.
type chores struct {
	nextChore  clock.Instant
	ticks      int
	retryPaths clock.Instant
	toldOfGSO  bool
}

func (w *worker) doChores() {
	w.nextChore = w.now + tick
	w.beat.Store(int64(w.now))
	for id := w.ticks % ticksPerSweep; id < len(w.buckets); id += ticksPerSweep {
		if b := w.buckets[id]; b != nil {
			w.relay.Sweep(&b.flows)
		}
	}
	w.ticks++
	w.relay.Reap()
	w.runPeerTimers()

	if !w.toldOfGSO {
		if f, ok := w.out.Fallback(); ok {
			w.toldOfGSO = true
			w.node.logFallback(f)
		}
	}
	if w.now >= w.retryPaths {
		w.retryPaths = w.now + pathMemory
		w.out.RetryPaths()
	}
}
