package health

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/probe"
	"weir/internal/spec"
)

// firstProbeGap paces the first probes of many new watches.
const firstProbeGap = 200 * time.Microsecond

// Monitor runs a node's probes, a bounded number at a time. Servers that are
// down hold a socket for the whole timeout, so they get only half of the
// sockets and cannot delay the probes of the others.
type Monitor struct {
	prober         probe.Prober
	log            *slog.Logger
	slots, forDown chan struct{}

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu        sync.Mutex
	nextFirst time.Time
}

// NewMonitor returns a Monitor that stays within the descriptors kept for probes.
func NewMonitor(log *slog.Logger) *Monitor {
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // this resource always exists
	return newMonitor(spec.ProbeSockets(int(min(files.Cur, 1<<30))), log)
}

func newMonitor(sockets int, log *slog.Logger) *Monitor {
	m := &Monitor{log: log, slots: make(chan struct{}, sockets), forDown: make(chan struct{}, sockets/2)}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Close stops every Watch and waits for them.
func (m *Monitor) Close() {
	m.cancel()
	m.running.Wait()
	m.prober.Close()
}

// Once runs a single probe.
func (m *Monitor) Once(ctx context.Context, p spec.Probe, t probe.Target) error {
	return within(ctx, m.slots, func() error { return m.prober.Run(ctx, p, t) })
}

func within(ctx context.Context, slots chan struct{}, f func() error) error {
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
		return f()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Watch follows one server.
type Watch struct {
	state  atomic.Pointer[State]
	cancel context.CancelFunc
}

// State is the server's health now.
func (w *Watch) State() State { return *w.state.Load() }

// Stop ends the probes. A call of changed may still be under way.
func (w *Watch) Stop() { w.cancel() }

// Watch probes t until it is stopped, carrying on from an earlier state or the
// zero one. It calls changed, which must not block, after each new Status.
func (m *Monitor) Watch(p spec.Probe, t probe.Target, from State, changed func()) *Watch {
	ctx, cancel := context.WithCancel(m.ctx)
	w := &Watch{cancel: cancel}
	w.state.Store(&from)
	timer := time.NewTimer(m.firstDelay())
	m.running.Go(func() {
		defer timer.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-timer.C:
			}
			// The jitter keeps probes that started together from staying so.
			timer.Reset(p.Interval - p.Interval/20 + rand.N(p.Interval/10+1)) //nolint:gosec // no secret
			old := w.State()
			result := m.probe(ctx, p, t, old.Status)
			if ctx.Err() != nil {
				return
			} else if errors.Is(result, probe.ErrLocal) {
				m.log.Warn("skipped a probe", "address", t.Address, "error", result)
				continue
			}
			next := old.after(result, time.Now(), p.Rise, p.Fall)
			if w.state.Store(&next); next.Status != old.Status {
				changed()
			}
		}
	})
	return w
}

func (m *Monitor) probe(ctx context.Context, p spec.Probe, t probe.Target, status Status) error {
	if status == Down {
		return within(ctx, m.forDown, func() error { return m.Once(ctx, p, t) })
	}
	return m.Once(ctx, p, t)
}

func (m *Monitor) firstDelay() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	delay := max(m.nextFirst.Sub(now), 0)
	m.nextFirst = now.Add(delay + firstProbeGap)
	return delay
}
