package relay

import (
	"weir/datapath/internal/engine"
	"weir/datapath/internal/hint"
	"weir/datapath/internal/journal"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Config is what a Relay needs of its worker and node.
type Config struct {
	Engine    engine.Engine
	Now       *clock.Instant
	Drops     *drop.Counts
	Key       inet.Key
	Budget    *Budget
	Socket    engine.SocketOptions
	Offloader Offloader // nil: none
	Journal   *journal.Journal
}

// Relay is one worker's relay.
type Relay struct {
	Config
	Listeners [spec.MaxListeners]*Listener // by ID
	Backends  []BackendCounts              // by slot
	// Blocks refuses new flows. Whoever adds to it must call KillBlocked.
	Blocks *inet.Prefixes[bool]

	out       *engine.Outbox
	table     *Table
	closing   []*upstream
	bindAfter clock.Instant
	proxied   []byte // datagrams with their PROXY headers, until they are sent
	decoding  hint.Scratch
	offloading
}

// BackendCounts is one worker's share of a backend's counters. A flow may start
// on one worker and end on another, so only the sum of Flows has a meaning.
type BackendCounts struct {
	Flows    int
	Up, Down stats.Traffic
}

// New makes a relay with no services.
func New(c Config) *Relay { return &Relay{Config: c, out: c.Engine.Outbox(), table: &Table{}} }

// SetTable replaces the services. If t is Unsettled, every bucket then needs
// Reconcile before the next SetTable.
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
	s, local, packets := l.Service, l.Destination(p), p.Count()
	if !s.plain && !s.filter.allows(*r.Now, &p.Remote.IP, packets) {
		r.refuse(l, p, drop.RateLimited)
		return
	}
	id, found := b.findClient(hash, &p.Remote, &local)
	if !found || !r.table.Backends[b.flows.at(id).slot].keeps(s) {
		var why drop.Reason
		if id, why = r.start(b, l, hash, p); why != drop.None {
			r.refuse(l, p, why)
			return
		}
	}
	f := b.flows.at(id)
	f.seen, f.listener = *r.Now, uint16(l.ID)
	f.up.Count(packets, len(p.Data))
	r.Backends[f.slot].Up.Count(packets, len(p.Data))
	if r.Journal.Tracing() {
		r.trace(f, p, &stats.Event{Action: stats.Forwarded})
	}
	socket, path := &b.upstreams[f.upstream].Socket, engine.Path{Remote: f.backend, Local: f.source, TOS: p.TOS}
	if !s.plain {
		r.readClient(b, s, f, p)
	}
	if s.plain || s.want.Proxy == spec.ProxyOff {
		r.out.Send(socket, &path, p.Data, p.Segment)
	} else {
		r.sendProxied(s.want.Proxy, f, socket, &path, p)
	}
	if f.seen >= f.offerAt {
		r.offer(b, id, lastDatagram(p))
	}
}

// keeps reports whether a flow that s has on b may stay there.
func (b *Backend) keeps(s *Service) bool { return b.Service == s && !b.down }

// start makes a flow. One that the client has on a dead backend ends only if
// there is another to go to, as its own may yet come back.
func (r *Relay) start(b *Bucket, l *Listener, hash uint64, p *engine.Packet) (id uint32, why drop.Reason) {
	s, local := l.Service, l.Destination(p)
	if why := r.admit(&s.filter, &p.Remote.IP); why != drop.None {
		return 0, why
	}
	c, ok := r.choose(l, p)
	if !ok {
		return 0, drop.NoBackend
	}
	if old, found := b.findClient(hash, &p.Remote, &local); found {
		r.end(b, old, r.desertion(b.flows.at(old), s))
	}
	if !r.Budget.takeFlow() {
		return 0, drop.FlowTableFull
	}
	key, ok := r.place(b, c.slot, &p.Remote, local.Port)
	if !ok {
		r.Budget.flows.Add(-1)
		return 0, drop.PortsExhausted
	}
	id = b.flows.take()
	*b.flows.at(id) = flow{
		client: p.Remote, local: local.IP, port: local.Port, replyKey: key,
		state: live, slot: c.slot, choice: c.by, cidLength: c.cidLength, started: *r.Now, offerAt: *r.Now + provenAge,
	}
	b.byClient.add(uint32(hash>>32), id)
	b.byReply.add(key.hash(), id)
	b.upstreams[key.upstream].flows++
	b.Live++
	b.due = min(b.due, *r.Now+s.idle)
	b.dueIfShort = min(b.dueIfShort, *r.Now+restTime)
	r.Backends[c.slot].Flows++
	if r.Journal.Tracing() {
		r.trace(b.flows.at(id), nil, &stats.Event{Action: stats.Started, Detail: c.by.String()})
	}
	return id, drop.None
}

// FromBackend relays a packet that came to an upstream socket of b, which is
// nil if the bucket has left since that socket began to close.
func (r *Relay) FromBackend(b *Bucket, s *engine.Socket, p *engine.Packet) {
	packets := p.Count()
	id, l := r.answered(b, s, p)
	if l == nil {
		r.refuseReply(b, s, p)
		return
	}
	f := b.flows.at(id)
	complete := !l.Service.plain && r.readBackend(l.Service, f, p)
	f.seen = *r.Now
	f.down.Count(packets, len(p.Data))
	r.Backends[f.slot].Down.Count(packets, len(p.Data))
	if r.Journal.Tracing() {
		r.trace(f, p, &stats.Event{Action: stats.Forwarded, Down: true})
	}
	path := engine.Path{Remote: f.client, TOS: p.TOS}
	if l.Addr.IP.IsZero() {
		path.Local = f.local
	}
	r.out.Send(l.Socket, &path, p.Data, p.Segment)
	if complete { // no late reply can follow, so the port needs no rest
		r.end(b, id, stats.EndAnswered)
		r.forget(b, id)
	} else if f.seen >= f.offerAt {
		r.offer(b, id, nil)
	}
}

// answered finds the flow that p answers, and the listener that takes it on.
func (r *Relay) answered(b *Bucket, s *engine.Socket, p *engine.Packet) (uint32, *Listener) {
	if b == nil {
		return 0, nil
	}
	key := replyKey{backend: p.Remote, source: p.Local, upstream: s.ID & 0xffff}
	u := b.upstreams[key.upstream]
	if u == nil || &u.Socket != s {
		return 0, nil
	}
	u.heard = true
	id, ok := b.findReply(&key)
	if !ok || b.flows.at(id).state != live {
		return 0, nil
	}
	return id, r.listenerOf(b.flows.at(id))
}
