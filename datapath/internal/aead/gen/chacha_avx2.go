package main

import "fmt"

// The scratch space of xorAVX2.
const (
	// The initial state. Each word has room for 16 lanes, so that a run can
	// store 8 copies starting at any of the first 8.
	avx2Initial   = 0
	avx2Spill     = avx2Initial + 16*64 // words 8 to 15 of the working state
	avx2Keystream = avx2Spill + 8*32
	avx2Runs      = avx2Keystream + 8*blockSize // R8, DX and R11 of each run
	avx2RunSize   = 24
	avx2Size      = avx2Runs + 8*avx2RunSize
)

func initialWord(i int) string { return scratch(avx2Initial + 64*i) }
func spilledWord(i int) string { return scratch(avx2Spill + 32*(i-8)) }

func chachaAVX2(a *asm) {
	a.beginStreams("xorAVX2", avx2Size)
	for i := range sigma {
		a.op("VMOVDQU", a.sigmaWord(i), "Y0")
		a.op("VMOVDQA", "Y0", initialWord(i))
	}
	a.zero("Y0")
	a.op("VMOVDQA", "Y0", initialWord(wordZero))

	a.label("group")
	a.op("LEAQ", scratch(avx2Runs), "R12")
	a.deal(func() {
		spread := func(word int, source string) {
			a.op("VPBROADCASTD", source, "Y0")
			a.op("VMOVDQU", "Y0", initialWord(word)+"(CX*4)")
		}
		a.eachInput(spread)
		a.op("VMOVD", "R10", "X0")
		spread(wordBlock, "X0")
		for i, r := range []string{"R8", "DX", "R11"} {
			a.op("MOVQ", r, at(8*i, "R12"))
		}
		a.op("ADDQ", imm(avx2RunSize), "R12")
	})
	keystreamAVX2(a, roundsAVX2(a))
	applyAVX2(a)
	a.endStreams()
}

// roundsAVX2 leaves words 0 to 7 in the registers it returns and the rest in
// memory. Sixteen registers are too few for the state and a temporary, so words
// 8 and 9 take turns in two of them with words 10 and 11.
func roundsAVX2(a *asm) []string {
	x := append(a.regs(0, 10), a.regs(8, 6)...)
	const temp = "Y14"
	for i := range x {
		a.op("VMOVDQA", initialWord(i), x[i])
		if i == 8 || i == 9 {
			a.op("VMOVDQA", x[i], spilledWord(i))
		}
	}
	a.op("VPADDD", a.ramp(1), x[wordBlock], x[wordBlock])
	a.op("VMOVDQA", x[wordBlock], initialWord(wordBlock))

	rotate := func(bits int, v string) {
		switch bits {
		case 16:
			a.op("VPSHUFB", a.constant("rotate16", 0x0504070601000302, 0x0d0c0f0e09080b0a), v, v)
		case 8:
			a.op("VPSHUFB", a.constant("rotate8", 0x0605040702010003, 0x0e0d0c0f0a09080b), v, v)
		default:
			a.op("VPSLLD", imm(bits), v, temp)
			a.op("VPSRLD", imm(32-bits), v, v)
			a.op("VPOR", temp, v, v)
		}
	}
	swap := func(out, in int) {
		for i := range 2 {
			a.op("VMOVDQA", x[out+i], spilledWord(out+i))
			a.op("VMOVDQA", spilledWord(in+i), x[in+i])
		}
	}
	a.tenTimes(func() {
		a.quarterRounds(x, columns[2:], rotate)
		swap(10, 8)
		a.quarterRounds(x, columns[:2], rotate)
		a.quarterRounds(x, diagonals[2:], rotate)
		swap(8, 10)
		a.quarterRounds(x, diagonals[:2], rotate)
	})
	for i := 10; i < len(x); i++ {
		a.op("VMOVDQA", x[i], spilledWord(i))
	}
	return x[:8]
}

// keystreamAVX2 stores the eight blocks one after another, half of each at a time.
func keystreamAVX2(a *asm, x []string) {
	a.spare = "Y15"
	for half := range 2 {
		for i, v := range x {
			if half == 1 {
				a.op("VMOVDQA", spilledWord(8+i), v)
			}
			a.op("VPADDD", initialWord(8*half+i), v, v)
		}
		a.transpose32(x)
		a.transpose32(x[4:])
		for i := range 4 {
			x[i], x[4+i] = a.cross(halves256, x[i], x[4+i])
		}
		for lane, v := range x {
			a.op("VMOVDQA", v, scratch(avx2Keystream+blockSize*lane+32*half))
		}
	}
}

// applyAVX2 XORs the keystream into each run: whole blocks, then one piece for
// each bit of the length that is left.
func applyAVX2(a *asm) {
	data := func(offset int) string { return at(offset, "AX") + "(DX*1)" }
	keystream := func(offset int) string { return scratch(avx2Keystream+offset) + "(DX*1)" }
	vector := func(v string, offset int) {
		a.op("VMOVDQA", keystream(offset), v)
		a.op("VPXOR", data(offset), v, v)
		a.op("VMOVDQU", v, data(offset))
	}
	a.op("LEAQ", scratch(avx2Runs), "R13")

	a.label("apply")
	for i, r := range []string{"AX", "DX", "R11"} {
		a.op("MOVQ", at(8*i, "R13"), r)
	}
	a.op("MOVQ", "R11", "CX")
	a.op("ANDQ", imm(-blockSize), "CX")
	a.op("JMP", "more")
	a.label("block")
	vector("Y0", 0)
	vector("Y1", 32)
	a.op("ADDQ", imm(blockSize), "DX")
	a.label("more")
	a.op("CMPQ", "DX", "CX")
	a.op("JLT", "block")

	for _, piece := range []struct {
		size   int
		vector string
		suffix string
	}{{32, "Y0", ""}, {16, "X0", ""}, {8, "", "Q"}, {4, "", "L"}, {2, "", "W"}, {1, "", "B"}} {
		skip := fmt.Sprint("no", piece.size)
		a.op("CMPQ", "DX", "R11")
		a.op("JEQ", "no1")
		a.op("TESTQ", imm(piece.size), "R11")
		a.op("JEQ", skip)
		if piece.vector != "" {
			vector(piece.vector, 0)
		} else {
			a.op("MOV"+piece.suffix, keystream(0), "CX")
			a.op("XOR"+piece.suffix, "CX", data(0))
		}
		a.op("ADDQ", imm(piece.size), "DX")
		a.label(skip)
	}
	a.op("ADDQ", imm(avx2RunSize), "R13")
	a.op("CMPQ", "R13", "R12")
	a.op("JNE", "apply")
}
