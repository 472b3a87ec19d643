// Package pcap writes IP packets as a pcapng file, each with a comment.
package pcap

import (
	"encoding/binary"
	"io"
	"net/netip"
	"time"
)

var le, be = binary.LittleEndian, binary.BigEndian

// From draft-ietf-opsawg-pcapng.
const (
	sectionBlock   = 0x0a0d0d0a
	interfaceBlock = 1
	packetBlock    = 6
	byteOrderMagic = 0x1a2b3c4d
	commentOption  = 1
	linkTypeRaw    = 101
	snapLength     = 1 << 18
	maxComment     = 1024
)

// Begin writes the start of a file.
func Begin(w io.Writer) error {
	const version, unknownLength = 1, 1<<64 - 1
	section := le.AppendUint64(le.AppendUint32(le.AppendUint32(nil, byteOrderMagic), version), unknownLength)
	device := le.AppendUint32(le.AppendUint32(nil, linkTypeRaw), snapLength)
	_, err := w.Write(append(block(sectionBlock, section), block(interfaceBlock, device)...))
	return err
}

// Write writes the start of a packet that had length bytes.
func Write(w io.Writer, at time.Time, start []byte, length int, comment string) error {
	comment = comment[:min(len(comment), maxComment)]
	micros := uint64(at.UnixMicro())
	var body []byte
	for _, word := range [...]uint32{0, uint32(micros >> 32), uint32(micros), uint32(len(start)), uint32(length)} {
		body = le.AppendUint32(body, word)
	}
	body = le.AppendUint16(le.AppendUint16(pad(append(body, start...)), commentOption), uint16(len(comment)))
	body = le.AppendUint32(pad(append(body, comment...)), 0) // the end of the options
	_, err := w.Write(block(packetBlock, body))
	return err
}

func pad(b []byte) []byte { return append(b, make([]byte, -len(b)&3)...) }

func block(kind uint32, body []byte) []byte {
	length := uint32(len(body) + 12)
	return le.AppendUint32(append(le.AppendUint32(le.AppendUint32(nil, kind), length), body...), length)
}

// Datagram puts IP and UDP headers before the start of a payload of size bytes,
// and returns the whole packet's length too. An address that is not known
// becomes the unspecified one. The UDP checksum is left out.
func Datagram(from, to netip.AddrPort, start []byte, size int) (packet []byte, length int) {
	const udp, ttl, udpHeader, ip4Header = 17, 64, 8, 20
	udpLength := uint16(udpHeader + size)
	source, destination := from.Addr().As16(), to.Addr().As16()
	if from.Addr().Is6() || to.Addr().Is6() {
		packet = append(be.AppendUint16([]byte{0x60, 0, 0, 0}, udpLength), udp, ttl)
		packet = append(append(packet, source[:]...), destination[:]...)
	} else {
		packet = append(be.AppendUint16([]byte{0x45, 0}, ip4Header+udpLength), 0, 0, 0, 0, ttl, udp, 0, 0)
		packet = append(append(packet, source[12:]...), destination[12:]...)
		var sum uint32
		for i := 0; i < ip4Header; i += 2 {
			sum += uint32(be.Uint16(packet[i:]))
		}
		sum = sum&0xffff + sum>>16
		be.PutUint16(packet[10:], ^uint16(sum+sum>>16))
	}
	for _, word := range [...]uint16{from.Port(), to.Port(), udpLength, 0} {
		packet = be.AppendUint16(packet, word)
	}
	return append(packet, start...), len(packet) + size
}
