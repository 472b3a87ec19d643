package inet

import (
	"crypto/rand"
	"encoding/binary"

	"github.com/dchest/siphash"
)

// Key is the secret of the flow hash. It keeps senders from aiming their
// flows at one bucket or one slot of a table.
type Key [2]uint64

// NewKey returns a random key.
func NewKey() Key {
	var b [16]byte
	_, _ = rand.Read(b[:]) // never fails
	return Key{binary.LittleEndian.Uint64(b[:]), binary.LittleEndian.Uint64(b[8:])}
}

// Hash is SipHash-2-4 over the client's address, our address, the client's
// port and our port, in network byte order: 12 bytes for IPv4, 36 for IPv6.
// The BPF programs compute the same value.
func (k *Key) Hash(client, local *Addr) uint64 {
	var b [36]byte
	n := 32
	if client.IP.Is4() {
		n = 8
		*(*[4]byte)(b[0:]) = [4]byte(client.IP[12:])
		*(*[4]byte)(b[4:]) = [4]byte(local.IP[12:])
	} else {
		*(*IP)(b[0:]) = client.IP
		*(*IP)(b[16:]) = local.IP
	}
	binary.BigEndian.PutUint16(b[n:], client.Port)
	binary.BigEndian.PutUint16(b[n+2:], local.Port)
	return siphash.Hash(k[0], k[1], b[:n+4])
}

// Bucket maps a hash to one of buckets, which is a power of two.
func Bucket(hash uint64, buckets int) int { return int(hash & uint64(buckets-1)) }
