// Command gen writes package aead's assembly into the current directory.
package main

import (
	"fmt"
	"os"
)

func main() {
	for name, text := range files() {
		if err := os.WriteFile(name, text, 0o644); err != nil { //nolint:gosec // source code is for all to read
			fmt.Fprintln(os.Stderr, "gen:", err)
			os.Exit(1)
		}
	}
}

func files() map[string][]byte {
	return map[string][]byte{
		"chacha_avx2_amd64.s":   assemble(ymm, chachaAVX2),
		"chacha_avx512_amd64.s": assemble(zmm, chachaAVX512),
		"poly_avx2_amd64.s":     assemble(ymm, polyAVX2),
		"poly_avx512_amd64.s":   assemble(zmm, polyAVX512),
	}
}
