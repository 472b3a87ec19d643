package relay

import (
	"encoding/binary"

	"weir/datapath/internal/hint"
	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/stats"
)

type flowState uint8

const (
	unused flowState = iota
	live
	// A flow that has ended keeps its upstream port for a while, so that late
	// replies do not reach the port's next client.
	resting
)

type flowFlags uint8

const (
	introduced flowFlags = 1 << iota // a PROXY header has been sent
	borrowed                         // its hint is beyond keptCIDs, and goes when the next comes
)

// flow holds no pointer, so the garbage collector never reads the table.
type flow struct {
	client inet.Addr
	local  inet.IP // the address that the client spoke to
	replyKey
	listener uint16
	port     uint16 // the listener's
	slot     uint32 // the backend's, in the Table
	state    flowState
	flags    flowFlags
	choice   stats.Choice

	cidLength uint8  // of the backend's connection IDs; 0 if they are not learned
	cids      uint8  // how many it has added to the hints
	renewed   uint8  // the period in which its hint was last renewed
	mark      uint32 // DNS: the sum of its open queries; QUIC: its connection ID, folded
	offload   uint32 // its place in Bucket.offloads plus one, or 0

	offerAt       clock.Instant // to the kernel, with its next packet after this
	started, seen clock.Instant // a resting flow was seen when it ended
	up, down      stats.Traffic
	hint          hint.ID
}

func (f *flow) answered() bool { return f.down.Packets > 0 }

// replyKey is what a backend's packet tells about its flow.
type replyKey struct {
	backend  inet.Addr
	source   inet.IP // zero: the route's
	upstream uint32  // in Bucket.upstreams
}

// hash needs no secret: only the operator chooses what is in the keys.
func (k *replyKey) hash() uint32 {
	const odd = 0x9e3779b97f4a7c15
	le := binary.LittleEndian
	h := uint64(k.upstream)<<16 | uint64(k.backend.Port)
	for _, word := range [...]uint64{le.Uint64(k.backend.IP[:]), le.Uint64(k.backend.IP[8:]), le.Uint64(k.source[:]), le.Uint64(k.source[8:])} {
		h = (h ^ word) * odd
		h ^= h >> 32
	}
	return uint32(h * odd >> 32)
}

// Flows are allocated in chunks, so a table that grows copies nothing.
const chunkFlows = 16

// slab gives flows numbers that last.
type slab struct {
	chunks []*[chunkFlows]flow
	free   []uint32
	used   int
}

func (s *slab) at(id uint32) *flow { return &s.chunks[id/chunkFlows][id%chunkFlows] }

func (s *slab) limit() uint32 { return uint32(len(s.chunks) * chunkFlows) }

func (s *slab) take() uint32 {
	if len(s.free) == 0 {
		for i := range uint32(chunkFlows) {
			s.free = append(s.free, s.limit()+chunkFlows-1-i)
		}
		s.chunks = append(s.chunks, new([chunkFlows]flow))
	}
	id := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	s.used++
	return id
}

func (s *slab) give(id uint32) {
	*s.at(id) = flow{}
	s.free = append(s.free, id)
	s.used--
}
