// Package inet has the packet path's addresses and the hash that puts a flow
// in a bucket. Unlike net/netip's, its types hold no pointer, so the garbage
// collector skips tables of them and they can be copied as bytes.
package inet

import (
	"encoding/binary"
	"net/netip"
)

// IP is an IPv6 address, or an IPv4 address in its mapped form.
// The zero value means no address.
type IP [16]byte

// IPFrom converts a, dropping its zone.
func IPFrom(a netip.Addr) IP { return a.As16() }

// IPv4 returns the mapped form of a.
func IPv4(a [4]byte) IP {
	return IP{10: 0xff, 11: 0xff, 12: a[0], 13: a[1], 14: a[2], 15: a[3]}
}

// Is4 reports whether ip is an IPv4 address.
func (ip *IP) Is4() bool {
	return binary.LittleEndian.Uint64(ip[:8]) == 0 && binary.BigEndian.Uint32(ip[8:]) == 0xffff
}

// IsZero reports whether ip is the zero value.
func (ip *IP) IsZero() bool { return *ip == IP{} }

// Netip converts ip; the zero IP gives the zero netip.Addr.
func (ip *IP) Netip() netip.Addr {
	if ip.IsZero() {
		return netip.Addr{}
	}
	return netip.AddrFrom16(*ip).Unmap()
}

// Addr is one end of a UDP flow.
type Addr struct {
	IP   IP
	Port uint16
	_    uint16
	Zone uint32 // the interface index of a link-local IPv6 address
}

// AddrFrom converts a, dropping its zone.
func AddrFrom(a netip.AddrPort) Addr { return Addr{IP: IPFrom(a.Addr()), Port: a.Port()} }

// Netip converts a, dropping its zone.
func (a *Addr) Netip() netip.AddrPort { return netip.AddrPortFrom(a.IP.Netip(), a.Port) }
