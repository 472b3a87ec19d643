package main

import "fmt"

// Both Poly1305 kernels give each 64-bit lane one message with its own key. A
// step is h = h*r + m, which lets m start the sums of products; a last step
// with m = 0 makes up the missing multiplication. Between steps h is carried
// only far enough for its limbs to fit the multiplier.
//
// The AEAD's message is the text, padded with zeros to whole blocks, then a
// block of lengths. With no associated data that block is the size times 2^64.

const (
	clampLow  = 0x0ffffffc0fffffff
	clampHigh = 0x0ffffffc0ffffffc
)

// field writes arithmetic modulo 2^130-5 on limbs of the same width, but for a
// narrower top one.
type field struct {
	*asm
	bits int
	h, d []string // the accumulator, and the sums of products
	temp string
}

func (f *field) top() int { return len(f.h) - 1 }

func (f *field) limbBits(i int) int { return min(f.bits, 130-i*f.bits) }

func (f *field) mask(i int) string { return f.splat(1<<f.limbBits(i) - 1) }

// padBit is 2^128, as a value of the top limb.
func (f *field) padBit() uint64 { return 1 << (128 - f.top()*f.bits) }

// split cuts the 128-bit numbers low and high into limbs. The first limb may be
// low itself, and the top one high.
func (f *field) split(low, high string, limbs []string) {
	for i := 1; i < len(limbs); i++ {
		switch from := i * f.bits; {
		case from >= 64:
			f.op("VPSRLQ", imm(from-64), high, limbs[i])
		case from+f.bits <= 64:
			f.op("VPSRLQ", imm(from), low, limbs[i])
		default:
			f.op("VPSRLQ", imm(from), low, limbs[i])
			f.op("VPSLLQ", imm(64-from), high, f.temp)
			f.op("VPOR", f.temp, limbs[i], limbs[i])
		}
		if i != f.top() {
			f.op("VPAND", f.mask(i), limbs[i], limbs[i])
		}
	}
	f.op("VPAND", f.mask(0), low, limbs[0])
}

// splitBlock is split for a block of the message, which has 2^128 added.
func (f *field) splitBlock(low, high string, limbs []string) {
	f.split(low, high, limbs)
	f.op("VPOR", f.splat(f.padBit()), limbs[f.top()], limbs[f.top()])
}

func (f *field) zeroAll(limbs []string) {
	for _, limb := range limbs {
		f.zero(limb)
	}
}

// splitR is split for the first half of the key, which it clamps in place.
func (f *field) splitR(low, high string) {
	f.op("VPAND", f.splat(clampLow), low, low)
	f.op("VPAND", f.splat(clampHigh), high, high)
	f.split(low, high, f.d)
}

// addTimes5 adds 5*v to sum, and overwrites v.
func (f *field) addTimes5(v, sum string) {
	f.op("VPADDQ", v, sum, sum)
	f.op("VPSLLQ", "$2", v, v)
	f.op("VPADDQ", v, sum, sum)
}

// carry moves the excess of limb i of v to the next limb.
func (f *field) carry(v []string, i int) {
	f.op("VPSRLQ", imm(f.limbBits(i)), v[i], f.temp)
	f.op("VPAND", f.mask(i), v[i], v[i])
	if i == f.top() {
		f.addTimes5(f.temp, v[0])
	} else {
		f.op("VPADDQ", f.temp, v[i+1], v[i+1])
	}
}

// tags reduces h fully, adds the second half of the key from low and high, and
// leaves the result there.
func (f *field) tags(low, high string) {
	f.comment("h < 2p, so subtract p if h+5 reaches 2^130. Modulo 2^128 that adds 5.")
	f.op("VMOVDQU", f.splat(5), f.temp)
	for i, limb := range f.h {
		f.op("VPADDQ", limb, f.temp, f.temp)
		f.op("VPSRLQ", imm(f.limbBits(i)), f.temp, f.temp)
	}
	f.addTimes5(f.temp, f.h[0])
	f.split(low, high, f.d)
	for i, limb := range f.h {
		f.op("VPADDQ", f.d[i], limb, limb)
	}
	for i := range f.top() {
		f.carry(f.h, i)
	}
	f.zero(low)
	f.zero(high)
	or := func(shift string, bits int, limb, into string) {
		f.op(shift, imm(bits), limb, f.temp)
		f.op("VPOR", f.temp, into, into)
	}
	for i, limb := range f.h {
		from := i * f.bits
		if from >= 64 {
			or("VPSLLQ", from-64, limb, high)
			continue
		}
		or("VPSLLQ", from, limb, low)
		if from+f.bits > 64 {
			or("VPSRLQ", 64-from, limb, high)
		}
	}
}

// macField addresses a field of a lane's mac, in the array at SI.
func macField(name string, lane int) string {
	return fmt.Sprintf("(mac_%s+%d*mac__size)(SI)", name, lane)
}
