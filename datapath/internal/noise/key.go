package noise

import (
	"crypto/subtle"

	"github.com/cloudflare/circl/dh/x25519"

	"weir/internal/spec"
)

// Key is a private, public or preshared key.
type Key = spec.Key

// Secret is the Diffie-Hellman result of our static key and a peer's. It is
// never all zeros, so the zero value can mean "not computed yet".
type Secret [32]byte

// Identity is a tunnel's static key and what follows from it. It does not
// change once made, so any number of goroutines may use it.
type Identity struct {
	Public Key

	private   Key
	start     transcript // of a handshake that we answer
	mac1      macKey
	cookieKey [32]byte
}

// NewIdentity returns the identity of a private key, which need not be clamped.
func NewIdentity(private *Key) *Identity {
	id := &Identity{private: *private, Public: PublicKey(private)}
	id.start = startTranscript(&id.Public)
	id.mac1 = mac1Key(&id.Public)
	id.cookieKey = hash([]byte(labelCookie), id.Public[:])
	return id
}

// Secret costs one X25519 operation, so keep the result. It fails for a key
// of low order, with which no handshake is possible.
func (id *Identity) Secret(peer *Key) (s Secret, ok bool) {
	ok = dh((*[32]byte)(&s), &id.private, peer)
	return s, ok
}

// PublicKey returns the public half of a private key.
func PublicKey(private *Key) (public Key) {
	x25519.KeyGen((*x25519.Key)(&public), (*x25519.Key)(private))
	return public
}

// dh is X25519. It reports false for the all-zero result.
func dh(shared *[32]byte, private, public *Key) bool {
	x25519.Shared((*x25519.Key)(shared), (*x25519.Key)(private), (*x25519.Key)(public))
	return !isZero(shared)
}

func isZero(b *[32]byte) bool {
	var zero [32]byte
	return subtle.ConstantTimeCompare(b[:], zero[:]) == 1
}

// wipe zeroes a secret. Inlined, the stores would be dead and could be removed.
//
//go:noinline
func wipe(secret []byte) { clear(secret) }
