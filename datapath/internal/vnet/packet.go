package vnet

import "weir/internal/inet"

// Trim returns the IP packet at the start of b, without any padding, or nil if
// there is no whole one. The package's other functions take only what Trim or
// a Splitter returned.
//
// It refuses an IPv6 packet with an IPv4-mapped address. As an inet.IP that
// would pass for the IPv4 address, and so slip through the allowed-source check.
func Trim(b []byte) []byte {
	if len(b) < ip4Size {
		return nil
	}
	switch b[0] >> 4 {
	case 4:
		if n, head := int(get16(b, ip4Length)), ip4HeaderLen(b); head >= ip4Size && head <= n && n <= len(b) {
			return b[:n]
		}
	case 6:
		n := ip6Size + int(get16(b, ip6Length))
		if n <= len(b) && !(*inet.IP)(b[ip6Source:]).Is4() && !(*inet.IP)(b[ip6Dest:]).Is4() {
			return b[:n]
		}
	}
	return nil
}

// Source returns the packet's source address.
func Source(packet []byte) inet.IP {
	if is4(packet) {
		return inet.IPv4([4]byte(packet[ip4Source:]))
	}
	return inet.IP(packet[ip6Source:])
}

// Destination returns the packet's destination address.
func Destination(packet []byte) inet.IP {
	if is4(packet) {
		return inet.IPv4([4]byte(packet[ip4Dest:]))
	}
	return inet.IP(packet[ip6Dest:])
}

// The ECN codepoints (RFC 3168): the low two bits of a TOS or traffic class.
const (
	NotECT = 0
	ECT1   = 1
	ECT0   = 2
	CE     = 3
)

// ECN returns the packet's ECN codepoint.
func ECN(packet []byte) uint8 {
	if is4(packet) {
		return packet[1] & CE
	}
	return packet[1] >> 4 & CE
}

// SetCE marks a packet as having met congestion, unless it is not ECN-capable.
// The IPv4 checksum is adjusted (RFC 1624), so a wrong one stays wrong.
func SetCE(packet []byte) {
	switch ecn := ECN(packet); {
	case ecn == NotECT || ecn == CE:
	case is4(packet):
		packet[1] |= CE
		put16(packet, ip4Checksum, ^fold(uint32(^get16(packet, ip4Checksum))+uint32(CE-ecn)))
	default:
		packet[1] |= CE << 4
	}
}
