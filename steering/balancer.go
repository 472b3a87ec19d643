package steering

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"weir/internal/spec"
	"weir/internal/stats"
)

const sampleEvery = 500 * time.Millisecond

// Datapath is what a Balancer measures and changes.
type Datapath interface {
	// Buckets returns every bucket's owner and load, indexed by bucket.
	Buckets() []stats.Bucket
	// Move hands buckets to other workers.
	Move([]spec.Move) error
}

// A Balancer decides which worker owns each bucket. Every move goes through
// it, so that it can honour pins and drains. It is safe for concurrent use.
type Balancer struct {
	datapath Datapath
	log      *slog.Logger

	mu   sync.Mutex
	plan plan
}

// NewBalancer returns a Balancer for the workers of d.
func NewBalancer(d Datapath, workers int, log *slog.Logger) *Balancer {
	return &Balancer{datapath: d, log: orDiscard(log), plan: plan{drained: make([]bool, workers)}}
}

func orDiscard(log *slog.Logger) *slog.Logger {
	if log == nil {
		return slog.New(slog.DiscardHandler)
	}
	return log
}

// Run samples the load until ctx ends. With automatic, it also moves buckets
// off hot workers.
func (b *Balancer) Run(ctx context.Context, automatic bool) {
	tick := time.NewTicker(sampleEvery)
	defer tick.Stop()
	for {
		b.step(automatic)
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (b *Balancer) step(automatic bool) {
	defer b.lock()()
	if !automatic {
		return
	}
	if moved, err := b.apply(b.plan.automatic(time.Now())); err != nil {
		b.plan.hotSince = time.Now().Add(cooldown)
		b.log.Warn("could not rebalance", "error", err)
	} else if moved > 0 {
		b.log.Info("moved buckets off a hot worker", "buckets", moved)
	}
}

// lock takes the plan and brings it up to date.
func (b *Balancer) lock() (unlock func()) {
	b.mu.Lock()
	buckets := b.datapath.Buckets()
	b.plan.observe(time.Now(), buckets)
	return b.mu.Unlock
}

func (b *Balancer) apply(moves []spec.Move) (moved int, err error) {
	if len(moves) == 0 {
		return 0, nil
	}
	if err := b.datapath.Move(moves); err != nil {
		return 0, fmt.Errorf("move %d buckets: %w", len(moves), err)
	}
	b.plan.moved(time.Now(), moves)
	return len(moves), nil
}

func exists(what string, i, count int) error {
	if i < 0 || i >= count {
		return fmt.Errorf("no %s %d: %ss are numbered 0 to %d", what, i, what, count-1)
	}
	return nil
}

// Move gives a bucket to a worker and, with pin, keeps it there. A pinned
// bucket moves only with pin.
func (b *Balancer) Move(bucket, to int, pin bool) error {
	defer b.lock()()
	if err := exists("bucket", bucket, len(b.plan.buckets)); err != nil {
		return err
	}
	if err := exists("worker", to, len(b.plan.drained)); err != nil {
		return err
	}
	state := &b.plan.buckets[bucket]
	if state.Worker != to {
		if b.plan.drained[to] {
			return fmt.Errorf("worker %d is drained: enable it first", to)
		}
		if state.Pinned && !pin {
			return fmt.Errorf("bucket %d is pinned to worker %d: unpin it, or pin it to the new worker", bucket, state.Worker)
		}
		if _, err := b.apply([]spec.Move{{Bucket: bucket, To: to}}); err != nil {
			return err
		}
	}
	state.Pinned = state.Pinned || pin
	return nil
}

// Unpin lets a bucket move again. On a drained worker it leaves at once.
func (b *Balancer) Unpin(bucket int) error {
	defer b.lock()()
	if err := exists("bucket", bucket, len(b.plan.buckets)); err != nil {
		return err
	}
	b.plan.buckets[bucket].Pinned = false
	_, err := b.apply(b.plan.evacuate())
	return err
}

// Rebalance evens out the load now, without damping. On an idle node it evens
// out the number of buckets.
func (b *Balancer) Rebalance() (moved int, err error) {
	defer b.lock()()
	return b.apply(b.plan.rebalance())
}

// Drain takes all but the pinned buckets off a worker and gives it no more.
func (b *Balancer) Drain(worker int) (moved, pinned int, err error) {
	defer b.lock()()
	if err := exists("worker", worker, len(b.plan.drained)); err != nil {
		return 0, 0, err
	}
	was := b.plan.drained[worker]
	if !was && b.plan.enabled() == 1 {
		return 0, 0, fmt.Errorf("worker %d is the last enabled worker: enable another first", worker)
	}
	b.plan.drained[worker] = true
	if moved, err = b.apply(b.plan.evacuate()); err != nil {
		b.plan.drained[worker] = was
		return 0, 0, err
	}
	return moved, b.plan.workers()[worker].Buckets, nil
}

// Enable ends a worker's drain and gives it its share of the buckets back.
func (b *Balancer) Enable(worker int) (moved int, err error) {
	defer b.lock()()
	if err := exists("worker", worker, len(b.plan.drained)); err != nil {
		return 0, err
	}
	if !b.plan.drained[worker] {
		return 0, nil
	}
	b.plan.drained[worker] = false
	if moved, err = b.apply(b.plan.refill(worker)); err != nil {
		b.plan.drained[worker] = true
	}
	return moved, err
}

// Plan returns each bucket's and each worker's load and state.
func (b *Balancer) Plan() stats.Plan {
	defer b.lock()()
	out := stats.Plan{Workers: b.plan.workers(), Buckets: make([]stats.PlanBucket, len(b.plan.buckets))}
	for i, state := range b.plan.buckets {
		out.Buckets[i] = state.PlanBucket
	}
	return out
}
