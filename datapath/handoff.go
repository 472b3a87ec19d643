package datapath

import (
	"math/bits"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/queue"
	"weir/internal/drop"
)

const (
	// A worker's hand-off queues share about handoffBytes, but none is smaller
	// than leastHandoffBytes. Each is made when it is first needed.
	handoffBytes      = 16 << 20
	leastHandoffBytes = 256 << 10
	// holdBytes bounds what a worker keeps for buckets that are on their way to it.
	holdBytes = 128 << 20
)

// handoffs is how a worker deals with packets of buckets that it does not have.
type handoffs struct {
	outgoing []*queue.Queue // by receiver
	unsent   bool
	taken    bool
	hold     *queue.Queue
	passed   uint64
	scratch  engine.Packet
}

func (h *handoffs) setUp(workers int) (err error) {
	h.outgoing = make([]*queue.Queue, workers)
	h.hold, err = queue.New(holdBytes)
	return err
}

func (h *handoffs) free() {
	for _, q := range append(h.outgoing, h.hold) {
		if q != nil {
			q.Close()
		}
	}
}

// pass copies a packet for the worker that takes its bucket's packets.
func (w *worker) pass(bucket int, from queue.Origin, p *engine.Packet) {
	to, packets := int(w.route[bucket]), uint64(p.Count())
	if to == w.id && w.successor != nil && w.successor.gone[bucket] {
		w.successor.Forward(from.Kind, from.Socket, p)
		return
	}
	if to == w.id {
		if !w.hold.Put(from, p) {
			w.refuse(p, from.Kind, drop.HoldFull)
		}
		return
	}
	if q := w.queueTo(to); q == nil || !q.Put(from, p) {
		w.refuse(p, from.Kind, drop.HandoffFull)
		return
	}
	if w.journal.Tracing() {
		w.traceHandoff(p, from.Kind)
	}
	w.passed += packets
	w.unsent = true
}

func (w *worker) queueTo(to int) *queue.Queue {
	if w.outgoing[to] == nil {
		q, err := queue.New(max(leastHandoffBytes, handoffBytes>>bits.Len(uint(len(w.outgoing)-1))))
		if err != nil {
			return nil
		}
		w.outgoing[to] = q
		w.node.workers[to].inbox[w.id].Store(q)
	}
	return w.outgoing[to]
}

// takeHandoffs handles everything that other workers have published so far.
func (w *worker) takeHandoffs() {
	for i := range w.inbox {
		if q := w.inbox[i].Load(); q != nil {
			q.Drain(&w.scratch, w.dispatch)
			w.taken = true
		}
	}
}

// publishHandoffs comes after the Outbox has settled, since sends point into
// the queues.
func (w *worker) publishHandoffs() {
	if w.taken {
		w.taken = false
		for i := range w.inbox {
			if q := w.inbox[i].Load(); q != nil {
				q.Release()
			}
		}
	}
	if w.unsent {
		w.unsent = false
		for to, q := range w.outgoing {
			if q != nil && q.Publish() {
				w.node.workers[to].bell.Ring()
			}
		}
	}
}
