//go:build !purego

package aead

import (
	"bytes"
	"encoding/binary"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"
)

var kernelNames = []string{noKernel: "portable", avx2: "avx2", avx512: "avx512"}

// paths names the choice that the package makes, and every kernel that this
// processor can run.
func paths() []string { return append([]string{"default"}, kernelNames[:bestKernel()+1]...) }

// force sends every job down one path until the test ends.
func force(tb testing.TB, path string) {
	k := slices.Index(kernelNames, path)
	if k < 0 {
		return
	}
	old := active
	tb.Cleanup(func() { active = old })
	if active = (policy{kernel: kernel(k)}); active.kernel == noKernel {
		active.minJobs = never
	}
}

var prime = new(big.Int).Sub(power(130), big.NewInt(5))

func power(n uint) *big.Int { return new(big.Int).Lsh(big.NewInt(1), n) }

func fromLittle(b []byte) *big.Int {
	b = slices.Clone(b)
	slices.Reverse(b)
	return new(big.Int).SetBytes(b)
}

func toLittle(v *big.Int) (b [16]byte) {
	new(big.Int).Mod(v, power(128)).FillBytes(b[:])
	slices.Reverse(b[:])
	return b
}

func clamped(key *[32]byte) *big.Int {
	mask, _ := new(big.Int).SetString("0ffffffc0ffffffc0ffffffc0fffffff", 16)
	return mask.And(mask, fromLittle(key[:16]))
}

// polynomial is Poly1305 of the AEAD's message for text, before s is added.
func polynomial(key *[32]byte, text []byte) *big.Int {
	msg := append(slices.Clone(text), make([]byte, -len(text)&15+8)...)
	msg = binary.LittleEndian.AppendUint64(msg, uint64(len(text)))
	h, r := new(big.Int), clamped(key)
	for block := range slices.Chunk(msg, 16) {
		h.Add(h, fromLittle(block)).Add(h, power(128)).Mul(h, r).Mod(h, prime)
	}
	return h
}

type polyCase struct {
	key  [32]byte
	text []byte
}

func checkPoly(t *testing.T, cases []polyCase) {
	t.Helper()
	for k := avx2; k <= bestKernel(); k++ {
		macs := make([]mac, len(cases)+maxPolyLanes)
		for i, c := range cases {
			data := append(slices.Clone(c.text), bytes.Repeat([]byte{0xff}, TagSize)...)
			macs[i] = mac{key: c.key, data: &data[0], size: len(c.text)}
		}
		k.poly(macs, len(cases))
		for i, c := range cases {
			h := polynomial(&c.key, c.text)
			if want := toLittle(h.Add(h, fromLittle(c.key[16:]))); macs[i].tag != want {
				t.Fatalf("%s: key %x, text %x: tag %x, want %x", kernelNames[k], c.key, c.text, macs[i].tag, want)
			}
		}
	}
}

// extreme fills b with long runs of zero bits and of one bits.
func extreme(rng *rand.Rand, b []byte) {
	clear(b)
	bit, odds := rng.IntN(2), 1<<(4+rng.IntN(10))
	for i := range 8 * len(b) {
		if rng.IntN(odds) == 0 {
			bit ^= 1
		}
		b[i/8] |= byte(bit << (i % 8))
	}
}

func TestPolyWithExtremeLimbs(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	ones := bytes.Repeat([]byte{0xff}, 65535)
	cases := []polyCase{{[32]byte(ones), ones}}
	for range 5000 {
		c := polyCase{text: make([]byte, rng.IntN(200))}
		extreme(rng, c.key[:])
		extreme(rng, c.text)
		cases = append(cases, c)
	}
	checkPoly(t, cases)
}

// Random input never ends near the prime or a limb's edge, so solve for a
// block that lands the sum there.
func TestPolyFinalReduction(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	var cases []polyCase
	for _, edge := range []uint{26, 44, 52, 64, 78, 88, 104, 128, 129, 130} {
		for delta := int64(-12); delta <= 6; delta++ {
			target := new(big.Int).Add(power(edge), big.NewInt(delta))
			for found := 0; found < 8; {
				c := polyCase{text: make([]byte, 32)}
				fill(rng, c.key[:16])
				extreme(rng, c.key[16:])
				fill(rng, c.text[:16])
				// The second block is multiplied by r twice.
				block := new(big.Int).Exp(clamped(&c.key), big.NewInt(-2), prime)
				block.Mul(block, new(big.Int).Sub(target, polynomial(&c.key, c.text))).Mod(block, prime)
				if block.BitLen() <= 128 {
					*(*[16]byte)(c.text[16:]) = toLittle(block)
					cases = append(cases, c)
					found++
				}
			}
		}
	}
	checkPoly(t, cases)
}
