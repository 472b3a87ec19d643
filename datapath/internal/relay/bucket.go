package relay

import (
	"time"

	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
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
	offloads  []offloaded
	// What has used up every socket, while no port was to be had.
	exhausted map[demand]struct{}
	// No flow expires before due, nor gives way before dueIfShort.
	due, dueIfShort clock.Instant
	swept           clock.Instant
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
func (r *Relay) end(b *Bucket, id uint32, cause stats.Ending) {
	f := b.flows.at(id)
	if f.offload != 0 {
		r.takeBack(b, f)
	}
	r.remember(b, f, cause)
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
	clear(b.exhausted)
	r.Budget.flows.Add(-1)
}

// Sweep ends the flows that are idle or evicted, and frees what has rested.
func (r *Relay) Sweep(b *Bucket) {
	r.Collect(b)
	now, short := *r.Now, r.Budget.short()
	if now >= b.due || short && now >= b.dueIfShort || b.swept < r.table.evictUntil {
		b.due, b.dueIfShort, b.swept = clock.Never, clock.Never, now
		for id := range b.flows.limit() {
			if f := b.flows.at(id); f.state != unused {
				r.expire(b, id, f, short)
			}
		}
		if b.flows.used == 0 {
			b.flows, b.byClient, b.byReply, b.offloads = slab{}, index{}, index{}, nil
		}
	}
	r.closeEmpty(b)
}

func (r *Relay) expire(b *Bucket, id uint32, f *flow, short bool) {
	now, deadline := *r.Now, r.deadline(f)
	if f.state == live && !f.answered() {
		// Such a flow gives way when room is short. Its silence was its port's rest.
		if short && now >= f.seen+restTime && (f.offload == 0 || r.spend(1)) {
			r.end(b, id, stats.EndUnanswered)
			r.forget(b, id)
			return
		}
		b.dueIfShort = min(b.dueIfShort, f.seen+restTime)
	}
	switch {
	case now < deadline || f.offload != 0 && !r.spend(1):
		b.due = min(b.due, deadline)
	case f.state == live:
		r.end(b, id, r.expiry(f))
	default:
		r.forget(b, id)
	}
}

func (r *Relay) deadline(f *flow) clock.Instant {
	backend := &r.table.Backends[f.slot]
	switch {
	case f.state == resting:
		return f.seen + restTime
	case backend.Service == nil:
		return 0
	case backend.evictOver > 0:
		const turns = 1 << 10
		turn := r.Key.Hash(&f.client, &inet.Addr{}) % turns
		return min(f.seen+backend.Service.idle, backend.evictFrom+time.Duration(uint64(backend.evictOver)/turns*turn))
	}
	return f.seen + backend.Service.idle
}

// Reconcile ends the flows that the Table has no place for: their backend or
// listener has gone, or their client is now denied or pinned elsewhere.
func (r *Relay) Reconcile(b *Bucket) {
	b.due, b.exhausted = 0, nil // timeouts and addresses may have changed
	for id := range b.flows.limit() {
		if f := b.flows.at(id); f.state == live && !r.fits(f) {
			r.end(b, id, stats.EndReconfigured)
		}
	}
}

func (r *Relay) fits(f *flow) bool {
	l := r.listenerOf(f)
	if l == nil || l.Service.filter.rules.Find(&f.client.IP) == spec.Denied {
		return false
	}
	slot, pinned := r.pinned(l.Service, &f.client.IP)
	return !l.Service.repinned || !pinned || slot == f.slot
}

// listenerOf returns nil if the flow's service has lost its listener or backend.
func (r *Relay) listenerOf(f *flow) *Listener {
	l := r.Listeners[f.listener]
	if l == nil || l.Service != r.table.Backends[f.slot].Service {
		return nil
	}
	return l
}
