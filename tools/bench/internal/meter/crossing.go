package meter

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"weir/internal/netlab"
)

// Crossing is the time that a write on one CPU takes to be seen on another. It
// is several times longer between cores that share no cache, and a hypervisor
// may move virtual CPUs apart and together at any moment.
func Crossing(from, to int) (time.Duration, error) {
	const rounds, trips = 9, 200
	// The runtime lowers this to 1 while the process is pinned, and raises it late.
	runtime.GOMAXPROCS(2)
	defer runtime.SetDefaultGOMAXPROCS()
	var (
		ball  atomic.Int64 // odd on its way out, even on its way back
		least time.Duration
		pair  errgroup.Group
	)
	play := func(cpu int, f func()) {
		pair.Go(func() error {
			runtime.LockOSThread() // for good: the pinned thread ends with f
			err := netlab.OnCPUs(cpu)()
			f() // even so, or the other would wait for ever
			return err
		})
	}
	await := func(n int64) {
		for ball.Load() != n {
			continue
		}
	}
	play(to, func() {
		for n := int64(1); n < 2*rounds*trips; n += 2 {
			await(n)
			ball.Store(n + 1)
		}
	})
	play(from, func() {
		for round := range rounds {
			began := time.Now()
			for range trips {
				await(ball.Add(1) + 1)
			}
			if took := time.Since(began); round == 0 || took < least {
				least = took
			}
		}
	})
	err := pair.Wait()
	return least / (2 * trips), err
}
