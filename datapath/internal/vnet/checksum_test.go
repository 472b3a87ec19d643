package vnet

import (
	"bytes"
	"testing"
)

func TestSums(t *testing.T) {
	sizes := []int{9000, 65534, 65535, 65535 + ip6Size}
	for n := range 600 {
		sizes = append(sizes, n)
	}
	const most = 1 << 17
	for _, source := range [][]byte{random(1, most), bytes.Repeat([]byte{0xff}, most), make([]byte, most)} {
		for _, n := range sizes {
			b := source[n%33:][:n]
			want := uint32(slowSum(b))
			dst := bytes.Repeat([]byte{0xa5}, n+64)
			if got := [3]uint32{sum(b), sumPortable(b), copySum(dst[32:], b)}; got != [3]uint32{want, want, want} {
				t.Fatalf("%d bytes: got %#x, want %#x", n, got, want)
			}
			if !bytes.Equal(dst[32:][:n], b) || bytes.Count(dst[:32], []byte{0xa5})+bytes.Count(dst[32+n:], []byte{0xa5}) != 64 {
				t.Fatalf("%d bytes: bad copy", n)
			}
		}
	}
}

func BenchmarkSum(b *testing.B) {
	src, dst := random(1, 1380), make([]byte, 1380)
	for name, f := range map[string]func(){
		"sum":      func() { sum(src) },
		"copySum":  func() { copySum(dst, src) },
		"portable": func() { sumPortable(src) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(src)))
			for b.Loop() {
				f()
			}
		})
	}
}
