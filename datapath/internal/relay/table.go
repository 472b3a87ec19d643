// Package relay carries UDP flows between clients and backends.
//
// A Relay is one worker's. The flows are in Buckets, which move between
// workers, and every worker reads the same Table.
package relay

import (
	"net/netip"
	"slices"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/hint"
	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Pool chooses the backend of a new flow.
type Pool interface {
	Pick(client netip.AddrPort) (backend int, ok bool)
}

// Table is the set of services. It never changes once a worker has it.
type Table struct {
	Services []*Service
	// Backends is indexed by slot. A backend keeps its slot from one Table to
	// the next, and a slot is used again only after its flows have ended.
	Backends []Backend
	// Unsettled means that some flows may not fit this Table as they did the
	// last, so that every bucket needs Reconcile.
	Unsettled bool

	evictUntil clock.Instant // the end of the last eviction
	// What workers write to. Each is made for the first service that needs it,
	// and then goes from Table to Table.
	hints   [protocols]*hint.Table
	limiter *limiter
}

// Backend is one server of one service.
type Backend struct {
	Service *Service // nil once the backend is gone
	Addr    inet.Addr
	// Generation changes when the kernel must give the slot's flows back.
	Generation uint32

	down, open           bool
	named                bool // by a QUIC-LB server ID
	evictFrom, evictOver time.Duration
}

// reachable reports whether a hint or a pin may lead a new flow to b.
func (b *Backend) reachable() bool { return !b.down && b.evictOver == 0 }

// Listener is a worker's socket on one address of a service.
type Listener struct {
	*engine.Socket
	Addr    inet.Addr // the IP is zero for a wildcard
	Service *Service
}

// Change is what the next Table is made of.
type Change struct {
	Services []spec.Service
	Pools    []Pool // one for each service
	Key      inet.Key
	MaxFlows int
	Now      clock.Instant
}

// Next returns the Table that follows t.
func (t *Table) Next(c Change) *Table {
	next := &Table{Backends: make([]Backend, len(t.Backends)), hints: t.hints, limiter: t.limiter}
	var free []uint32
	for slot, b := range t.Backends {
		next.Backends[slot].Generation = b.Generation
		if b.Service == nil {
			free = append(free, uint32(slot))
		}
	}
	before := map[string]*Service{}
	for _, s := range t.Services {
		before[s.Name] = s
	}
	for i := range c.Services {
		old := before[c.Services[i].Name]
		s := next.newService(&c, i, old)
		slots := old.slotsByAddress()
		for _, want := range s.want.Effective() {
			slot, known := slots[want.Address]
			switch {
			case known:
			case len(free) > 0:
				slot, free = free[0], free[1:]
			default:
				slot = uint32(len(next.Backends))
				next.Backends = append(next.Backends, Backend{})
			}
			next.Backends[slot].set(s, want, c.Now)
			s.Slots = append(s.Slots, slot)
		}
		s.indexBackends()
		next.Services = append(next.Services, s)
	}
	next.follow(t)
	return next
}

func (b *Backend) set(s *Service, want spec.Backend, now clock.Instant) {
	b.Service, b.Addr = s, inet.AddrFrom(want.Address)
	b.down, b.open, b.named = want.Down, want.Open(), want.ServerID != ""
	if want.Evict > 0 {
		b.evictFrom, b.evictOver = now, want.Evict
	}
}

// follow works out what the step from old means for the flows that exist.
func (t *Table) follow(old *Table) {
	for slot := range t.Backends {
		b := &t.Backends[slot]
		if slot < len(old.Backends) && old.Backends[slot].Service != nil {
			was := &old.Backends[slot]
			if b.Service == nil || b.Service.recall || b.down && !was.down {
				b.Generation++
			}
			t.Unsettled = t.Unsettled || b.Service == nil || b.Service.unsettled
			if b.evictOver > 0 && was.evictOver > 0 {
				b.evictFrom = was.evictFrom
			}
		}
		t.evictUntil = max(t.evictUntil, b.evictFrom+b.evictOver)
	}
}

// Service is a spec.Service as the packet path wants it.
type Service struct {
	Name      string
	Slots     []uint32 // of the backends, in the order of Pool
	Fragments engine.Fragments

	// plain means that nothing need be done for a packet but to send it on.
	plain    bool
	protocol protocol
	idle     time.Duration
	pool     Pool
	sources  [2][]inet.IP // IPv4, IPv6
	samePort bool         // a flow goes to the backend's port of the number it came to
	pins     *inet.Prefixes[pin]
	filter   filter

	hints   *hint.Table
	scope   hint.Scope
	lb      hint.QUICLB
	servers map[string]uint32 // slots, by QUIC-LB server ID

	want spec.Service
	// How it differs from the last Table's.
	recall    bool // the kernel would forward its flows wrongly
	repinned  bool
	unsettled bool
}

type pin struct {
	slot uint32
	set  bool
}

func (t *Table) newService(c *Change, i int, old *Service) *Service {
	want := c.Services[i]
	s := &Service{
		Name: want.Name, protocol: protocolOf[want.Protocol], idle: want.IdleTimeout, pool: c.Pools[i],
		scope: hint.NewScope(c.Key, want.Name), lb: hint.NewQUICLB(want.QUICLB), want: want.Clone(),
	}
	for _, a := range want.UpstreamAddresses {
		ip := inet.IPFrom(a)
		s.sources[family(&ip)] = append(s.sources[family(&ip)], ip)
	}
	s.Fragments = fragmentsOf[s.protocol]
	s.samePort = s.protocol == ipsec && slices.ContainsFunc(want.Listen, func(a netip.AddrPort) bool { return a.Port() != want.Listen[0].Port() })
	if s.protocol.hinted() && t.hints[s.protocol] == nil {
		t.hints[s.protocol] = hint.NewTable(c.MaxFlows)
	}
	s.hints = t.hints[s.protocol]

	sameFilter := old != nil && old.want.Filter.Equal(&want.Filter)
	if sameFilter {
		s.filter = old.filter
	} else {
		s.filter = t.newFilter(&want.Filter, s.scope)
	}
	s.plain = s.protocol == opaque && want.Proxy == spec.ProxyOff && s.filter.packets.Interval == 0
	if old != nil {
		s.recall = s.protocol != old.protocol || want.Proxy != old.want.Proxy
		s.repinned = !slices.Equal(want.Pins, old.want.Pins)
		s.unsettled = s.repinned || !sameFilter || s.idle != old.idle || !slices.Equal(want.Listen, old.want.Listen) ||
			!slices.Equal(want.UpstreamAddresses, old.want.UpstreamAddresses)
	}
	return s
}

func (s *Service) slotsByAddress() map[netip.AddrPort]uint32 {
	if s == nil {
		return nil
	}
	slots := make(map[netip.AddrPort]uint32, len(s.Slots))
	for i, slot := range s.Slots {
		slots[s.want.Backends[i].Address] = slot
	}
	return slots
}

// indexBackends makes what leads to a slot, once the slots are known.
func (s *Service) indexBackends() {
	s.servers = map[string]uint32{}
	for i, b := range s.want.Backends {
		if b.ServerID != "" {
			s.servers[b.ServerID] = s.Slots[i]
		}
	}
	slots, pins := s.slotsByAddress(), map[netip.Prefix]pin{}
	for _, p := range s.want.Pins {
		if slot, known := slots[p.Backend]; known {
			pins[p.Clients.Masked()] = pin{slot, true}
		}
	}
	s.pins = inet.NewPrefixes(pins)
}

func family(ip *inet.IP) int {
	if ip.Is4() {
		return 0
	}
	return 1
}
