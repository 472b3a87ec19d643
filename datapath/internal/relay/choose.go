package relay

import (
	"weir/datapath/internal/engine"
	"weir/datapath/internal/hint"
	"weir/internal/inet"
	"weir/internal/stats"
)

// choice is the backend of a new flow.
type choice struct {
	slot      uint32
	cidLength uint8 // of the connection ID that led there
	by        stats.Choice
}

// choose goes by a pin, then by a hint in the flow's first datagram, then by
// the pool.
func (r *Relay) choose(l *Listener, p *engine.Packet) (choice, bool) {
	s := l.Service
	c, ok := r.byHint(l, &p.Remote.IP, p.Data[:min(p.Segment, len(p.Data))])
	c.by = stats.ByHint
	if slot, pinned := r.pinned(s, &p.Remote.IP); pinned {
		c.slot, c.by, ok = slot, stats.ByPin, true
	}
	if ok {
		return c, true
	}
	backend, ok := s.pool.Pick(p.Remote.Netip())
	if !ok || r.table.Backends[s.Slots[backend]].down {
		return choice{}, false
	}
	return choice{slot: s.Slots[backend]}, true
}

func (r *Relay) pinned(s *Service, client *inet.IP) (slot uint32, ok bool) {
	p := s.pins.Find(client)
	return p.slot, p.set && r.table.Backends[p.slot].reachable()
}

func (r *Relay) byHint(l *Listener, client *inet.IP, d []byte) (c choice, ok bool) {
	switch s := l.Service; s.protocol {
	case wireGuard:
		c.slot, ok = r.recall(s, hint.WireGuardReceiver(d))
	case quic:
		c, ok = r.byCID(s, d)
	case ipsec:
		spis, first := hint.IKESPIs(d, l.Addr.Port)
		if c.slot, ok = r.recall(s, spis); !ok {
			c.slot, ok = r.find(s, s.addressID(client))
			ok = ok && (!first || r.table.Backends[c.slot].open)
		}
	}
	return c, ok
}

func (r *Relay) byCID(s *Service, d []byte) (c choice, ok bool) {
	cid, long := hint.QUICDestination(d)
	if c.slot, ok = s.servers[string(s.lb.ServerID(cid, &r.decoding))]; ok {
		// A client's first ID is random, and may name a closed backend by chance.
		b := &r.table.Backends[c.slot]
		return c, b.open || !long && b.reachable()
	}
	for n := len(cid); n >= hint.MinCID && (!long || n == len(cid)); n-- {
		if !s.hints.HasLength(n) {
			continue
		}
		if c.slot, ok = r.recall(s, cid[:n]); ok {
			return choice{slot: c.slot, cidLength: uint8(n)}, true
		}
	}
	return choice{}, false
}

// addressID is the hint that joins the flows of one IPsec client. The extra
// byte tells an address from a pair of SPIs.
func (s *Service) addressID(client *inet.IP) hint.ID {
	var b [len(client) + 1]byte
	copy(b[:], client[:])
	return s.scope.ID(b[:])
}

func (r *Relay) recall(s *Service, identifier []byte) (slot uint32, ok bool) {
	if identifier == nil {
		return 0, false
	}
	return r.find(s, s.scope.ID(identifier))
}

func (r *Relay) find(s *Service, id hint.ID) (uint32, bool) {
	slot, ok := s.hints.Find(*r.Now, id)
	return uint32(slot), ok && r.serves(s, slot)
}

// serves checks a slot from a hint, which may be older or newer than the Table.
func (r *Relay) serves(s *Service, slot uint16) bool {
	return int(slot) < len(r.table.Backends) && r.table.Backends[slot].Service == s && r.table.Backends[slot].reachable()
}
