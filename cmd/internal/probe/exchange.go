package probe

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"weir/datapath"
	"weir/internal/spec"
)

// exchange is one probe over UDP, without the I/O.
type exchange struct {
	request []byte
	// judge returns nil for the reply of a healthy server. After a strayError
	// the right reply may still come; any other error is the server's answer.
	judge func(reply []byte) error
}

// strayError describes a datagram that is not the reply to the request.
type strayError string

func (e strayError) Error() string { return string(e) }

func newExchange(p *spec.Probe) (exchange, error) {
	switch p.Kind {
	case spec.ProbeDNS:
		return dnsExchange(p.Name, p.Type, random(2)), nil
	case spec.ProbeSTUN:
		return stunExchange(random(12)), nil
	case spec.ProbeQUIC:
		return quicExchange(random(16)), nil
	case spec.ProbeWireGuard:
		return wireGuardExchange(p)
	default:
		return textExchange(p.Send, p.Expect), nil
	}
}

func random(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.Read(b) // never fails
	return b
}

func textExchange(send, expect string) exchange {
	return exchange{[]byte(send), func(reply []byte) error {
		if !bytes.Contains(reply, []byte(expect)) {
			return strayError(fmt.Sprintf("the reply %.32q lacks what is expected", reply))
		}
		return nil
	}}
}

func wireGuardExchange(p *spec.Probe) (exchange, error) {
	initiation, answers, err := datapath.Knock(p.PrivateKey, p.PublicKey, p.PresharedKey)
	return exchange{initiation, func(reply []byte) error {
		if !answers(reply) {
			return strayError("the reply does not complete the handshake; check the preshared key")
		}
		return nil
	}}, err
}

// stunExchange is a Binding request (RFC 5389, section 6) with a 12-byte ID.
func stunExchange(id []byte) exchange {
	const header, success, failure = 20, 0x0101, 0x0111
	request := slices.Concat([]byte{0, 1, 0, 0, 0x21, 0x12, 0xa4, 0x42}, id)
	return exchange{request, func(reply []byte) error {
		if len(reply) >= header && bytes.Equal(reply[4:header], request[4:]) && int(binary.BigEndian.Uint16(reply[2:])) == len(reply)-header {
			switch binary.BigEndian.Uint16(reply) {
			case success:
				return nil
			case failure:
				return stunError(reply[header:])
			}
		}
		return strayError("the reply is no STUN response to the request")
	}}
}

func stunError(attributes []byte) error {
	const errorCode = 0x0009
	for len(attributes) >= 8 {
		if binary.BigEndian.Uint16(attributes) == errorCode {
			return fmt.Errorf("STUN error %d", int(attributes[6]&7)*100+int(attributes[7]))
		}
		padded := (int(binary.BigEndian.Uint16(attributes[2:])) + 3) &^ 3
		attributes = attributes[min(4+padded, len(attributes)):]
	}
	return errors.New("STUN error")
}

// quicExchange offers a reserved version, which a server answers with Version
// Negotiation (RFC 8999, section 6). ids holds two 8-byte connection IDs.
func quicExchange(ids []byte) exchange {
	const smallestInitial = 1200
	theirs, ours := slices.Concat([]byte{8}, ids[:8]), slices.Concat([]byte{8}, ids[8:])
	request := make([]byte, smallestInitial)
	copy(request, slices.Concat([]byte{0xc0, 0x1a, 0x2a, 0x3a, 0x4a}, theirs, ours))
	want := slices.Concat([]byte{0, 0, 0, 0}, ours, theirs)
	return exchange{request, func(reply []byte) error {
		if len(reply) > 0 && reply[0]&0x80 != 0 {
			if versions, ok := bytes.CutPrefix(reply[1:], want); ok && len(versions) > 0 && len(versions)%4 == 0 {
				return nil
			}
		}
		return strayError("the reply is no QUIC version negotiation")
	}}
}
