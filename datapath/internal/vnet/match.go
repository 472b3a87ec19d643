package vnet

import "bytes"

// The rules for joining a train. They let a packet in only if splitting the
// train would give that packet back. head and packet have both passed flowHash.

// plainTransport is findTransport for a packet that has passed flowHash.
func plainTransport(packet []byte) (offset int, protocol uint8) {
	if is4(packet) {
		return ip4Size, packet[ip4Protocol]
	}
	return ip6Size, packet[ip6Next]
}

// sameIP reports whether packet's IP header fits position n of head's train.
func sameIP(head, packet []byte, n uint16) bool {
	if get16(head, 0) != get16(packet, 0) { // version and TOS
		return false
	}
	if !is4(packet) {
		return get16(head, 2) == get16(packet, 2) && bytes.Equal(head[ip6Next:ip6Size], packet[ip6Next:ip6Size])
	}
	if [8]byte(head[ip4Source:]) != [8]byte(packet[ip4Source:]) ||
		get32(head, ip4Fragment) != get32(packet, ip4Fragment) { // with TTL and protocol
		return false
	}
	// With DF the ID means nothing (RFC 6864), and is the one field not kept.
	return get16(packet, ip4Fragment)&ip4DontFragment != 0 || get16(packet, ip4ID) == get16(head, ip4ID)+n
}

// continuesTCP returns the length of next's header if next follows first and
// extra more bytes, and otherwise 0.
func continuesTCP(first, next []byte, extra uint16) int {
	if len(first) < tcpSize || len(next) < tcpSize {
		return 0
	}
	n := tcpHeaderLen(next)
	if n < tcpSize || n > len(next) || n > len(first) ||
		first[tcpFlags]&^tcpECE != tcpACK || next[tcpFlags]&^tcpPSH != first[tcpFlags] ||
		get32(next, tcpSequence) != get32(first, tcpSequence)+uint32(len(first)-n)+uint32(extra) ||
		get32(first, 0) != get32(next, 0) || // ports
		get32(first, 8) != get32(next, 8) || // acknowledgement
		first[tcpOffset] != next[tcpOffset] ||
		get16(first, 14) != get16(next, 14) || // window
		!bytes.Equal(first[18:n], next[18:n]) { // urgent pointer and options
		return 0
	}
	return n
}

// continuesUDP is continuesTCP for datagrams. One without a checksum stays alone.
func continuesUDP(first, next []byte) int {
	if get32(first, 0) != get32(next, 0) ||
		int(get16(first, udpLength)) != len(first) || int(get16(next, udpLength)) != len(next) ||
		get16(first, udpChecksum) == 0 || get16(next, udpChecksum) == 0 {
		return 0
	}
	return udpSize
}

// checksumsValid verifies both the IPv4 header and the transport.
func checksumsValid(packet []byte) bool {
	start, protocol := plainTransport(packet)
	if !is4(packet) {
		// The addresses adjoin the transport header, so one pass takes both.
		return fold(sum(packet[ip6Source:])+uint32(protocol)+uint32(len(packet)-start)) == 0xffff
	}
	var header uint64
	for at := 0; at < ip4Size; at += 4 {
		header += uint64(get32(packet, at))
	}
	return header%0xffff == 0 &&
		fold(sum(packet[ip4Source:])+uint32(protocol)+uint32(len(packet)-start)) == 0xffff
}
