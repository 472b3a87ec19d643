// Package noise is WireGuard's handshake, Noise IKpsk2, with its message
// layouts, cookies and rate limit.
//
// It does no I/O, reads no clock and draws no random numbers. Every now is a
// monotonic time since an origin that the caller chooses, and is not negative.
// Handshake state is held in plain values without pointers.
package noise

import "encoding/binary"

// Type is the first field of every message.
type Type uint8

// The message types. TypeInvalid never appears on the wire.
const (
	TypeInvalid Type = iota
	TypeInitiation
	TypeResponse
	TypeCookieReply
	TypeData
)

// Sizes in bytes.
const (
	InitiationSize  = 148
	ResponseSize    = 92
	CookieReplySize = 64
	DataHeaderSize  = 16
	TagSize         = 16
	KeepaliveSize   = DataHeaderSize + TagSize // the shortest data message

	macSize = 16
)

// Classify returns the type of a UDP payload and the receiver index it names,
// which is 0 for an initiation. An unknown type, a reserved byte that is set
// or a wrong length gives TypeInvalid.
func Classify(msg []byte) (t Type, receiver uint32) {
	if len(msg) < KeepaliveSize {
		return TypeInvalid, 0
	}
	switch word := binary.LittleEndian.Uint32(msg); {
	case word == uint32(TypeData):
		return TypeData, binary.LittleEndian.Uint32(msg[4:])
	case word == uint32(TypeInitiation) && len(msg) == InitiationSize:
		return TypeInitiation, 0
	case word == uint32(TypeResponse) && len(msg) == ResponseSize:
		return TypeResponse, binary.LittleEndian.Uint32(msg[8:])
	case word == uint32(TypeCookieReply) && len(msg) == CookieReplySize:
		return TypeCookieReply, binary.LittleEndian.Uint32(msg[4:])
	}
	return TypeInvalid, 0
}

// Initiation is the first message of a handshake, as on the wire.
type Initiation [InitiationSize]byte

// Sender is the index that the initiator chose.
func (m *Initiation) Sender() uint32 { return binary.LittleEndian.Uint32(m[4:]) }

func (m *Initiation) ephemeral() *Key   { return (*Key)(m[8:40]) }
func (m *Initiation) static() []byte    { return m[40:88] }
func (m *Initiation) timestamp() []byte { return m[88:116] }

// Response is the second message of a handshake, as on the wire.
type Response [ResponseSize]byte

// Sender is the index that the responder chose.
func (m *Response) Sender() uint32 { return binary.LittleEndian.Uint32(m[4:]) }

// Receiver is the index that the initiator chose.
func (m *Response) Receiver() uint32 { return binary.LittleEndian.Uint32(m[8:]) }

func (m *Response) ephemeral() *Key { return (*Key)(m[12:44]) }
func (m *Response) empty() []byte   { return m[44:60] }

// CookieReply answers an initiation or a response that lacks a valid mac2.
type CookieReply [CookieReplySize]byte

func (m *CookieReply) nonce() []byte  { return m[8:32] }
func (m *CookieReply) cookie() []byte { return m[32:64] }

// PutDataHeader writes the first DataHeaderSize bytes of a data message.
func PutDataHeader(msg []byte, receiver uint32, counter uint64) {
	binary.LittleEndian.PutUint64(msg[8:], counter)
	binary.LittleEndian.PutUint64(msg, uint64(TypeData)|uint64(receiver)<<32)
}

// DataCounter returns the counter of a data message.
func DataCounter(msg []byte) uint64 { return binary.LittleEndian.Uint64(msg[8:]) }

// putStart writes the type and the index that follows it.
func putStart(msg []byte, t Type, index uint32) {
	binary.LittleEndian.PutUint32(msg, uint32(t))
	binary.LittleEndian.PutUint32(msg[4:], index)
}

// mac1Of returns the mac1 field of an initiation or a response, and the bytes
// that it covers.
func mac1Of(msg []byte) (field *[macSize]byte, covered []byte) {
	return mac2Of(msg[:len(msg)-macSize])
}

// mac2Of is mac1Of for mac2.
func mac2Of(msg []byte) (field *[macSize]byte, covered []byte) {
	n := len(msg) - macSize
	return (*[macSize]byte)(msg[n:]), msg[:n]
}

// hasMACs reports whether msg has the length of a message that ends in MACs.
func hasMACs(msg []byte) bool { return len(msg) == InitiationSize || len(msg) == ResponseSize }
