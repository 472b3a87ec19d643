package relay

import (
	"weir/datapath/internal/clock"
	"weir/datapath/internal/engine"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Config is what a Relay needs of its worker and node.
type Config struct {
	Engine engine.Engine
	Now    *clock.Instant
	Drops  *drop.Counts
	Key    inet.Key
	Budget *Budget
	Socket engine.SocketOptions
}

// Relay is one worker's relay.
type Relay struct {
	Config
	Listeners [spec.MaxListeners]*Listener // by ID
	Backends  []BackendCounts              // by slot

	out       *engine.Outbox
	table     *Table
	closing   []*upstream
	bindAfter clock.Instant
}

// BackendCounts is one worker's share of a backend's counters. A flow may start
// on one worker and end on another, so only the sum of Flows has a meaning.
type BackendCounts struct {
	Flows    int
	Up, Down stats.Traffic
}

// New makes a relay with no services.
func New(c Config) *Relay { return &Relay{Config: c, out: c.Engine.Outbox(), table: &Table{}} }

// SetTable replaces the services. Every bucket then needs Reconcile before the
// next SetTable.
func (r *Relay) SetTable(t *Table) {
	r.Backends = append(r.Backends, make([]BackendCounts, len(t.Backends)-len(r.Backends))...)
	for slot, old := range r.table.Backends {
		if old.Service == nil {
			r.Backends[slot] = BackendCounts{}
		}
	}
	r.table = t
}

// Destination is the address to which p was sent.
func (l *Listener) Destination(p *engine.Packet) inet.Addr {
	if p.Local.IsZero() {
		return l.Addr
	}
	return inet.Addr{IP: p.Local, Port: l.Addr.Port}
}

// FromClient relays a packet that came to l. Its flow's hash belongs to b.
func (r *Relay) FromClient(b *Bucket, l *Listener, hash uint64, p *engine.Packet) {
	local, packets := l.Destination(p), p.Count()
	id, ok := b.findClient(hash, &p.Remote, &local)
	if ok && r.table.Backends[b.flows.at(id).slot].Service != l.Service {
		r.end(b, id)
		ok = false
	}
	if !ok {
		var why drop.Reason
		if id, why = r.start(b, l, hash, p); why != drop.None {
			r.Drops[why] += uint64(packets)
			return
		}
	}
	f := b.flows.at(id)
	f.seen, f.listener = *r.Now, uint16(l.ID)
	f.up.Count(packets, len(p.Data))
	r.Backends[f.slot].Up.Count(packets, len(p.Data))
	path := engine.Path{Remote: f.backend, Local: f.source, TOS: p.TOS}
	r.out.Send(&b.upstreams[f.upstream].Socket, &path, p.Data, p.Segment)
}

func (r *Relay) start(b *Bucket, l *Listener, hash uint64, p *engine.Packet) (id uint32, why drop.Reason) {
	backend, ok := l.Service.pool.Pick(p.Remote.Netip())
	if !ok {
		return 0, drop.NoBackend
	}
	if !r.Budget.takeFlow() {
		return 0, drop.FlowTableFull
	}
	slot := l.Service.Slots[backend]
	key, ok := r.place(b, slot, &p.Remote)
	if !ok {
		r.Budget.flows.Add(-1)
		return 0, drop.PortsExhausted
	}
	id = b.flows.take()
	*b.flows.at(id) = flow{
		client: p.Remote, local: l.Destination(p).IP, port: l.Addr.Port, replyKey: key,
		state: live, slot: slot, started: *r.Now,
	}
	b.byClient.add(uint32(hash>>32), id)
	b.byReply.add(key.hash(), id)
	b.upstreams[key.upstream].flows++
	b.Live++
	b.due = min(b.due, *r.Now+l.Service.idle)
	r.Backends[slot].Flows++
	return id, drop.None
}

// FromBackend relays a packet that came to an upstream socket of b, which is
// nil if the bucket has left since that socket began to close.
func (r *Relay) FromBackend(b *Bucket, s *engine.Socket, p *engine.Packet) {
	packets := p.Count()
	f, l := r.answered(b, s, p)
	if l == nil {
		r.Drops[drop.UnknownReply] += uint64(packets)
		return
	}
	f.seen = *r.Now
	f.down.Count(packets, len(p.Data))
	r.Backends[f.slot].Down.Count(packets, len(p.Data))
	path := engine.Path{Remote: f.client, TOS: p.TOS}
	if l.Addr.IP.IsZero() {
		path.Local = f.local
	}
	r.out.Send(l.Socket, &path, p.Data, p.Segment)
}

// answered finds the flow that p answers, and the listener that takes it on.
func (r *Relay) answered(b *Bucket, s *engine.Socket, p *engine.Packet) (*flow, *Listener) {
	if b == nil {
		return nil, nil
	}
	key := replyKey{backend: p.Remote, source: p.Local, upstream: s.ID & 0xffff}
	u := b.upstreams[key.upstream]
	if u == nil || &u.Socket != s {
		return nil, nil
	}
	u.heard = true
	id, ok := b.findReply(&key)
	if !ok || b.flows.at(id).state != live {
		return nil, nil
	}
	f := b.flows.at(id)
	return f, r.listenerOf(f)
}
