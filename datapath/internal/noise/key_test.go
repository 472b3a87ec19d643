package noise

import (
	"crypto/ecdh"
	"testing"
)

func BenchmarkX25519(b *testing.B) {
	private, public := testKey(1), PublicKey(testKey(2))
	b.Run("shared/weir", func(b *testing.B) {
		var shared [32]byte
		for b.Loop() {
			dh(&shared, private, &public)
		}
	})
	b.Run("shared/ecdh", func(b *testing.B) {
		ours, _ := ecdh.X25519().NewPrivateKey(private[:])
		theirs, _ := ecdh.X25519().NewPublicKey(public[:])
		for b.Loop() {
			_, _ = ours.ECDH(theirs)
		}
	})
	b.Run("public/weir", func(b *testing.B) {
		for b.Loop() {
			PublicKey(private)
		}
	})
	b.Run("public/ecdh", func(b *testing.B) {
		for b.Loop() {
			_, _ = ecdh.X25519().NewPrivateKey(private[:])
		}
	})
}
