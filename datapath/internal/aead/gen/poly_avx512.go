package main

// ifma is the field in limbs of 44, 44 and 42 bits, for 52-bit multipliers.
type ifma struct {
	field
	r    []string
	r20  []string // r[1] and r[2] times 20, as 2^132 = 20 (mod p)
	high []string // the products' upper 52 bits
}

func polyAVX512(a *asm) {
	const masks, keptS, size = 0, 64, 192
	const sizes, left, ones = "Z24", "Z25", "Z26"
	data := []string{"AX", "CX", "DI", "R8", "R9", "R10", "R11", "R12"}
	rows := a.regs(0, 8)
	f := ifma{
		field: field{asm: a, bits: 44, h: a.regs(9, 3), d: a.regs(12, 3), temp: "Z15"},
		r:     a.regs(16, 3), r20: a.regs(19, 2), high: a.regs(21, 3),
	}

	a.begin("polyAVX512", "macs *[8]mac", 8, size)
	a.op("MOVQ", "macs+0(FP)", "SI")
	for i, v := range []uint64{1<<64 - 1, 1<<44 - 1, 1<<42 - 1, f.padBit(), 5, 5 << 10} {
		a.pin(v, a.reg(26+i))
	}
	a.comment("A mac is 64 bytes: r, s, then the data's address and size.")
	for lane, row := range rows {
		a.op("VMOVDQU", macField("key", lane), row)
		a.op("MOVQ", macField("data", lane), data[lane])
	}
	low, high := f.columns(rows)
	a.op("VMOVDQA", low[1], scratch(keptS))
	a.op("VMOVDQA", high[1], scratch(keptS+64))
	a.op("VMOVDQA", high[2], sizes)
	a.op("VMOVDQA", high[2], left)
	f.loadR(low[0], high[0])
	a.op("XORL", "DX", "DX")

	a.label("chunk")
	a.comment("Load up to 64 bytes for each lane. The zeros beyond its end are the padding.")
	a.zero(f.temp)
	a.op("VPMAXSQ", left, f.temp, f.temp)
	a.byteMasks(f.temp, ones, scratch(masks))
	for lane, row := range rows {
		a.op("KMOVQ", scratch(masks+8*lane), "K1")
		a.op("VMOVDQU8.Z", "("+data[lane]+")(DX*1)", "K1", row)
	}
	low, high = f.columns(rows)
	for i := range low {
		if i == 0 {
			f.activeLanes(left, 0)
		}
		f.split(low[i], high[i])
		a.op("VPOR", a.splat(f.padBit()), f.d[2], f.d[2])
		f.step()
		f.activeLanes(left, 16*uint64(i+1))
	}
	a.op("VPSUBQ", a.splat(64), left, left)
	a.op("ADDQ", "$64", "DX")
	a.op("JMP", "chunk")

	a.label("done")
	a.op("KXNORW", "K2", "K2", "K2")
	f.lastSteps(sizes, "Z0", f.step)
	a.op("VMOVDQA", scratch(keptS), "Z0")
	a.op("VMOVDQA", scratch(keptS+64), "Z1")
	f.tags("Z0", "Z1")
	a.spare = "Z2"
	even, odd := a.cross(unpack64, "Z0", "Z1")
	for i := range 4 {
		a.op("VEXTRACTI32X4", imm(i), even, macField("tag", 2*i))
		a.op("VEXTRACTI32X4", imm(i), odd, macField("tag", 2*i+1))
	}
	a.end()
}

// activeLanes sets K2 to the lanes with more than offset bytes left, and leaves
// the loop if there are none.
func (f *ifma) activeLanes(left string, offset uint64) {
	f.op("VPCMPGTQ", f.splat(offset), left, "K2")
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

func (f *ifma) loadR(low, high string) {
	f.splitR(low, high)
	for i, limb := range f.d {
		f.op("VMOVDQA", limb, f.r[i])
		f.zero(f.h[i])
	}
	for i, limb := range f.r20 {
		f.zero(limb)
		f.op("VPMADD52LUQ", f.splat(20), f.r[i+1], limb)
	}
}

// step sets h = h*r + d in the lanes of K2.
//
// With limbs of h below 2^45, the sums of low halves stay below 2^54 and those
// of high halves below 2^40. One carry out of each limb, all at once, then
// leaves each limb less than 2^15 over its width.
func (f *ifma) step() {
	for _, limb := range f.high {
		f.zero(limb)
	}
	// h[0] is ready last.
	for _, i := range []int{1, 2, 0} {
		for _, k := range []int{2, 0, 1} {
			var factor string
			if k >= i {
				factor = f.r[k-i]
			} else {
				factor = f.r20[k-i+2]
			}
			f.op("VPMADD52HUQ", factor, f.h[i], f.high[k])
			f.op("VPMADD52LUQ", factor, f.h[i], f.d[k])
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
