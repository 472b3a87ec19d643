package noise

import (
	"crypto/subtle"
	"encoding/binary"
	"math/bits"
)

// macKey is the state of keyed BLAKE2s-128 (RFC 7693) after the key's block.
// Workers check MACs on the packet path, where x/crypto's keyed hash would
// allocate and would compress the key again for each message.
type macKey [8]uint32

const macBlock = 64

var blakeIV = [8]uint32{
	0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
}

// blakeSchedule gives each round's order of message words, one hex digit each.
var blakeSchedule = [10]uint64{
	0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8, 0x905724afe1bc683d,
	0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
}

func newMACKey(key []byte) macKey {
	k := macKey(blakeIV)
	k[0] ^= 1<<24 | 1<<16 | uint32(len(key))<<8 | macSize // depth, fanout, key and digest length
	var block [macBlock]byte
	copy(block[:], key)
	k.compress(&block, macBlock, 0)
	return k
}

// sum returns the MAC of msg, which is not empty.
func (k *macKey) sum(msg []byte) (mac [macSize]byte) {
	h, count := *k, uint32(macBlock)
	for ; len(msg) > macBlock; msg = msg[macBlock:] {
		count += macBlock
		h.compress((*[macBlock]byte)(msg), count, 0)
	}
	var last [macBlock]byte
	count += uint32(copy(last[:], msg))
	h.compress(&last, count, ^uint32(0))
	for i, word := range h[:macSize/4] {
		binary.LittleEndian.PutUint32(mac[4*i:], word)
	}
	return mac
}

func (k *macKey) verify(mac *[macSize]byte, msg []byte) bool {
	want := k.sum(msg)
	return subtle.ConstantTimeCompare(mac[:], want[:]) == 1
}

func (k *macKey) compress(block *[macBlock]byte, count, final uint32) {
	var m [16]uint32
	for i := range m {
		m[i] = binary.LittleEndian.Uint32(block[4*i:])
	}
	a0, a1, a2, a3, b0, b1, b2, b3 := k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7]
	c0, c1, c2, c3 := blakeIV[0], blakeIV[1], blakeIV[2], blakeIV[3]
	d0, d1, d2, d3 := blakeIV[4]^count, blakeIV[5], blakeIV[6]^final, blakeIV[7]
	for _, s := range &blakeSchedule {
		a0, b0, c0, d0 = blakeMix(a0, b0, c0, d0, m[s>>60], m[s>>56&15])
		a1, b1, c1, d1 = blakeMix(a1, b1, c1, d1, m[s>>52&15], m[s>>48&15])
		a2, b2, c2, d2 = blakeMix(a2, b2, c2, d2, m[s>>44&15], m[s>>40&15])
		a3, b3, c3, d3 = blakeMix(a3, b3, c3, d3, m[s>>36&15], m[s>>32&15])
		a0, b1, c2, d3 = blakeMix(a0, b1, c2, d3, m[s>>28&15], m[s>>24&15])
		a1, b2, c3, d0 = blakeMix(a1, b2, c3, d0, m[s>>20&15], m[s>>16&15])
		a2, b3, c0, d1 = blakeMix(a2, b3, c0, d1, m[s>>12&15], m[s>>8&15])
		a3, b0, c1, d2 = blakeMix(a3, b0, c1, d2, m[s>>4&15], m[s&15])
	}
	for i, v := range [8]uint32{a0 ^ c0, a1 ^ c1, a2 ^ c2, a3 ^ c3, b0 ^ d0, b1 ^ d1, b2 ^ d2, b3 ^ d3} {
		k[i] ^= v
	}
}

func blakeMix(a, b, c, d, x, y uint32) (_, _, _, _ uint32) {
	a += b + x
	d = bits.RotateLeft32(d^a, -16)
	c += d
	b = bits.RotateLeft32(b^c, -12)
	a += b + y
	d = bits.RotateLeft32(d^a, -8)
	c += d
	return a, bits.RotateLeft32(b^c, -7), c, d
}
