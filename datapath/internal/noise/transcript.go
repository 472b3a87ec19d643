package noise

import (
	"crypto/cipher"

	"golang.org/x/crypto/blake2s"
	"golang.org/x/crypto/chacha20poly1305"
)

const (
	construction = "Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s"
	identifier   = "WireGuard v1 zx2c4 Jason@zx2c4.com"
)

var (
	initialChain = hash([]byte(construction), nil)
	initialHash  = hash(initialChain[:], []byte(identifier))
	zeroNonce    [chacha20poly1305.NonceSize]byte
)

// transcript is Noise's symmetric state: the chaining key, the hash of all
// that was sent, and the key for the next sealed field.
type transcript struct {
	chain, hash, key [32]byte
}

func startTranscript(responder *Key) transcript {
	return transcript{chain: initialChain, hash: hash(initialHash[:], responder[:])}
}

func (t *transcript) mixHash(data []byte) { t.hash = hash(t.hash[:], data) }

func (t *transcript) mixEphemeral(public *Key) {
	kdf(&t.chain, public[:], &t.chain)
	t.mixHash(public[:])
}

func (t *transcript) mixSecret(secret *[32]byte) bool {
	kdf(&t.chain, secret[:], &t.chain, &t.key)
	return !isZero(secret)
}

func (t *transcript) mixDH(private, public *Key) bool {
	var shared [32]byte
	defer wipe(shared[:])
	return dh(&shared, private, public) && t.mixSecret(&shared)
}

func (t *transcript) mixPreshared(psk *Key) {
	var tau [32]byte
	kdf(&t.chain, psk[:], &t.chain, &tau, &t.key)
	t.mixHash(tau[:])
	wipe(tau[:])
}

// seal fills field, which is TagSize longer than plain.
func (t *transcript) seal(field, plain []byte) {
	ad := t.hash                                         // a copy, or all of t would escape to the heap
	t.aead().Seal(field[:0], zeroNonce[:], plain, ad[:]) //nolint:gosec // each key seals one field
	t.mixHash(field)
}

// open fills plain, which is TagSize shorter than field.
func (t *transcript) open(plain, field []byte) bool {
	ad := t.hash
	_, err := t.aead().Open(plain[:0], zeroNonce[:], field, ad[:])
	t.mixHash(field)
	return err == nil
}

func (t *transcript) aead() cipher.AEAD { return must(chacha20poly1305.New(t.key[:])) }

// split derives the transport keys.
func (t *transcript) split(toResponder, toInitiator *[32]byte) {
	kdf(&t.chain, nil, toResponder, toInitiator)
}

//go:noinline
func (t *transcript) wipe() { *t = transcript{} }

// must unwraps a constructor that accepts every 32-byte key.
func must(a cipher.AEAD, err error) cipher.AEAD {
	if err != nil {
		panic(err)
	}
	return a
}

// hash is BLAKE2s-256 of a followed by b.
func hash(a, b []byte) [32]byte {
	var buf [2 * blake2s.BlockSize]byte
	defer wipe(buf[:])
	return blake2s.Sum256(append(append(buf[:0], a...), b...))
}

// hmac is HMAC-BLAKE2s (RFC 2104). Unlike crypto/hmac it leaves no key on the heap.
func hmac(key *[32]byte, data []byte) [32]byte {
	var pad [blake2s.BlockSize]byte
	copy(pad[:], key[:])
	for i := range pad {
		pad[i] ^= 0x36
	}
	inner := hash(pad[:], data)
	for i := range pad {
		pad[i] ^= 0x36 ^ 0x5c
	}
	defer wipe(pad[:])
	defer wipe(inner[:])
	return hash(pad[:], inner[:])
}

// kdf is HKDF (RFC 5869) with no info. An output may be salt itself.
func kdf(salt *[32]byte, input []byte, outputs ...*[32]byte) {
	prk := hmac(salt, input)
	var block [33]byte // the previous output, then a counter
	from := 32
	for _, out := range outputs {
		block[32]++
		*out = hmac(&prk, block[from:])
		copy(block[:], out[:])
		from = 0
	}
	wipe(prk[:])
	wipe(block[:])
}
