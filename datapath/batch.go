package datapath

import (
	"weir/datapath/internal/engine"
	"weir/datapath/internal/queue"
	"weir/datapath/internal/relay"
	"weir/internal/inet"
)

// batchSize is about as many cache misses as a core can have under way.
const batchSize = 32

// batch holds relayed packets until their flows can be looked up together. It
// is empty once the worker has settled.
type batch struct {
	size    int
	lookups [batchSize]relay.Lookup
	entries [batchSize]batchEntry
}

type batchEntry struct {
	packet   engine.Packet
	upstream *engine.Socket  // of a reply
	listener *relay.Listener // of a client's packet
	hash     uint64
}

func (w *worker) fromClient(l *relay.Listener, p *engine.Packet) {
	local := l.Destination(p)
	hash := w.relay.Key.Hash(&p.Remote, &local)
	e := w.enqueue(relay.ClientLookup(w.flowsOf(inet.Bucket(hash, len(w.buckets))), hash))
	e.packet, e.listener, e.hash = *p, l, hash
}

func (w *worker) fromBackend(s *engine.Socket, p *engine.Packet) {
	e := w.enqueue(relay.ReplyLookup(w.flowsOf(relay.BucketOf(s)), s, p))
	e.packet, e.listener, e.upstream = *p, nil, s
}

// flowsOf returns nil for another worker's bucket.
func (w *worker) flowsOf(bucket int) *relay.Bucket {
	if b := w.buckets[bucket]; b != nil {
		return &b.flows
	}
	return nil
}

func (w *worker) enqueue(l relay.Lookup) *batchEntry {
	b := &w.batch
	if b.size == batchSize {
		w.relayBatch()
	}
	b.lookups[b.size] = l
	b.size++
	return &b.entries[b.size-1]
}

func (w *worker) relayBatch() {
	n := w.batch.size
	w.batch.size = 0
	if n > 1 {
		relay.Warm(w.batch.lookups[:n])
	}
	for i := range n {
		if e := &w.batch.entries[i]; e.listener != nil {
			w.relayUp(e.listener, e.hash, &e.packet)
		} else {
			w.relayDown(e.upstream, &e.packet)
		}
	}
}

func (w *worker) relayUp(l *relay.Listener, hash uint64, p *engine.Packet) {
	id := inet.Bucket(hash, len(w.buckets))
	b := w.buckets[id]
	if b == nil || b.leaving {
		w.pass(id, queue.Origin{Kind: engine.Listener, Socket: l.ID}, p)
		return
	}
	b.load += cost(p)
	w.relay.FromClient(&b.flows, l, hash, p)
}

func (w *worker) relayDown(s *engine.Socket, p *engine.Packet) {
	id := relay.BucketOf(s)
	if b := w.buckets[id]; b != nil {
		b.load += cost(p)
	}
	w.relay.FromBackend(w.flowsOf(id), s, p)
}
