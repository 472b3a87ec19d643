//go:build !purego

package aead

import "golang.org/x/sys/cpu"

// stream asks for size bytes at data to be XORed with ChaCha20's keystream,
// from the given block on. size is not zero.
type stream struct {
	key     *[32]byte
	counter uint64
	data    *byte
	size    int
	block   int
}

// mac asks for the AEAD's Poly1305 tag of size bytes at data. The 16 bytes
// after them must be readable. The assembly relies on the order of the fields.
type mac struct {
	key  [32]byte
	data *byte
	size int
	tag  [TagSize]byte
}

// kernel is one instruction set's code. Its running time depends on sizes only.
type kernel uint8

const (
	noKernel kernel = iota
	avx2
	avx512
)

const maxPolyLanes = 8

// bestKernel asks for IFMA with AVX-512, and so also passes over the first
// processors with AVX-512, which slow their clock for it.
func bestKernel() kernel {
	switch x := &cpu.X86; {
	case !x.HasAVX2:
		return noKernel
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512IFMA && x.HasBMI2:
		return avx512
	}
	return avx2
}

func (k kernel) xor(streams []stream) {
	switch {
	case len(streams) == 0:
	case k == avx512:
		xorAVX512(&streams[0], len(streams))
	default:
		xorAVX2(&streams[0], len(streams))
	}
}

// poly computes the tags of the first n macs. It overwrites the next ones, up
// to a multiple of maxPolyLanes, to fill its last vector.
func (k kernel) poly(macs []mac, n int) {
	for i := n; i%maxPolyLanes != 0; i++ {
		macs[i].data, macs[i].size = &macs[i].key[0], 0
	}
	if k == avx512 {
		for i := 0; i < n; i += 8 {
			polyAVX512((*[8]mac)(macs[i:]))
		}
		return
	}
	for i := 0; i < n; i += 4 {
		polyAVX2((*[4]mac)(macs[i:]))
	}
}

//go:noescape
func xorAVX2(streams *stream, n int)

//go:noescape
func xorAVX512(streams *stream, n int)

//go:noescape
func polyAVX2(macs *[4]mac)

//go:noescape
func polyAVX512(macs *[8]mac)
