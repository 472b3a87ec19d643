package relay

import (
	"time"

	"weir/datapath/internal/clock"
	"weir/internal/inet"
)

const (
	// restTime is how long a flow's upstream port stays closed to other clients.
	restTime = 3 * time.Second
	// lingerTime is how long a bucket keeps a socket that has no flow, unless
	// ports are short.
	lingerTime = 10 * time.Second
)

// Bucket is the flows of one bucket, and their upstream sockets.
type Bucket struct {
	ID   uint16
	Live int // flows that have not ended

	flows     slab
	byClient  index // live flows
	byReply   index // live and resting flows
	upstreams []*upstream
	// Backends that have used up every socket, while no port was to be had.
	exhausted map[uint32]struct{}
	due       clock.Instant // no flow expires before
}

func (b *Bucket) findClient(hash uint64, client, local *inet.Addr) (uint32, bool) {
	return b.byClient.find(uint32(hash>>32), func(id uint32) bool {
		f := b.flows.at(id)
		return f.client == *client && f.port == local.Port && f.local == local.IP
	})
}

func (b *Bucket) findReply(key *replyKey) (uint32, bool) {
	return b.byReply.find(key.hash(), func(id uint32) bool { return b.flows.at(id).replyKey == *key })
}

// end makes a live flow rest.
func (r *Relay) end(b *Bucket, id uint32) {
	f := b.flows.at(id)
	hash := r.Key.Hash(&f.client, &inet.Addr{IP: f.local, Port: f.port})
	b.byClient.remove(uint32(hash>>32), id)
	b.Live--
	r.Backends[f.slot].Flows--
	f.state, f.seen = resting, *r.Now
	b.due = min(b.due, f.seen+restTime)
}

// forget frees a resting flow and its upstream port.
func (r *Relay) forget(b *Bucket, id uint32) {
	f := b.flows.at(id)
	b.byReply.remove(f.hash(), id)
	u := b.upstreams[f.upstream]
	if u.flows--; u.flows == 0 {
		u.emptied = *r.Now
	}
	b.flows.give(id)
	b.exhausted = nil
	r.Budget.flows.Add(-1)
}

// Sweep ends idle flows, and frees what has rested.
func (r *Relay) Sweep(b *Bucket) {
	now := *r.Now
	if now >= b.due {
		b.due = clock.Never
		for id := range b.flows.limit() {
			f := b.flows.at(id)
			if f.state == unused {
				continue
			}
			switch deadline := r.deadline(f); {
			case now < deadline:
				b.due = min(b.due, deadline)
			case f.state == live:
				r.end(b, id)
			default:
				r.forget(b, id)
			}
		}
		if b.flows.used == 0 {
			b.flows, b.byClient, b.byReply = slab{}, index{}, index{}
		}
	}
	r.closeEmpty(b)
}

func (r *Relay) deadline(f *flow) clock.Instant {
	if f.state == resting {
		return f.seen + restTime
	}
	if s := r.table.Backends[f.slot].Service; s != nil {
		return f.seen + s.idle
	}
	return 0
}

// Reconcile ends the flows whose backend or listener the Table no longer has.
func (r *Relay) Reconcile(b *Bucket) {
	b.due, b.exhausted = 0, nil // timeouts and addresses may have changed
	for id := range b.flows.limit() {
		if f := b.flows.at(id); f.state == live && r.listenerOf(f) == nil {
			r.end(b, id)
		}
	}
}

// listenerOf returns nil if the flow's service has lost its listener or backend.
func (r *Relay) listenerOf(f *flow) *Listener {
	l := r.Listeners[f.listener]
	if l == nil || !l.Watched() || l.Service != r.table.Backends[f.slot].Service {
		return nil
	}
	return l
}
