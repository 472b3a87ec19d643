//go:build !purego

package vnet

import "golang.org/x/sys/cpu"

// vectorSize is the least that the assembly takes. The most is 128 KiB, where
// its 32-bit sum would overflow; no IP packet is that long.
const vectorSize = 32

func sum(b []byte) uint32 {
	if len(b) < vectorSize || !cpu.X86.HasAVX2 {
		return sumPortable(b)
	}
	s := sumAVX2(&b[0], len(b)&^1)
	if len(b)&1 != 0 {
		s += uint32(b[len(b)-1])
	}
	return swapped(s)
}

// copySum copies src to dst, which is src itself or does not overlap it, and
// returns its sum.
func copySum(dst, src []byte) uint32 {
	if len(src) < vectorSize || !cpu.X86.HasAVX2 {
		return copySumPortable(dst, src)
	}
	last := len(src) - 1
	dst[last] = src[last]
	s := copySumAVX2(&dst[0], &src[0], len(src)&^1)
	if len(src)&1 != 0 {
		s += uint32(src[last])
	}
	return swapped(s)
}

// Both add up the little-endian words of n bytes; n is even.

//go:noescape
func sumAVX2(src *byte, n int) uint32

//go:noescape
func copySumAVX2(dst, src *byte, n int) uint32
