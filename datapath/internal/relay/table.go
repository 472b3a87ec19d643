// Package relay carries UDP flows between clients and backends.
//
// A Relay is one worker's. The flows are in Buckets, which move between
// workers, and every worker reads the same Table.
package relay

import (
	"net/netip"
	"time"

	"weir/datapath/internal/engine"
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
}

// Service is a spec.Service as the packet path wants it.
type Service struct {
	Name  string
	Slots []uint32 // of the backends, in the order of Pool

	pool      Pool
	idle      time.Duration
	sources   [2][]inet.IP // IPv4, IPv6
	fragments engine.Fragments
}

// Backend is one server of one service.
type Backend struct {
	Service *Service // nil once the backend is gone
	Addr    inet.Addr
}

// Listener is a worker's socket on one address of a service.
type Listener struct {
	*engine.Socket
	Addr    inet.Addr // the IP is zero for a wildcard
	Service *Service
}

// Next returns the Table that follows t. pools matches services.
func (t *Table) Next(services []spec.Service, pools []Pool) *Table {
	type name struct {
		service string
		addr    inet.Addr
	}
	slots, free := map[name]uint32{}, []uint32(nil)
	for slot, b := range t.Backends {
		if b.Service == nil {
			free = append(free, uint32(slot))
		} else {
			slots[name{b.Service.Name, b.Addr}] = uint32(slot)
		}
	}
	next := &Table{Backends: make([]Backend, len(t.Backends))}
	for i, want := range services {
		s := newService(want, pools[i])
		for _, b := range want.Backends {
			addr := inet.AddrFrom(b.Address)
			slot, known := slots[name{s.Name, addr}]
			switch {
			case known:
			case len(free) > 0:
				slot, free = free[0], free[1:]
			default:
				slot = uint32(len(next.Backends))
				next.Backends = append(next.Backends, Backend{})
			}
			next.Backends[slot] = Backend{Service: s, Addr: addr}
			s.Slots = append(s.Slots, slot)
		}
		next.Services = append(next.Services, s)
	}
	return next
}

func newService(want spec.Service, pool Pool) *Service {
	s := &Service{Name: want.Name, pool: pool, idle: want.IdleTimeout}
	for _, a := range want.UpstreamAddresses {
		ip := inet.IPFrom(a)
		s.sources[family(&ip)] = append(s.sources[family(&ip)], ip)
	}
	return s
}

func family(ip *inet.IP) int {
	if ip.Is4() {
		return 0
	}
	return 1
}
