package vnet

import "net/netip"

// MaxUnreachable is the most that Unreachable writes (RFC 4443, section 2.4).
const MaxUnreachable = 1280

const (
	maxUnreachable4 = 576 // RFC 1812, section 4.3.2.3
	icmpSize        = 8
	icmpChecksum    = 2
	replyHopLimit   = 64
)

// Unreachable writes the ICMP "host unreachable" or ICMPv6 "address
// unreachable" for a packet to dst, which has room for MaxUnreachable bytes,
// and returns its length. It returns 0 for a packet that must not be answered
// (RFC 1122, section 3.2.2; RFC 4443, section 2.4). Limiting the rate is left
// to the caller.
//
// The reply comes from the packet's destination: the kernel would drop a
// packet read from a TUN that had one of the host's own addresses as its source.
func Unreachable(dst, packet []byte) int {
	if !answerable(packet) {
		return 0
	}
	if is4(packet) {
		return unreachable4(dst, packet)
	}
	return unreachable6(dst, packet)
}

func unreachable4(dst, packet []byte) int {
	const head = ip4Size + icmpSize
	n := head + copy(dst[head:maxUnreachable4], packet)
	// DF makes the zero ID legal (RFC 6864).
	*(*[head]byte)(dst) = [head]byte{
		0: 0x45, 1: 0xc0, ip4Fragment: ip4DontFragment >> 8, 8: replyHopLimit, ip4Protocol: protoICMP,
		ip4Size: 3, ip4Size + 1: 1,
	}
	copy(dst[ip4Source:ip4Dest], packet[ip4Dest:])
	copy(dst[ip4Dest:ip4Size], packet[ip4Source:])
	setLength(dst, n)
	put16(dst, ip4Size+icmpChecksum, ^fold(sum(dst[ip4Size:n])))
	return n
}

func unreachable6(dst, packet []byte) int {
	const head = ip6Size + icmpSize
	n := head + copy(dst[head:MaxUnreachable], packet)
	*(*[head]byte)(dst) = [head]byte{0: 0x60, ip6Next: protoICMP6, 7: replyHopLimit, ip6Size: 1, ip6Size + 1: 3}
	copy(dst[ip6Source:ip6Dest], packet[ip6Dest:])
	copy(dst[ip6Dest:ip6Size], packet[ip6Source:])
	setLength(dst, n)
	put16(dst, ip6Size+icmpChecksum, ^fold(pseudoSum(dst, protoICMP6, n-ip6Size)+sum(dst[ip6Size:n])))
	return n
}

func answerable(packet []byte) bool {
	source, dest := Source(packet), Destination(packet)
	if !isHost(source.Netip()) || !isHost(dest.Netip()) {
		return false
	}
	t, ok := findTransport(packet)
	if !ok || t.later {
		return false
	}
	icmp := packet[t.offset:]
	switch {
	case is4(packet) && t.protocol == protoICMP:
		// Echo, router discovery, timestamp, information and address mask.
		return len(icmp) > 0 && (icmp[0] == 0 || 8 <= icmp[0] && icmp[0] <= 10 || 13 <= icmp[0] && icmp[0] <= 18)
	case !is4(packet) && t.protocol == protoICMP6:
		const firstInformational, redirect = 128, 137
		return len(icmp) > 0 && icmp[0] >= firstInformational && icmp[0] != redirect
	}
	return true
}

// isHost reports whether a names a single host.
func isHost(a netip.Addr) bool {
	if a.Is4() {
		first := a.As4()[0]
		return first != 0 && first != 127 && first < 224
	}
	return a.IsValid() && !a.IsMulticast() && !a.IsLoopback()
}
