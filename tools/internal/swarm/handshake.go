package swarm

import (
	"crypto/cipher"
	"crypto/hmac"
	"encoding/binary"
	"slices"
	"time"

	"golang.org/x/crypto/blake2s"
	"golang.org/x/crypto/chacha20poly1305"
	"golang.zx2c4.com/wireguard/device"
)

const (
	macSize   = blake2s.Size128
	tai64Base = 0x400000000000000a
	// Timestamps count in ticks, of which each is longer than the 2^24 ns that
	// a timestamp can tell apart.
	ticksPerSecond = 50
	tick           = uint64(time.Second / ticksPerSecond)
)

// transcript is the chaining key and the hash of a Noise handshake.
type transcript struct{ chain, hash [32]byte }

func newTranscript(responder Key) transcript {
	t := transcript{chain: hash([]byte(device.NoiseConstruction))}
	t.hash = hash(t.chain[:], []byte(device.WGIdentifier))
	t.mixHash(responder[:])
	return t
}

func (t *transcript) mixHash(b []byte) { t.hash = hash(t.hash[:], b) }

func (t *transcript) mixEphemeral(public Key) {
	device.KDF1(&t.chain, t.chain[:], public[:])
	t.mixHash(public[:])
}

func (t *transcript) mixSecret(secret Key) (key [32]byte) {
	device.KDF2(&t.chain, &key, t.chain[:], secret[:])
	return key
}

func (t *transcript) seal(dst []byte, key Key, plain []byte) []byte {
	out := aead(key).Seal(dst, nonce(0), plain, t.hash[:])
	t.mixHash(out[len(dst):])
	return out
}

// Initiation appends a new initiation of peer i to dst. It takes no curve
// operation. Only the response to a peer's latest initiation is accepted.
func (s *Swarm) Initiation(dst []byte, i int, now time.Time) []byte {
	p := &s.peers[i]
	p.pending, p.handshake = true, s.opening
	p.index += MaxPeers
	p.stamp = max(p.stamp+1, uint64(now.UnixNano())/tick)
	stamp := binary.BigEndian.AppendUint64(nil, tai64Base+p.stamp/ticksPerSecond)
	stamp = binary.BigEndian.AppendUint32(stamp, uint32(p.stamp%ticksPerSecond*tick)&^(1<<24-1))

	start := len(dst)
	dst = binary.LittleEndian.AppendUint32(dst, device.MessageInitiationType)
	dst = binary.LittleEndian.AppendUint32(dst, p.index)
	dst = append(dst, s.ephemeralPublic[:]...)
	dst = p.handshake.seal(dst, s.staticKey, p.public[:])
	dst = p.handshake.seal(dst, p.handshake.mixSecret(p.static), stamp)

	p.mac1 = mac(s.mac1Key[:], dst[start:])
	dst = append(dst, p.mac1[:]...)
	var mac2 [macSize]byte
	if p.cookie != nil {
		mac2 = mac(p.cookie, dst[start:])
	}
	return append(dst, mac2[:]...)
}

func (s *Swarm) takeResponse(p *peer, msg []byte) error {
	ephemeral, empty, mac1 := Key(msg[12:44]), msg[44:60], msg[60:76]
	macKey := hash([]byte(device.WGLabelMAC1), p.public[:])
	if want := mac(macKey[:], msg[:60]); !hmac.Equal(mac1, want[:]) {
		return ErrForged
	}
	t := p.handshake
	t.mixEphemeral(ephemeral)
	for _, private := range []Key{s.ephemeral, p.private} {
		secret, ok := private.shared(ephemeral)
		if !ok {
			return ErrForged
		}
		t.mixSecret(secret)
	}
	var tau, key [32]byte
	device.KDF3(&t.chain, &tau, &key, t.chain[:], p.preshared[:])
	t.mixHash(tau[:])
	if _, err := aead(key).Open(nil, nonce(0), empty, t.hash[:]); err != nil {
		return ErrForged
	}
	device.KDF2((*[32]byte)(&p.send), (*[32]byte)(&p.recv), t.chain[:], nil)
	p.pending, p.live = false, true
	p.remote, p.counter = binary.LittleEndian.Uint32(msg[4:]), 0
	return nil
}

func (s *Swarm) takeCookie(p *peer, msg []byte) error {
	cookie, err := must(chacha20poly1305.NewX(s.cookieKey[:])).Open(nil, msg[8:32], msg[32:], p.mac1[:])
	if err != nil {
		return ErrForged
	}
	p.cookie = cookie
	return nil
}

func hash(parts ...[]byte) [32]byte { return blake2s.Sum256(slices.Concat(parts...)) }

func mac(key, msg []byte) [macSize]byte {
	h := must(blake2s.New128(key))
	h.Write(msg)
	return [macSize]byte(h.Sum(nil))
}

func aead(key Key) cipher.AEAD { return must(chacha20poly1305.New(key[:])) }

func nonce(counter uint64) []byte {
	return binary.LittleEndian.AppendUint64(make([]byte, 4, chacha20poly1305.NonceSize), counter)
}

// must is for constructors that fail only on a key of the wrong size.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
