package aead

import (
	"crypto/cipher"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// BenchmarkSealOpen reports the mean time of a Seal or an Open for one packet.
// x/crypto is given its ciphers ready made.
func BenchmarkSealOpen(b *testing.B) {
	rng := rand.New(rand.NewPCG(1, 2))
	run := func(name string, jobs []Job) {
		report := func(b *testing.B) {
			b.ReportMetric(float64(b.Elapsed())/float64(2*b.N*len(jobs)), "ns/packet")
		}
		b.Run(name+"/xcrypto", func(b *testing.B) {
			ciphers, nonces := make([]cipher.AEAD, len(jobs)), make([][]byte, len(jobs))
			for i, j := range jobs {
				ciphers[i], nonces[i] = reference(b, j)
			}
			for b.Loop() {
				for i, j := range jobs {
					ciphers[i].Seal(j.Data[:0], nonces[i], text(j), nil)
					if _, err := ciphers[i].Open(j.Data[:0], nonces[i], j.Data, nil); err != nil {
						b.Fatal(err)
					}
				}
			}
			report(b)
		})
		for _, path := range paths() {
			b.Run(name+"/"+path, func(b *testing.B) {
				force(b, path)
				batch := new(Batch)
				for b.Loop() {
					batch.Seal(jobs)
					batch.Open(jobs)
				}
				report(b)
			})
		}
	}
	for _, c := range [][2]int{
		{64, 128}, {32, 128}, {45, 1424}, {32, 704},
		{1, 128}, {2, 128}, {3, 128}, {4, 128}, {3, 704}, {4, 704}, {1, 1424}, {2, 1424}, {4, 1424},
	} {
		run(fmt.Sprintf("%dx%d", c[0], c[1]), newJobs(rng, slices.Repeat(c[1:], c[0])...))
	}
	run("mixed", newJobs(rng, slices.Repeat([]int{64, 1424, 64, 576, 64, 64, 576, 1424}, 6)...))
}
