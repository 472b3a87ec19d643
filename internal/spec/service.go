package spec

import (
	"net/netip"
	"slices"
	"time"
)

// Protocol names what a service carries.
type Protocol string

// The protocols.
const (
	UDP       Protocol = "udp"
	DNS       Protocol = "dns"
	QUIC      Protocol = "quic"
	WireGuard Protocol = "wireguard"
	IPsec     Protocol = "ipsec"
	STUN      Protocol = "stun"
)

// Service is a set of addresses whose flows are relayed to a pool of backends.
type Service struct {
	Name string
	// Listen has one entry for each socket: 0.0.0.0 takes IPv4 only and ::
	// takes IPv6 only. No address is IPv4-mapped or has a zone.
	Listen            []netip.AddrPort
	Protocol          Protocol
	Backends          []Backend
	IdleTimeout       time.Duration
	UpstreamAddresses []netip.Addr // empty: the route's source address
	HashIP            bool         // choose by the client's address alone
	Seed              string       // nodes with equal seeds and backends choose alike
	// FailOpen makes a service with no backend left for new flows treat those
	// that are Down, and not Closed, as up. Otherwise it drops.
	FailOpen bool
	Pins     []Pin
	Proxy    Proxy
	QUICLB   []QUICLB
	Filter   Filter

	Health          Probe
	ResolveInterval time.Duration // between lookups of the backends that are names
}

// Backend is one server of a pool.
type Backend struct {
	Address netip.AddrPort
	Weight  int
	// Host is the DNS name that the backend was given by, if any. Until that is
	// resolved, Address has only a port.
	Host   string
	Backup bool // gets new clients only while no other backend can
	// ServerID is what the backend puts in its connection IDs under QUIC-LB, as
	// raw bytes.
	ServerID string

	// Down makes its flows leave on their next packet, if they have anywhere to go.
	Down bool
	// Closed keeps new clients away. Its flows stay, and clients that move
	// still find it.
	Closed bool
	// Evict, if positive, closes it to every new flow and ends those it has,
	// evenly over this time from when it was first set.
	Evict time.Duration
}

// Open reports whether b takes new clients.
func (b Backend) Open() bool { return b.Weight > 0 && !b.Down && !b.Closed && b.Evict <= 0 }

// Clone returns a copy of s whose backends and pins may be changed.
func (s Service) Clone() Service {
	s.Backends, s.Pins = slices.Clone(s.Backends), slices.Clone(s.Pins)
	return s
}

// Effective returns the backends of s as FailOpen leaves them.
func (s Service) Effective() []Backend {
	if !s.FailOpen || slices.ContainsFunc(s.Backends, Backend.Open) {
		return s.Backends
	}
	backends := slices.Clone(s.Backends)
	for i := range backends {
		backends[i].Down = backends[i].Down && backends[i].Closed
	}
	return backends
}

// A Pin sends clients to one backend, even a Closed one, unless it is Down,
// being evicted or not in the service. The longest prefix wins.
type Pin struct {
	Clients netip.Prefix
	Backend netip.AddrPort
}

// Proxy says which of a flow's datagrams carry a PROXY protocol header.
type Proxy string

// The choices.
const (
	ProxyOff   Proxy = ""
	ProxyEvery Proxy = "every"
	ProxyFirst Proxy = "first"
)

// QUICLB is one configuration of draft-ietf-quic-load-balancers-21.
type QUICLB struct {
	ID                          int // 0 to 6
	ServerIDLength, NonceLength int
	Key                         string // 16 raw bytes; empty: server IDs are in clear
}
