package relay

import (
	"net/netip"

	"weir/internal/stats"
)

// matching calls visit for each live flow of b that the filter selects.
func (r *Relay) matching(b *Bucket, filter *stats.FlowFilter, visit func(id uint32, f *flow, s *Service)) {
	for id := range b.flows.limit() {
		f := b.flows.at(id)
		if f.state != live {
			continue
		}
		s := r.table.Backends[f.slot].Service
		if s != nil && (filter.Service == "" || filter.Service == s.Name) &&
			(filter.Port == 0 || filter.Port == f.client.Port) &&
			(!filter.Client.IsValid() || filter.Client.Contains(f.client.IP.Netip())) {
			visit(id, f, s)
		}
	}
}

// List appends the selected flows of b to into.
func (r *Relay) List(b *Bucket, filter *stats.FlowFilter, worker int, into []stats.Flow) []stats.Flow {
	r.Collect(b)
	r.matching(b, filter, func(_ uint32, f *flow, s *Service) {
		u := b.upstreams[f.upstream]
		source := f.source.Netip()
		if !u.sourced {
			source = unspecified(u.is4)
		}
		into = append(into, stats.Flow{
			Service: s.Name, Client: f.client.Netip(), Listen: netip.AddrPortFrom(f.local.Netip(), f.port),
			Upstream: netip.AddrPortFrom(source, u.port), Backend: f.backend.Netip(),
			Bucket: int(b.ID), Worker: worker, Age: *r.Now - f.started, Idle: *r.Now - f.seen,
			Up: f.up, Down: f.down, Offloaded: f.offload != 0, Choice: f.choice,
			Proven: f.seen-f.started >= provenAge && f.up.Packets+f.down.Packets >= provenPackets,
		})
	})
	return into
}

// Kill ends the selected flows of b, and returns their number.
func (r *Relay) Kill(b *Bucket, filter *stats.FlowFilter) (n int) {
	r.matching(b, filter, func(id uint32, _ *flow, _ *Service) {
		r.end(b, id, stats.EndKilled)
		n++
	})
	return n
}

// KillBlocked ends the flows of b whose clients are in Blocks, and returns
// their number.
func (r *Relay) KillBlocked(b *Bucket) (n int) {
	r.matching(b, &stats.FlowFilter{}, func(id uint32, f *flow, _ *Service) {
		if r.Blocks.Find(&f.client.IP) {
			r.end(b, id, stats.EndBlocked)
			n++
		}
	})
	return n
}
