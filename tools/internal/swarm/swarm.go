// Package swarm is a light WireGuard initiator that stands in for very many
// clients at once. It shares no code with weir's own handshake.
//
// It is for tests and benchmarks only: its keys follow from a seed, all its
// peers use one ephemeral key, and it has no timers and no replay window.
package swarm

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/cloudflare/circl/dh/x25519"
	"golang.org/x/crypto/blake2s"
	"golang.zx2c4.com/wireguard/device"
)

// MaxPeers is the size of the largest swarm. A peer's number fills the low
// bits of its receiver index, and a count of its handshakes the rest.
const MaxPeers = 1 << indexBits

const indexBits = 20

// Key is a private, public or preshared key.
type Key [32]byte

// String gives k as a wg-quick file has it.
func (k Key) String() string { return base64.StdEncoding.EncodeToString(k[:]) }

// PrivateKey derives the nth private key of seed.
func PrivateKey(seed string, n int) Key {
	k := Key(blake2s.Sum256(fmt.Appendf(nil, "%s/%d", seed, n)))
	k[0] &= 248
	k[31] = k[31]&127 | 64
	return k
}

// Public is the public key of the private key k.
func (k Key) Public() Key {
	var public x25519.Key
	x25519.KeyGen(&public, (*x25519.Key)(&k))
	return Key(public)
}

// shared is the Diffie-Hellman result, and false if that is all zeros.
func (k Key) shared(public Key) (Key, bool) {
	var secret x25519.Key
	ok := x25519.Shared(&secret, (*x25519.Key)(&k), (*x25519.Key)(&public))
	return Key(secret), ok
}

// Swarm is a set of peers, numbered from 0, of one gateway. Calls that concern
// different peers may run at the same time.
type Swarm struct {
	peers []peer

	// What is the same in every initiation.
	ephemeral, ephemeralPublic Key
	opening                    transcript // up to the sealing of the static key
	staticKey                  Key        // seals it
	mac1Key, cookieKey         Key
}

type peer struct {
	private, public, preshared Key
	static                     Key // shared with the gateway

	pending   bool
	handshake transcript
	index     uint32 // of the latest initiation
	mac1      [macSize]byte
	stamp     uint64 // of the latest initiation, in ticks
	cookie    []byte

	live       bool
	send, recv Key
	remote     uint32
	counter    uint64
}

// New makes n peers of the gateway with the given public key. Peer i has the
// key PrivateKey(seed, i). It takes two curve operations a peer, on all CPUs.
func New(seed string, n int, gateway Key) (*Swarm, error) {
	if n < 1 || n > MaxPeers {
		return nil, fmt.Errorf("a swarm has 1 to %d peers, not %d", MaxPeers, n)
	}
	s := &Swarm{
		peers:     make([]peer, n),
		ephemeral: PrivateKey(seed, -1),
		mac1Key:   hash([]byte(device.WGLabelMAC1), gateway[:]),
		cookieKey: hash([]byte(device.WGLabelCookie), gateway[:]),
	}
	s.ephemeralPublic = s.ephemeral.Public()
	secret, ok := s.ephemeral.shared(gateway)
	if !ok {
		return nil, errors.New("the gateway's public key has low order")
	}
	s.opening = newTranscript(gateway)
	s.opening.mixEphemeral(s.ephemeralPublic)
	s.staticKey = s.opening.mixSecret(secret)

	var wg sync.WaitGroup
	threads := runtime.GOMAXPROCS(0)
	for first := range threads {
		wg.Go(func() {
			for i := first; i < n; i += threads {
				p := &s.peers[i]
				p.private = PrivateKey(seed, i)
				p.public = p.private.Public()
				p.static, _ = p.private.shared(gateway) // its order is checked above
				p.index = uint32(i)
			}
		})
	}
	wg.Wait()
	return s, nil
}

// Len is the number of peers.
func (s *Swarm) Len() int { return len(s.peers) }

// PublicKey is the public key of peer i.
func (s *Swarm) PublicKey(i int) Key { return s.peers[i].public }

// SetPresharedKey gives peer i a preshared key for its next handshake.
func (s *Swarm) SetPresharedKey(i int, key Key) { s.peers[i].preshared = key }

// Live reports whether peer i has finished a handshake.
func (s *Swarm) Live(i int) bool { return s.peers[i].live }

// Kind is the type of a WireGuard message.
type Kind uint32

// The messages that a swarm takes.
const (
	Response    Kind = device.MessageResponseType
	CookieReply Kind = device.MessageCookieReplyType
	Data        Kind = device.MessageTransportType
)

// Errors of Peek and Receive.
var (
	ErrMalformed  = errors.New("not a response, cookie reply or data message")
	ErrUnexpected = errors.New("no peer expects this message")
	ErrForged     = errors.New("the message fails authentication")
)

// Message is what the gateway sent.
type Message struct {
	Kind    Kind
	Peer    int
	Counter uint64 // of Data
	Packet  []byte // of Data: the plaintext with its padding; empty in a keepalive
}

// Peek gives the kind of msg and the peer it is for, without checking more.
func (s *Swarm) Peek(msg []byte) (Message, error) {
	if len(msg) < device.MessageTransportSize {
		return Message{}, ErrMalformed
	}
	kind, index := Kind(binary.LittleEndian.Uint32(msg)), binary.LittleEndian.Uint32(msg[4:])
	switch {
	case kind == Response && len(msg) == device.MessageResponseSize:
		index = binary.LittleEndian.Uint32(msg[8:])
	case kind == CookieReply && len(msg) == device.MessageCookieReplySize, kind == Data:
	default:
		return Message{}, ErrMalformed
	}
	i := int(index % MaxPeers)
	if i >= len(s.peers) {
		return Message{}, ErrUnexpected
	}
	if p := &s.peers[i]; kind != Data && (!p.pending || p.index != index) {
		return Message{}, ErrUnexpected
	}
	return Message{Kind: kind, Peer: i}, nil
}

// Receive acts on a message from the gateway. A response makes its peer live,
// a cookie goes into the peer's later initiations, and data is decrypted in
// place.
func (s *Swarm) Receive(msg []byte) (Message, error) {
	m, err := s.Peek(msg)
	if err != nil {
		return m, err
	}
	p := &s.peers[m.Peer]
	switch m.Kind {
	case Response:
		err = s.takeResponse(p, msg)
	case CookieReply:
		err = s.takeCookie(p, msg)
	case Data:
		m.Counter, m.Packet, err = p.open(msg)
	}
	return m, err
}
