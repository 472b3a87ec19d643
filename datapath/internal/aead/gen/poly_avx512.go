package main

// ifma is the field in limbs of 44, 44 and 42 bits, for 52-bit multipliers.
type ifma struct {
	field
	// A factor is five vectors: limbs 1 and 2 times 20, as 2^132 = 20 (mod p),
	// then limbs 0, 1 and 2.
	r, rSquared []string
	high        []string // the sums of the products' upper 52 bits
}

// term is limbs times factor.
type term struct{ limbs, factor []string }

// polyAVX512 takes two blocks a step, h = h*r^2 + m0*r + m1, so that the
// multiplier has work while h is being carried. A lane whose text has ended is
// masked off, and a block left without a partner is absorbed after the loop.
func polyAVX512(a *asm) {
	const masks, keyS, sizes, single, size = 0, 64, 192, 256, 384
	const left = "Z29"
	data := []string{"AX", "CX", "DI", "R8", "R9", "R10", "R11", "R12"}
	rows := a.regs(0, 8)
	f := ifma{
		field: field{asm: a, bits: 44, h: a.regs(9, 3), d: a.regs(12, 3), temp: "Z15"},
		r:     a.regs(16, 5), rSquared: a.regs(21, 5), high: a.regs(26, 3),
	}

	a.begin("polyAVX512", "macs *[8]mac", 8, size)
	a.op("MOVQ", "macs+0(FP)", "SI")
	a.pin(1<<44-1, "Z30")
	a.pin(f.padBit(), "Z31")
	a.comment("A mac is 64 bytes: r, s, then the data's address and size.")
	for lane, row := range rows {
		a.op("VMOVDQU", macField("key", lane), row)
		a.op("MOVQ", macField("data", lane), data[lane])
	}
	low, high := f.columns(rows)
	a.op("VMOVDQA", low[1], scratch(keyS))
	a.op("VMOVDQA", high[1], scratch(keyS+64))
	a.op("VMOVDQA", high[2], scratch(sizes))
	a.op("VMOVDQA", high[2], left)
	f.loadR(low[0], high[0])
	a.op("XORL", "DX", "DX")
	f.leaveUnlessOver(left, 0)

	a.label("chunk")
	a.comment("Load up to 64 bytes for each lane. The zeros beyond its end are the padding.")
	a.op("VPMAXSQ", a.splat(0), left, "Z0")
	a.op("VMOVDQU", a.splat(1<<64-1), "Z1")
	a.byteMasks("Z0", "Z1", scratch(masks))
	for lane, row := range rows {
		a.op("KMOVQ", scratch(masks+8*lane), "K1")
		a.op("VMOVDQU8.Z", "("+data[lane]+")(DX*1)", "K1", row)
	}
	low, high = f.columns(rows)
	for i := 0; i < len(low); i += 2 {
		a.op("VMOVDQA", low[i], "K2", scratch(single))
		a.op("VMOVDQA", high[i], "K2", scratch(single+64))
		f.leaveUnlessOver(left, 16*(i+1))
		m0 := []string{low[i], a.spare, high[i]}
		f.splitBlock(low[i], high[i], m0)
		f.splitBlock(low[i+1], high[i+1], f.d)
		f.step(term{m0, f.r}, term{f.h, f.rSquared})
		f.leaveUnlessOver(left, 16*(i+2))
	}
	a.op("VPSUBQ", a.splat(64), left, left)
	a.op("ADDQ", "$64", "DX")
	a.op("JMP", "chunk")

	a.label("done")
	a.op("VMOVDQA", scratch(sizes), "Z2")
	a.op("VPADDQ", a.splat(15), "Z2", "Z0")
	a.op("VPTESTMQ", a.splat(16), "Z0", "K2") // an odd number of blocks
	a.op("KORTESTW", "K2", "K2")
	a.op("JEQ", "lengths")
	a.op("VMOVDQA", scratch(single), "Z0")
	a.op("VMOVDQA", scratch(single+64), "Z1")
	f.splitBlock("Z0", "Z1", f.d)
	f.step(term{f.h, f.r})

	a.label("lengths")
	a.op("KXNORW", "K2", "K2", "K2")
	a.zero("Z0")
	f.splitBlock("Z0", "Z2", rows[:3])
	f.zeroAll(f.d)
	f.step(term{rows[:3], f.r}, term{f.h, f.rSquared})

	a.op("VMOVDQA", scratch(keyS), "Z0")
	a.op("VMOVDQA", scratch(keyS+64), "Z1")
	f.tags("Z0", "Z1")
	a.spare = "Z2"
	even, odd := a.cross(unpack64, "Z0", "Z1")
	for i := range 4 {
		a.op("VEXTRACTI32X4", imm(i), even, macField("tag", 2*i))
		a.op("VEXTRACTI32X4", imm(i), odd, macField("tag", 2*i+1))
	}
	a.end()
}

// leaveUnlessOver sets K2 to the lanes with more than n bytes left, and leaves
// the loop if there are none.
func (f *ifma) leaveUnlessOver(left string, n int) {
	f.op("VPCMPGTQ", f.splat(uint64(n)), left, "K2")
	f.op("KORTESTW", "K2", "K2")
	f.op("JEQ", "done")
}

// columns turns 64 bytes for each lane into the halves of four 16-byte blocks.
func (f *ifma) columns(rows []string) (low, high [4]string) {
	f.spare = f.reg(len(rows))
	for i := range low {
		low[i], high[i] = f.cross(unpack64, rows[2*i], rows[2*i+1])
	}
	return f.transpose128(low[0], low[1], low[2], low[3]), f.transpose128(high[0], high[1], high[2], high[3])
}

// loadR sets both factors, and h to zero.
func (f *ifma) loadR(low, high string) {
	f.splitR(low, high)
	f.setFactor(f.r, f.d)
	f.zeroAll(f.d)
	f.op("KXNORW", "K2", "K2", "K2")
	f.step(term{f.r[2:], f.r})
	f.setFactor(f.rSquared, f.h)
	f.zeroAll(f.h)
}

func (f *ifma) setFactor(factor, limbs []string) {
	for i, limb := range limbs {
		f.op("VMOVDQA", limb, factor[2+i])
	}
	for i, limb := range limbs[1:] {
		f.zero(factor[i])
		f.op("VPMADD52LUQ", f.splat(20), limb, factor[i])
	}
}

// step sets h to d plus one or two terms, in the lanes of K2.
//
// With limbs below 2^45, 2^45 and 2^43, the sums of low halves stay below 2^55
// and those of high halves below 2^43, or 2^39 for the top one. One carry out
// of each limb, all at once, then leaves each less than 2^16 over its width.
func (f *ifma) step(terms ...term) {
	f.zeroAll(f.high)
	for _, t := range terms {
		for _, i := range []int{1, 2, 0} { // h[0] is ready last
			for _, k := range []int{2, 0, 1} {
				f.op("VPMADD52HUQ", t.factor[2+k-i], t.limbs[i], f.high[k])
				f.op("VPMADD52LUQ", t.factor[2+k-i], t.limbs[i], f.d[k])
			}
		}
	}
	// A high half weighs 2^52: 2^8 in the next limb, or 5*2^10 in the first.
	f.op("VPMADD52LUQ", f.splat(5<<10), f.high[2], f.d[0])
	for i, limb := range f.high[:2] {
		f.op("VPSLLQ", "$8", limb, limb)
		f.op("VPADDQ", limb, f.d[i+1], f.d[i+1])
	}
	carries := f.high
	for _, i := range []int{2, 1, 0} {
		f.op("VPSRLQ", imm(f.limbBits(i)), f.d[i], carries[i])
		f.op("VPAND", f.mask(i), f.d[i], "K2", f.h[i])
	}
	f.op("VPMADD52LUQ", f.splat(5), carries[2], "K2", f.h[0])
	f.op("VPADDQ", carries[1], f.h[2], "K2", f.h[2])
	f.op("VPADDQ", carries[0], f.h[1], "K2", f.h[1])
}
