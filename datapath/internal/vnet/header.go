// Package vnet converts between plain IP packets and what a TUN device with
// offloads reads and writes: a virtio-net header, then a packet that may stand
// for many. It does no I/O and does not allocate.
package vnet

import "encoding/binary"

// HeaderSize is the length of struct virtio_net_hdr.
const HeaderSize = 10

const flagNeedsChecksum = 1

// Values of header.gsoType.
const (
	gsoNone = 0
	gsoTCP4 = 1
	gsoTCP6 = 4
	gsoUDP  = 5
	gsoECN  = 0x80 // a flag: the packet has CWR set
)

// header is struct virtio_net_hdr, which a TUN has in the host's byte order.
type header struct {
	flags, gsoType uint8
	headerLen      uint16 // when read, only a hint of how much was linear
	gsoSize        uint16 // payload bytes in each segment
	// With flagNeedsChecksum, the sum from checksumStart to the end belongs at
	// checksumStart+checksumOffset, which holds the pseudo-header's sum so far.
	checksumStart, checksumOffset uint16
}

func parseHeader(b *[HeaderSize]byte) header {
	return header{
		flags:          b[0],
		gsoType:        b[1],
		headerLen:      binary.NativeEndian.Uint16(b[2:]),
		gsoSize:        binary.NativeEndian.Uint16(b[4:]),
		checksumStart:  binary.NativeEndian.Uint16(b[6:]),
		checksumOffset: binary.NativeEndian.Uint16(b[8:]),
	}
}

func (h header) put(b *[HeaderSize]byte) {
	b[0], b[1] = h.flags, h.gsoType
	binary.NativeEndian.PutUint16(b[2:], h.headerLen)
	binary.NativeEndian.PutUint16(b[4:], h.gsoSize)
	binary.NativeEndian.PutUint16(b[6:], h.checksumStart)
	binary.NativeEndian.PutUint16(b[8:], h.checksumOffset)
}
