package spec

import (
	"net/netip"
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
}

// Backend is one server of a pool.
type Backend struct {
	Address netip.AddrPort
	Weight  int
}
