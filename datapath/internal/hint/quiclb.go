package hint

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/subtle"

	"weir/internal/spec"
)

// QUICLB reads server IDs out of connection IDs, by
// draft-ietf-quic-load-balancers-21. Its zero value reads none.
type QUICLB [8]lbConfig

type lbConfig struct {
	server, length int          // of the server ID, and of that with the nonce
	block          cipher.Block // nil: in clear
}

// Scratch is room for decoding, which would otherwise be allocated each time.
type Scratch struct {
	block, left, right [aes.BlockSize]byte
	plain              [MaxCID]byte
}

// NewQUICLB leaves out a configuration that the draft does not allow.
func NewQUICLB(configs []spec.QUICLB) (lb QUICLB) {
	for _, want := range configs {
		c := lbConfig{server: want.ServerIDLength, length: want.ServerIDLength + want.NonceLength}
		var err error
		if want.Key != "" {
			c.block, err = aes.NewCipher([]byte(want.Key))
		}
		if err == nil && uint(want.ID) < 7 && c.server >= 1 && want.NonceLength >= 4 && c.length < MaxCID {
			lb[want.ID] = c
		}
	}
	return lb
}

// ServerID returns nil for a connection ID that is unroutable. The result
// points into cid or s.
func (lb *QUICLB) ServerID(cid []byte, s *Scratch) []byte {
	if len(cid) == 0 {
		return nil
	}
	c := &lb[cid[0]>>5]
	if c.length == 0 || len(cid) <= c.length {
		return nil
	}
	body := cid[1 : 1+c.length]
	switch {
	case c.block == nil:
		return body[:c.server]
	case c.length == aes.BlockSize:
		copy(s.block[:], body)
		c.block.Decrypt(s.plain[:], s.block[:])
	default:
		c.unmix(body, s)
	}
	return s.plain[:c.server]
}

// unmix runs the four-round Feistel network backwards, into s.plain. With an
// odd length the halves share a byte, and each has one nibble of it.
func (c *lbConfig) unmix(body []byte, s *Scratch) {
	half := (c.length + 1) / 2
	left, right := s.left[:half], s.right[:half]
	copy(left, body)
	copy(right, body[c.length-half:])
	trim := func() {
		if c.length%2 == 1 {
			left[half-1] &= 0xf0
			right[0] &= 0x0f
		}
	}
	trim()
	from, to := right, left
	for round := byte(4); round > 0; round-- {
		s.block = [aes.BlockSize]byte{14: byte(c.length), 15: round}
		copy(s.block[:], from)
		c.block.Encrypt(s.block[:], s.block[:])
		subtle.XORBytes(to, to, s.block[:])
		trim()
		from, to = to, from
	}
	clear(s.plain[:])
	copy(s.plain[c.length-half:], right)
	for i, b := range left {
		s.plain[i] |= b
	}
}
