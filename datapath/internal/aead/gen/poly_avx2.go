package main

// muludq is the field in five limbs of 26 bits, for 32-bit multipliers. The
// limbs of r, and 5 times each, are in the scratch space.
type muludq struct{ field }

func limbOfR(i int) string  { return scratch(64 * i) }
func limbOf5R(i int) string { return scratch(64*i + 32) }

// polyAVX2 has no masked loads or stores to work with, so it lines the messages
// up by their ends. A lane absorbs zeros, which keep h zero, until its message
// begins, and all lanes meet their partial block together. That block is loaded
// whole, as the tag's 16 bytes follow it.
func polyAVX2(a *asm) {
	const sizes, size = 5 * 64, 5*64 + 32
	const low, high, active, ahead = "Y11", "Y12", "Y13", "Y14"
	ends := []string{"R8", "R9", "R10", "R11"} // of the padded messages
	f := muludq{field{asm: a, bits: 26, h: a.regs(0, 5), d: a.regs(5, 5), temp: "Y10"}}
	fields := func(name string) {
		f.load(low, high, func(lane int) string { return macField(name, lane) })
	}

	a.begin("polyAVX2", "macs *[4]mac", 8, size)
	a.op("MOVQ", "macs+0(FP)", "SI")
	a.pin(1<<26-1, "Y15")
	fields("key")
	f.loadR(low, high)
	fields("data")
	a.op("VMOVDQA", high, scratch(sizes))

	a.comment("CX counts the bytes up to the ends.")
	a.op("MOVQ", "$16", "CX")
	for lane, end := range ends {
		a.op("MOVQ", macField("size", lane), end)
		a.op("ADDQ", "$15", end)
		a.op("ANDQ", "$-16", end)
		a.op("CMPQ", end, "CX")
		a.op("CMOVQGT", end, "CX")
		a.op("ADDQ", macField("data", lane), end)
	}
	a.comment("ahead is positive in the lanes that have begun.")
	a.op("LEAQ", "-16(CX)", "AX")
	a.op("VMOVQ", "AX", xmm(ahead))
	a.op("VPBROADCASTQ", xmm(ahead), ahead)
	a.op("VPSUBQ", ahead, high, ahead)

	a.label("block")
	f.load(low, high, func(lane int) string {
		a.op("MOVQ", ends[lane], "AX")
		a.op("SUBQ", "CX", "AX")
		a.op("CMPQ", "AX", macField("data", lane))
		a.op("CMOVQLT", macField("data", lane), "AX")
		return "(AX)"
	})
	a.op("SUBQ", "$16", "CX")
	a.op("JNE", "whole")
	f.clearPadding(scratch(sizes), low, high)

	a.label("whole")
	a.op("VPCMPGTQ", a.splat(0), ahead, active)
	a.op("VPADDQ", a.splat(16), ahead, ahead)
	a.op("VPAND", active, low, low)
	a.op("VPAND", active, high, high)
	a.op("VPAND", a.splat(f.padBit()), active, active)
	f.split(low, high, f.d)
	a.op("VPOR", active, f.d[4], f.d[4])
	f.step()
	a.op("TESTQ", "CX", "CX")
	a.op("JNE", "block")

	a.comment("The block of lengths, and the last multiplication.")
	a.zero(low)
	a.op("VMOVDQA", scratch(sizes), high)
	f.splitBlock(low, high, f.d)
	f.step()
	f.zeroAll(f.d)
	f.step()
	fields("key+16")
	f.tags(low, high)
	a.spare = f.temp
	even, odd := a.cross(unpack64, low, high)
	for i := range 2 {
		a.op("VEXTRACTI128", imm(i), even, macField("tag", 2*i))
		a.op("VEXTRACTI128", imm(i), odd, macField("tag", 2*i+1))
	}
	a.end()
}

// load reads 16 bytes for each lane and separates their halves.
func (f *muludq) load(low, high string, address func(lane int) string) {
	f.op("VMOVDQU", address(0), xmm(f.temp))
	f.op("VMOVDQU", address(1), xmm(high))
	f.op("VINSERTI128", "$1", address(2), f.temp, f.temp)
	f.op("VINSERTI128", "$1", address(3), high, high)
	f.op(unpack64.low, high, f.temp, low)
	f.op(unpack64.high, high, f.temp, high)
}

// clearPadding zeroes what follows the messages in their last blocks.
func (f *muludq) clearPadding(sizes, low, high string) {
	bits := f.temp
	f.zero(bits)
	f.op("VPSUBQ", sizes, bits, bits)
	f.op("VPAND", f.splat(15), bits, bits)
	f.op("VPSLLQ", "$3", bits, bits)
	f.op("VPSLLVQ", bits, high, high)
	f.op("VPSRLVQ", bits, high, high)
	f.op("VPSUBUSW", f.splat(64), bits, bits)
	f.op("VPSLLVQ", bits, low, low)
	f.op("VPSRLVQ", bits, low, low)
}

func (f *muludq) loadR(low, high string) {
	f.splitR(low, high)
	for i, limb := range f.d {
		f.op("VMOVDQA", limb, limbOfR(i))
		f.op("VPMULUDQ", f.splat(5), limb, limb)
		f.op("VMOVDQA", limb, limbOf5R(i))
		f.zero(f.h[i])
	}
}

// step sets h = h*r + d. With limbs of h below 2^27 the sums stay below 2^58,
// and the two chains of carries leave each limb less than 2^9 over its width.
func (f *muludq) step() {
	// In the order in which the carries finish.
	for _, i := range []int{2, 0, 1, 3, 4} {
		for _, k := range []int{3, 0, 4, 1, 2} {
			factor := limbOf5R(k - i + 5)
			if k >= i {
				factor = limbOfR(k - i)
			}
			f.op("VPMULUDQ", factor, f.h[i], f.temp)
			f.op("VPADDQ", f.temp, f.d[k], f.d[k])
		}
	}
	for _, i := range []int{3, 0, 4, 1, 2, 0, 3} {
		f.carry(f.d, i)
	}
	for i, limb := range f.d {
		f.op("VMOVDQA", limb, f.h[i])
	}
}
