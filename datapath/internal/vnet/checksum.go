package vnet

import (
	"encoding/binary"
	"math/bits"
)

// A sum here is the ones' complement sum of big-endian 16-bit words (RFC 1071).
// It is returned folded but in 32 bits, so that several can simply be added.

// fold brings the carries of s back around.
func fold(s uint32) uint16 { return uint16((s + bits.RotateLeft32(s, 16)) >> 16) }

// pseudoSum is the sum of the pseudo-header for length bytes of a protocol.
func pseudoSum(packet []byte, protocol uint8, length int) uint32 {
	return sumPortable(addresses(packet)) + uint32(protocol) + uint32(length)
}

// finish turns a sum into the checksum at the given offset of its header. To
// UDP a zero means "none", so it gets the other form of zero.
func finish(s uint32, offset int) uint16 {
	c := ^fold(s)
	if c == 0 && offset != tcpChecksum {
		return 0xffff
	}
	return c
}

// sumPortable adds little-endian words, which only swaps the bytes of the result.
func sumPortable(b []byte) uint32 {
	var s, carry uint64
	for ; len(b) >= 32; b = b[32:] {
		s, carry = bits.Add64(s, binary.LittleEndian.Uint64(b), 0)
		s, carry = bits.Add64(s, binary.LittleEndian.Uint64(b[8:]), carry)
		s, carry = bits.Add64(s, binary.LittleEndian.Uint64(b[16:]), carry)
		s, carry = bits.Add64(s, binary.LittleEndian.Uint64(b[24:]), carry)
		s, carry = bits.Add64(s, 0, carry)
		s += carry
	}
	s = s>>32 + s&0xffffffff
	for ; len(b) >= 4; b = b[4:] {
		s += uint64(binary.LittleEndian.Uint32(b))
	}
	for i, v := range b {
		s += uint64(v) << (8 * (i & 1))
	}
	return swapped(uint32((s + bits.RotateLeft64(s, 32)) >> 32))
}

// swapped converts a sum of little-endian words.
func swapped(s uint32) uint32 { return uint32(bits.ReverseBytes16(fold(s))) }

func copySumPortable(dst, src []byte) uint32 {
	copy(dst[:len(src)], src)
	return sumPortable(src)
}
