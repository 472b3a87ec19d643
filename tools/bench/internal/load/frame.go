// Package load makes the benchmark's traffic, at a small cost for each packet.
package load

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	ipHeader  = 20
	udpHeader = 8
	// Headers is the size of an IPv4 and a UDP header.
	Headers = ipHeader + udpHeader

	firstPort       = 10_000
	portsPerAddress = 50_000
)

// Path is the way from the clients to the device.
type Path struct {
	Interface    int
	From, Router net.HardwareAddr
	Source       netip.Addr // of the first 50,000 flows; later ones use the next addresses
	Target       netip.AddrPort
}

// Frame appends to dst an Ethernet frame of the given flow.
func (p Path) Frame(dst []byte, flow int, payload []byte) []byte {
	dst = append(append(dst, p.Router...), p.From...)
	dst = binary.BigEndian.AppendUint16(dst, unix.ETH_P_IP)
	from := netip.AddrPortFrom(Offset(p.Source, flow/portsPerAddress), uint16(firstPort+flow%portsPerAddress))
	return Packet(dst, from, p.Target, payload)
}

// Offset is the IPv4 address n places after addr.
func Offset(addr netip.Addr, n int) netip.Addr {
	b := addr.As4()
	binary.BigEndian.PutUint32(b[:], binary.BigEndian.Uint32(b[:])+uint32(n))
	return netip.AddrFrom4(b)
}

// Packet appends to dst a UDP datagram in IPv4, with both its checksums.
func Packet(dst []byte, from, to netip.AddrPort, payload []byte) []byte {
	const dontFragment, ttl = 0x40, 64
	var h [Headers]byte
	ip, udp := h[:ipHeader], h[ipHeader:]
	source, target := from.Addr().As4(), to.Addr().As4()
	ip[0], ip[6], ip[8], ip[9] = 0x45, dontFragment, ttl, unix.IPPROTO_UDP
	binary.BigEndian.PutUint16(ip[2:], uint16(Headers+len(payload)))
	copy(ip[12:], source[:])
	copy(ip[16:], target[:])
	binary.BigEndian.PutUint16(ip[10:], checksum(sum(ip)))

	length := uint16(udpHeader + len(payload))
	binary.BigEndian.PutUint16(udp, from.Port())
	binary.BigEndian.PutUint16(udp[2:], to.Port())
	binary.BigEndian.PutUint16(udp[4:], length)
	check := checksum(sum(h[12:]) + unix.IPPROTO_UDP + uint64(length) + sum(payload))
	if check == 0 {
		check = 0xffff // zero means that there is none
	}
	binary.BigEndian.PutUint16(udp[6:], check)
	return append(append(dst, h[:]...), payload...)
}

func sum(b []byte) (total uint64) {
	for ; len(b) >= 4; b = b[4:] {
		total += uint64(binary.BigEndian.Uint32(b))
	}
	var tail [4]byte
	copy(tail[:], b)
	return total + uint64(binary.BigEndian.Uint32(tail[:]))
}

func checksum(sum uint64) uint16 {
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}
