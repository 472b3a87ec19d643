package datapath

import (
	"fmt"
	"slices"

	"weir/datapath/internal/engine"
	"weir/internal/spec"
)

// Move gives buckets to other workers. No packet is lost or overtaken, and
// flows keep their upstream sockets.
func (n *Node) Move(moves []spec.Move) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	moves, err := n.needed(moves)
	if err != nil || len(moves) == 0 {
		return err
	}
	// The new owners must be holding before anyone sends them a packet.
	for _, newOwners := range []bool{true, false} {
		n.all(func(w *worker) {
			for _, m := range moves {
				if (m.To == w.id) == newOwners {
					w.route[m.Bucket] = uint8(m.To)
				}
			}
		})
	}
	// Without the flip, hand-offs still take packets to the right place.
	if n.config.Steering != nil {
		err = n.config.Steering.Assign(moves)
	}
	parcels := make([][]*bucket, len(n.workers))
	n.all(func(w *worker) { parcels[w.id] = w.release() })
	moving := slices.Concat(parcels...)
	n.all(func(w *worker) { w.adopt(moving) })
	for _, m := range moves {
		n.owners[m.Bucket] = uint8(m.To)
	}
	n.moves += uint64(len(moves))
	if err != nil {
		return fmt.Errorf("steer %d moved buckets: %w", len(moves), err)
	}
	return nil
}

// needed checks moves, and leaves out those that would change nothing.
func (n *Node) needed(moves []spec.Move) ([]spec.Move, error) {
	if n.closed {
		return nil, errClosed
	}
	var needed []spec.Move
	seen := map[int]bool{}
	for _, m := range moves {
		if m.Bucket < 0 || m.Bucket >= len(n.owners) || m.To < 0 || m.To >= len(n.workers) || seen[m.Bucket] {
			return nil, fmt.Errorf("cannot move bucket %d to worker %d", m.Bucket, m.To)
		}
		seen[m.Bucket] = true
		if int(n.owners[m.Bucket]) != m.To {
			needed = append(needed, m)
		}
	}
	return needed, nil
}

// release gives up the buckets that are routed elsewhere, once it has handled
// every packet that was sent here for them.
func (w *worker) release() (leaving []*bucket) {
	for id, b := range w.buckets {
		if b != nil && int(w.route[id]) != w.id {
			leaving = append(leaving, b)
		}
	}
	if len(leaving) == 0 {
		return nil
	}
	w.workOffBacklog()
	w.takeHandoffs()
	w.Settle()
	w.letGo(leaving)
	return leaving
}

// letGo stops serving buckets. Their packets are passed on or held from now.
func (w *worker) letGo(leaving []*bucket) {
	for _, b := range leaving {
		b.leaving = true
	}
	w.until(func() bool {
		stopped := true
		for _, b := range leaving {
			stopped = w.relay.Unwatch(&b.flows) && stopped
		}
		return stopped
	})
	for _, b := range leaving {
		w.buckets[b.flows.ID] = nil
	}
}

// leastOverhead is less than the kernel charges a socket for any packet,
// beyond its payload.
const leastOverhead = 128

// workOffBacklog handles every packet that is in a listener's or TUN's queue now. A
// busy socket never empties, so it is also enough to have read as much as the
// queue held.
func (w *worker) workOffBacklog() {
	type debt struct {
		*inlet
		until int
	}
	var debts []debt
	for _, l := range w.listeners {
		if l != nil {
			debts = append(debts, debt{l, engine.MemoryOf(l.FD).Queued})
		}
	}
	for _, q := range w.tuns {
		if q != nil && q.Watched() {
			debts = append(debts, debt{q, tunQueueLength})
		}
	}
	w.catchUp() // what had left the queues by then does not count
	for i := range debts {
		debts[i].until += debts[i].consumed
	}
	w.until(func() bool {
		debts = slices.DeleteFunc(debts, func(d debt) bool { return d.consumed > d.until || engine.Empty(d.FD) })
		return len(debts) == 0
	})
	w.catchUp()
}

// catchUp handles every packet that has left a socket's queue.
func (w *worker) catchUp() {
	w.engine.Sync()
	w.turn(0)
}

// adopt takes those of the buckets that are routed here, then what it held for them.
func (w *worker) adopt(moving []*bucket) {
	for _, b := range moving {
		if int(w.route[b.flows.ID]) == w.id {
			w.attach(b)
		}
	}
	w.replay()
}

func (w *worker) attach(b *bucket) {
	w.buckets[b.flows.ID], b.leaving = b, false
	if err := w.relay.Adopt(&b.flows); err != nil {
		w.node.fail(fmt.Errorf("worker %d: adopt bucket %d: %w", w.id, b.flows.ID, err))
	}
}

// replay handles what was held, which must all have somewhere to go by now.
func (w *worker) replay() {
	w.takeHandshakes()
	w.hold.Publish()
	w.hold.Drain(&w.scratch, w.dispatch)
	w.Settle()
	w.hold.Reset()
}
