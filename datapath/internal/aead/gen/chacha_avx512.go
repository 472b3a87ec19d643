package main

import (
	"fmt"
	"slices"
)

func chachaAVX512(a *asm) {
	// In the scratch space, for each lane: where its run's data would begin if
	// that were in lane 0, and a mask of the bytes of its block that exist.
	const bases, masks, size = 0, 128, 256
	const baseLow, baseHigh, ends = "Z28", "Z29", "Z30"
	x := a.regs(0, 16)
	a.spare = "Z31"
	initial := append([]string{a.sigmaWord(0), a.sigmaWord(1), a.sigmaWord(2), a.sigmaWord(3)}, a.regs(16, 12)...)

	a.beginStreams("xorAVX512", size)
	a.zero(initial[wordZero])
	a.label("group")
	a.deal(func() {
		a.op("MOVL", "$-1", "AX")
		a.op("SHLXL", "CX", "AX", "AX")
		a.op("KMOVW", "AX", "K1")
		a.op("KSHIFTRW", "$8", "K1", "K2")
		a.eachInput(func(word int, source string) { a.op("VPBROADCASTD", source, "K1", initial[word]) })
		a.op("VPBROADCASTD", "R10", "K1", initial[wordBlock])
		a.op("VPBROADCASTD", "R11", "K1", ends)
		a.op("VPBROADCASTQ", "R8", "K1", baseLow)
		a.op("VPBROADCASTQ", "R8", "K2", baseHigh)
	})
	a.op("VPADDD", a.ramp(1), initial[wordBlock], initial[wordBlock])
	a.op("VMOVDQA", baseLow, scratch(bases))
	a.op("VMOVDQA", baseHigh, scratch(bases+64))
	a.op("VPSUBUSW", a.ramp(blockSize), ends, "Z0")
	a.op("VEXTRACTI64X4", "$1", "Z0", "Y1")
	a.op("VMOVDQU", a.splat(1<<64-1), "Z2")
	for half, v := range x[:2] {
		a.op("VPMOVZXDQ", fmt.Sprint("Y", half), v)
		a.byteMasks(v, "Z2", scratch(masks+64*half))
	}
	for i := range x {
		a.op("VMOVDQU", initial[i], x[i])
	}
	a.comment("The data has the rounds' time to arrive.")
	for lane := range x {
		a.op("MOVQ", scratch(bases+8*lane), "AX")
		a.op("PREFETCHT0", at(blockSize*lane, "AX"))
	}

	a.tenTimes(func() {
		rotate := func(bits int, v string) { a.op("VPROLD", imm(bits), v, v) }
		a.quarterRounds(x, columns, rotate)
		// Each first needs a word of the second row, and word 4 is ready first.
		a.quarterRounds(x, slices.Concat(diagonals[3:], diagonals[:3]), rotate)
	})
	for i := range x {
		if i != wordZero {
			a.op("VPADDD", initial[i], x[i], x[i])
		}
	}

	a.comment("Gather each lane's block into one register, and apply it.")
	for i := 0; i < len(x); i += 4 {
		a.transpose32(x[i:])
	}
	var blocks [16]string
	for i := range 4 {
		for j, v := range a.transpose128(x[i], x[4+i], x[8+i], x[12+i]) {
			blocks[4*j+i] = v
		}
	}
	for lane, v := range blocks {
		data := at(blockSize*lane, "AX")
		a.op("MOVQ", scratch(bases+8*lane), "AX")
		a.op("KMOVQ", scratch(masks+8*lane), "K1")
		a.op("VMOVDQU8.Z", data, "K1", a.spare)
		a.op("VPXOR", a.spare, v, v)
		a.op("VMOVDQU8", v, "K1", data)
	}
	a.endStreams()
}

// byteMasks stores, for each 64-bit count in v, a mask of that many bits, and
// overwrites v. A count of 64 or more gives all ones.
func (a *asm) byteMasks(v, ones, to string) {
	a.op("VPSLLVQ", v, ones, v)
	a.op("VPXOR", ones, v, v)
	a.op("VMOVDQA", v, to)
}
