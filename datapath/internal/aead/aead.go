// Package aead seals and opens WireGuard's transport data, many packets at a
// time: ChaCha20-Poly1305 (RFC 8439) with no associated data, and a nonce of
// four zero bytes followed by the little-endian counter.
//
// One packet is too short to fill a processor's vectors, so on amd64 the lanes
// are spread over packets, whatever their keys and sizes. Elsewhere, with the
// purego build tag, and for too few packets, x/crypto does the work.
package aead

//go:generate go run ./gen

// TagSize is the length of the tag that ends every Job's Data.
const TagSize = 16

// Job is one packet.
type Job struct {
	Key     *[32]byte
	Counter uint64
	// Data is the text followed by the tag, or by room for it. It is changed
	// in place and must not overlap another Job's.
	Data []byte
	// OK is set by Open. If it is false, Data holds nothing of use.
	OK bool
}

// Batch is one goroutine's scratch space. The zero value is ready for use.
type Batch struct {
	engine engine
}

// Seal encrypts each job and writes its tag. It panics if a job has no room
// for one.
func (b *Batch) Seal(jobs []Job) { b.engine.seal(jobs) }

// Open authenticates and decrypts each job, and sets its OK.
func (b *Batch) Open(jobs []Job) { b.engine.open(jobs) }
