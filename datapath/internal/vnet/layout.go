package vnet

import "encoding/binary"

// Header sizes without options, and the offsets of fields.
const (
	ip4Size     = 20
	ip4Length   = 2
	ip4ID       = 4
	ip4Fragment = 6
	ip4Protocol = 9
	ip4Checksum = 10
	ip4Source   = 12
	ip4Dest     = 16

	ip6Size   = 40
	ip6Length = 4
	ip6Next   = 6
	ip6Source = 8
	ip6Dest   = 24

	tcpSize     = 20
	tcpSequence = 4
	tcpOffset   = 12
	tcpFlags    = 13
	tcpChecksum = 16

	udpSize     = 8
	udpLength   = 4
	udpChecksum = 6
)

// Bits of the 16 at ip4Fragment.
const (
	ip4DontFragment  = 0x4000
	ip4MoreFragments = 0x2000
	ip4OffsetMask    = 0x1fff
)

const (
	tcpFIN = 0x01
	tcpPSH = 0x08
	tcpACK = 0x10
	tcpECE = 0x40
	tcpCWR = 0x80
)

const (
	protoHopByHop    = 0
	protoICMP        = 1
	protoTCP         = 6
	protoUDP         = 17
	protoRouting     = 43
	protoFragment    = 44
	protoAH          = 51
	protoICMP6       = 58
	protoDestOptions = 60
)

func get16(b []byte, at int) uint16    { return binary.BigEndian.Uint16(b[at:]) }
func get32(b []byte, at int) uint32    { return binary.BigEndian.Uint32(b[at:]) }
func put16(b []byte, at int, v uint16) { binary.BigEndian.PutUint16(b[at:], v) }
func put32(b []byte, at int, v uint32) { binary.BigEndian.PutUint32(b[at:], v) }

func is4(packet []byte) bool         { return packet[0]>>4 == 4 }
func ip4HeaderLen(packet []byte) int { return int(packet[0]&0xf) * 4 }
func tcpHeaderLen(tcp []byte) int    { return int(tcp[tcpOffset]>>4) * 4 }

// addresses returns the source and destination, which are adjacent.
func addresses(packet []byte) []byte {
	if is4(packet) {
		return packet[ip4Source:ip4Size]
	}
	return packet[ip6Source:ip6Size]
}

// setLength writes the packet's total length, and IPv4's header checksum.
func setLength(packet []byte, total int) {
	if !is4(packet) {
		put16(packet, ip6Length, uint16(total-ip6Size))
		return
	}
	put16(packet, ip4Length, uint16(total))
	put16(packet, ip4Checksum, 0)
	put16(packet, ip4Checksum, ^fold(sum(packet[:ip4HeaderLen(packet)])))
}

// transport is where a packet's IP headers end.
type transport struct {
	offset   int
	protocol uint8
	fragment bool // the packet is part of a datagram
	later    bool // and not the first part, so no header is at offset
	routed   bool // a routing header holds the pseudo-header's destination
	signed   bool // an authentication header covers the packet
}

// findTransport skips the options or extension headers of a valid packet. It
// fails if they overrun the packet.
func findTransport(packet []byte) (t transport, ok bool) {
	if is4(packet) {
		bits := get16(packet, ip4Fragment)
		return transport{
			offset:   ip4HeaderLen(packet),
			protocol: packet[ip4Protocol],
			fragment: bits&(ip4MoreFragments|ip4OffsetMask) != 0,
			later:    bits&ip4OffsetMask != 0,
		}, true
	}
	t = transport{offset: ip6Size, protocol: packet[ip6Next]}
	for !t.later && isExtension(t.protocol) {
		ext := packet[t.offset:]
		if len(ext) < 8 {
			return t, false
		}
		size := (int(ext[1]) + 1) * 8
		switch t.protocol {
		case protoRouting:
			t.routed = t.routed || ext[3] != 0 // segments left
		case protoFragment:
			size, t.fragment, t.later = 8, true, get16(ext, 2)>>3 != 0
		case protoAH:
			size, t.signed = (int(ext[1])+2)*4, true
		}
		if size > len(ext) {
			return t, false
		}
		t.offset += size
		t.protocol = ext[0]
	}
	return t, true
}

func isExtension(protocol uint8) bool {
	switch protocol {
	case protoHopByHop, protoRouting, protoFragment, protoAH, protoDestOptions:
		return true
	}
	return false
}
