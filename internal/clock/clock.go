// Package clock reads the clock that workers, BPF programs and other processes share.
package clock

import (
	"time"

	"golang.org/x/sys/unix"
)

// Instant is a reading of CLOCK_MONOTONIC. It means the same to every process
// on the host and to BPF programs. Zero is long ago.
type Instant = time.Duration

// Never is later than any reading.
const Never Instant = 1<<63 - 1

// Go reads the same clock without a system call, but hides its origin.
var start, origin = func() (time.Time, Instant) {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts) // this clock always exists
	return time.Now(), Instant(ts.Nano())
}()

// Now reads the clock.
func Now() Instant { return origin + time.Since(start) }
