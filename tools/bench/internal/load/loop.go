package load

import (
	"math"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/clock"
)

// patience is how long the far end may stay silent before the packets in
// flight count as lost.
const patience = 250 * time.Millisecond

// Tally is the outcome of a stretch of traffic.
type Tally struct{ Sent, Delivered uint64 }

// Loss is the share of the traffic that did not arrive.
func (t Tally) Loss() float64 {
	if t.Delivered >= t.Sent {
		return 0
	}
	return float64(t.Sent-t.Delivered) / float64(t.Sent)
}

// Loop is a closed loop: it sends as fast as the far end receives.
type Loop struct {
	Source    Source
	Delivered func() uint64 // the far end's running count
	Window    int           // the most packets in flight
	// Shared says that the device uses the load's CPU too. The loop then sleeps
	// while it waits, where spinning would keep the CPU for a whole time slice.
	Shared bool
}

// For sends for d, and then waits for the packets in flight.
func (l Loop) For(d time.Duration) (Tally, error) { return l.run(d, math.MaxUint64) }

// Packets sends n packets, rounded up to a whole burst, unless that takes
// longer than limit, and then waits for those in flight.
func (l Loop) Packets(n int, limit time.Duration) (Tally, error) { return l.run(limit, uint64(n)) }

func (l Loop) run(d time.Duration, packets uint64) (Tally, error) {
	var (
		t      Tally
		lost   int64
		burst  = int64(l.Source.Burst())
		window = max(int64(l.Window), burst)
		before = l.Delivered()
		start  = time.Now()
		moved  time.Duration
	)
	for {
		now := time.Since(start)
		if n := l.Delivered() - before; n != t.Delivered {
			t.Delivered, moved = n, now
		}
		missing := int64(t.Sent - t.Delivered)
		lost = min(lost, max(missing, 0)) // some were only late
		if now-moved > patience {
			lost, moved = missing, now
		}
		sending := now < d && t.Sent < packets
		switch inFlight := missing - lost; {
		case !sending && inFlight <= 0:
			return t, nil
		case sending && inFlight+burst <= window:
			if err := l.Source.Send(); err != nil {
				return t, err
			}
			t.Sent += uint64(burst)
		case l.Shared:
			nap := unix.NsecToTimespec((100 * time.Microsecond).Nanoseconds())
			_ = unix.Nanosleep(&nap, nil) // waking early does no harm
		default:
			pause()
		}
	}
}

// pause spins. Each look at the far end's counter takes its cache line from
// the device's CPU, so the looks are kept apart.
func pause() {
	for start := time.Now(); time.Since(start) < 10*time.Microsecond; {
		continue
	}
}

// Pace calls send with 1, 2 and so on, evenly at rate a second, for d or up to
// limit times. It returns the time of each call on the monotonic clock. After
// a delay it goes on from there and does not catch up, as the burst would be
// of its own making.
func Pace(rate float64, d time.Duration, limit int, send func(number uint32) error) ([]time.Duration, error) {
	gap := time.Duration(float64(time.Second) / rate)
	times := make([]time.Duration, 0, min(limit, int(d/gap)+1))
	start := clock.Now()
	for due := time.Duration(0); due < d && len(times) < limit; {
		now := clock.Now() - start
		if now < due {
			continue
		}
		times = append(times, start+now)
		if err := send(uint32(len(times))); err != nil {
			return nil, err
		}
		due = max(due+gap, now+gap/2)
	}
	return times, nil
}
