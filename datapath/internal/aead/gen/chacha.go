package main

// Both ChaCha20 kernels keep word i of the state in vector i, with one block in
// each lane. They deal the blocks of a list of streams to the lanes in order: a
// group is one block for every lane, and a run is one stream's part of a group.
//
//	SI, DI   the current stream, and the end of the list
//	R8, R9   its data and length still to do
//	R10      its next block number
//	CX, DX   the run's first lane, and 64 times that
//	R11      where the run ends in the group's keystream, in bytes

const (
	blockSize   = 64
	wordKey     = 4
	wordBlock   = 12
	wordZero    = 13
	wordCounter = 14
)

var (
	sigma     = [4]uint64{0x61707865, 0x3320646e, 0x79622d32, 0x6b206574}
	columns   = [][4]int{{0, 4, 8, 12}, {1, 5, 9, 13}, {2, 6, 10, 14}, {3, 7, 11, 15}}
	diagonals = [][4]int{{0, 5, 10, 15}, {1, 6, 11, 12}, {2, 7, 8, 13}, {3, 4, 9, 14}}
)

// sigmaWord returns a vector of one of the state's four constants.
func (a *asm) sigmaWord(i int) string { return a.splat(sigma[i]<<32 | sigma[i]) }

func (a *asm) beginStreams(name string, size int) {
	a.begin(name, "streams *stream, n int", 16, size)
	a.op("MOVQ", "streams+0(FP)", "SI")
	a.op("MOVQ", "n+8(FP)", "DI")
	a.op("IMULQ", "$stream__size", "DI")
	a.op("ADDQ", "SI", "DI")
	a.loadStream()
}

func (a *asm) loadStream() {
	a.op("MOVQ", "stream_data(SI)", "R8")
	a.op("MOVQ", "stream_size(SI)", "R9")
	a.op("MOVQ", "stream_block(SI)", "R10")
}

// deal fills a group, then goes on to the label "rounds". place gives the run
// every lane from CX up, and the next run takes back those it did not need.
func (a *asm) deal(place func()) {
	lanes := int(a.width) / 4
	a.op("XORL", "CX", "CX")

	a.label("run")
	a.op("MOVQ", "CX", "DX")
	a.op("SHLQ", "$6", "DX")
	a.comment("Count as if the run began in lane 0.")
	a.op("ADDQ", "DX", "R9")
	a.op("SUBQ", "DX", "R8")
	a.op("SUBQ", "CX", "R10")
	a.op("MOVQ", imm(lanes*blockSize), "R11")
	a.op("CMPQ", "R9", "R11")
	a.op("CMOVQLT", "R9", "R11")
	place()
	a.op("SUBQ", "R11", "R9")
	a.op("JNE", "unfinished")
	a.op("ADDQ", "$stream__size", "SI")
	a.op("CMPQ", "SI", "DI")
	a.op("JEQ", "rounds")
	a.loadStream()
	a.op("LEAQ", "63(R11)", "CX")
	a.op("SHRQ", "$6", "CX")
	a.op("CMPQ", "CX", imm(lanes))
	a.op("JLT", "run")
	a.op("JMP", "rounds")

	a.label("unfinished")
	a.op("ADDQ", "R11", "R8")
	a.op("ADDQ", imm(lanes), "R10")

	a.label("rounds")
}

// eachInput visits the words of the state that come from the stream's memory.
func (a *asm) eachInput(visit func(word int, source string)) {
	a.op("MOVQ", "stream_key(SI)", "AX")
	for i := range 8 {
		visit(wordKey+i, at(4*i, "AX"))
	}
	visit(wordCounter, "stream_counter(SI)")
	visit(wordCounter+1, "stream_counter+4(SI)")
}

// quarterRounds interleaves independent quarter rounds.
func (a *asm) quarterRounds(x []string, quarters [][4]int, rotate func(bits int, v string)) {
	for _, step := range []struct{ sum, addend, target, bits int }{{0, 1, 3, 16}, {2, 3, 1, 12}, {0, 1, 3, 8}, {2, 3, 1, 7}} {
		for _, q := range quarters {
			a.op("VPADDD", x[q[step.addend]], x[q[step.sum]], x[q[step.sum]])
		}
		for _, q := range quarters {
			a.op("VPXOR", x[q[step.sum]], x[q[step.target]], x[q[step.target]])
		}
		for _, q := range quarters {
			rotate(step.bits, x[q[step.target]])
		}
	}
}

func (a *asm) tenTimes(doubleRound func()) {
	a.op("MOVL", "$10", "AX")
	a.op("PCALIGN", "$32")
	a.label("double")
	doubleRound()
	a.op("DECL", "AX")
	a.op("JNE", "double")
}

func (a *asm) endStreams() {
	a.op("CMPQ", "SI", "DI")
	a.op("JNE", "group")
	a.end()
}
