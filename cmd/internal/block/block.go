// Package block keeps the operator's blocks: saved, in force, and lapsing on time.
package block

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/state"
	"weir/internal/spec"
)

// lapseEvery is how late a block may lapse. Deadlines are on the wall clock,
// which a timer would not follow.
const lapseEvery = 250 * time.Millisecond

// Datapath is what enforces blocks.
type Datapath interface {
	SetBlocks(sources []netip.Prefix) (killed int, err error)
}

type record struct {
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
}

func (r record) lapsed(now time.Time) bool { return !r.Until.IsZero() && !now.Before(r.Until) }

// List is a node's blocks. It is safe for concurrent use.
type List struct {
	datapath Datapath
	saved    state.Records[record]
	log      *slog.Logger
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu     sync.Mutex
	blocks map[netip.Prefix]record
}

// Start puts the saved blocks in force.
func Start(datapath Datapath, saved *state.Store, log *slog.Logger) (*List, error) {
	l := &List{datapath: datapath, saved: state.Table[record](saved, "blocks"), log: log, blocks: map[netip.Prefix]record{}}
	records, err := l.saved.All()
	if err != nil {
		return nil, err
	}
	for key, r := range records {
		p, err := netip.ParsePrefix(key)
		if err != nil || p.Masked().String() != key {
			return nil, l.saved.Damaged(key, errors.New("it is not a prefix"))
		}
		l.blocks[p] = r
	}
	l.lapse(time.Now())
	if _, err := l.enforce(l.blocks); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	l.cancel = cancel
	l.running.Go(func() {
		for tick := time.Tick(lapseEvery); ; {
			select {
			case <-ctx.Done():
				return
			case now := <-tick:
				l.lapse(now)
			}
		}
	})
	return l, nil
}

// Close leaves the blocks in force, and lets no more lapse.
func (l *List) Close() {
	l.cancel()
	l.running.Wait()
}

// enforce makes next the blocks, if the datapath takes them.
func (l *List) enforce(next map[netip.Prefix]record) (killed int, err error) {
	if killed, err = l.datapath.SetBlocks(slices.Collect(maps.Keys(next))); err != nil {
		return 0, fmt.Errorf("put %d blocks in force: %w", len(next), err)
	}
	l.blocks = next
	return killed, nil
}

func (l *List) lapse(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var keys []string
	for p, r := range l.blocks {
		if r.lapsed(now) {
			keys = append(keys, p.String())
		}
	}
	if len(keys) == 0 {
		return
	}
	next := maps.Clone(l.blocks)
	maps.DeleteFunc(next, func(_ netip.Prefix, r record) bool { return r.lapsed(now) })
	// A record that cannot be deleted lapses again at the next start.
	_, err := l.enforce(next)
	if err = errors.Join(err, l.saved.Delete(keys...)); err != nil {
		l.log.Warn("could not clear lapsed blocks", "error", err)
		return
	}
	l.log.Info("blocks lapsed", "count", len(keys), "first", keys[0])
}

// Blocks lists the blocks in order of address.
func (l *List) Blocks() iter.Seq[api.Block] {
	l.mu.Lock()
	blocks := l.blocks // replaced, never changed
	l.mu.Unlock()
	return func(yield func(api.Block) bool) {
		for _, p := range slices.SortedFunc(maps.Keys(blocks), netip.Prefix.Compare) {
			if !yield(api.Block{Prefix: p, Since: blocks[p].Since, Until: blocks[p].Until}) {
				return
			}
		}
	}
}

// AddBlock blocks p for ttl from now, or with 0 until it is removed.
func (l *List) AddBlock(p netip.Prefix, ttl time.Duration) (api.Blocked, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now().Round(0)
	r := record{Since: now}
	old, known := l.blocks[p]
	if known {
		r.Since = old.Since
	} else if len(l.blocks) >= spec.MaxBlocks {
		return api.Blocked{}, fmt.Errorf("a node has at most %d blocks; put a long list under a service's deny", spec.MaxBlocks)
	}
	if ttl > 0 {
		r.Until = now.Add(ttl)
	}
	if err := l.saved.Put(p.String(), r); err != nil {
		return api.Blocked{}, err
	}
	next := maps.Clone(l.blocks)
	next[p] = r
	killed, err := l.enforce(next)
	if err != nil {
		if !known {
			err = errors.Join(err, l.saved.Delete(p.String()))
		}
		return api.Blocked{}, err
	}
	l.log.Info("blocked", "prefix", p, "ttl", ttl, "flows", killed)
	return api.Blocked{Block: api.Block{Prefix: p, Since: r.Since, Until: r.Until}, KilledFlows: killed}, nil
}

// RemoveBlock ends the block of exactly p, if there is one.
func (l *List) RemoveBlock(p netip.Prefix) (api.Unblocked, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	result := api.Unblocked{Prefix: p}
	if _, result.Removed = l.blocks[p]; result.Removed {
		if err := l.saved.Delete(p.String()); err != nil {
			return result, err
		}
		next := maps.Clone(l.blocks)
		delete(next, p)
		if _, err := l.enforce(next); err != nil {
			return result, err
		}
		l.log.Info("unblocked", "prefix", p)
	}
	for bits := range p.Bits() {
		wider := netip.PrefixFrom(p.Addr(), bits).Masked()
		if _, blocked := l.blocks[wider]; blocked {
			result.CoveredBy = wider
		}
	}
	return result, nil
}
