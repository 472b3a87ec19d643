package relay

import (
	"net/netip"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/journal"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

// refuse drops a client's packet.
func (r *Relay) refuse(l *Listener, p *engine.Packet, why drop.Reason) {
	r.Drops[why] += uint64(p.Count())
	local := l.Destination(p)
	r.Journal.Refuse(&local, p, why)
}

// refuseReply drops a packet that answers no live flow. A flow that is still
// resting tells whom it was for.
func (r *Relay) refuseReply(b *Bucket, s *engine.Socket, p *engine.Packet) {
	r.Drops[drop.UnknownReply] += uint64(p.Count())
	f := b.flowOn(s, &p.Remote, &p.Local)
	if f == nil {
		r.Journal.Refuse(&inet.Addr{}, p, drop.UnknownReply)
		return
	}
	r.Journal.Drop(&f.client, drop.UnknownReply, p.Count())
	if r.Journal.Tracing() {
		r.trace(f, p, &stats.Event{Action: stats.Dropped, Drop: drop.UnknownReply, Down: true})
	}
}

// flowOn returns the live or resting flow between an upstream socket and a
// backend, or nil. b may be nil.
func (b *Bucket) flowOn(s *engine.Socket, backend *inet.Addr, source *inet.IP) *flow {
	key := replyKey{backend: *backend, source: *source, upstream: s.ID & 0xffff}
	if b == nil || b.upstreams[key.upstream] == nil || &b.upstreams[key.upstream].Socket != s {
		return nil
	}
	if id, ok := b.findReply(&key); ok {
		return b.flows.at(id)
	}
	return nil
}

// ClientOn returns the client whose packets leave an upstream socket by path, or nil.
func (b *Bucket) ClientOn(s *engine.Socket, path *engine.Path) *inet.Addr {
	if f := b.flowOn(s, &path.Remote, &path.Local); f != nil {
		return &f.client
	}
	return nil
}

// remember notes the end of a flow.
func (r *Relay) remember(b *Bucket, f *flow, cause stats.Ending) {
	e := journal.Ended{
		Client: f.client, Listen: inet.Addr{IP: f.local, Port: f.port}, Backend: f.backend,
		Up: f.up, Down: f.down, Started: f.started, At: *r.Now, Bucket: b.ID, Choice: f.choice, Cause: cause,
	}
	if s := r.table.Backends[f.slot].Service; s != nil {
		e.Service = s.Name
	}
	r.Journal.End(&e)
	if r.Journal.Tracing() {
		r.trace(f, nil, &stats.Event{Action: stats.Ended, Detail: cause.String()})
	}
}

// expiry says why a live flow has reached its deadline.
func (r *Relay) expiry(f *flow) stats.Ending {
	switch s := r.table.Backends[f.slot].Service; {
	case s == nil:
		return stats.EndReconfigured
	case *r.Now < f.seen+s.idle:
		return stats.EndEvicted
	}
	return stats.EndIdle
}

// desertion says why a flow has left its backend for another of s.
func (r *Relay) desertion(f *flow, s *Service) stats.Ending {
	if r.table.Backends[f.slot].Service == s {
		return stats.EndBackendDown
	}
	return stats.EndReconfigured
}

// trace completes and emits an event of f, and of p unless that is nil.
func (r *Relay) trace(f *flow, p *engine.Packet, e *stats.Event) {
	if !r.Journal.Follows(&f.client) {
		return
	}
	e.Client, e.Listen, e.Backend = f.client.Netip(), netip.AddrPortFrom(f.local.Netip(), f.port), f.backend.Netip()
	if p != nil {
		journal.Carry(e, p.Data, p.Segment)
	}
	r.Journal.Emit(e)
}

// Forecast says what l would do with a client's first packet, and changes nothing.
func (r *Relay) Forecast(l *Listener, client netip.AddrPort) stats.Forecast {
	s, p := l.Service, engine.Packet{Remote: inet.AddrFrom(client)}
	f := stats.Forecast{Service: s.Name}
	unpaced := s.filter
	unpaced.flows.Interval = 0
	if f.Drop = r.admit(&unpaced, &p.Remote.IP); f.Drop != drop.None {
		return f
	}
	c, ok := r.choose(l, &p)
	if !ok {
		f.Drop = drop.NoBackend
		return f
	}
	f.Choice, f.Backend = c.by, r.table.Backends[c.slot].Addr.Netip()
	if s.samePort {
		f.Backend = netip.AddrPortFrom(f.Backend.Addr(), l.Addr.Port)
	}
	f.Varies = client.Port() == 0 && c.by == stats.ByHash && !s.want.HashIP && len(s.Slots) > 1
	return f
}
