// Package tunnel terminates WireGuard.
//
// A Gateway is shared by a node's workers, a Device is one tunnel, and a
// Worker is one worker's part. A peer belongs to a Bucket, and only that
// bucket's owner touches its keys, counters and timers. The package does no
// I/O and its Workers read no clock.
package tunnel

import (
	"crypto/rand"
	"encoding/binary"
	"sync/atomic"
	"time"

	"weir/datapath/internal/noise"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Steering learns where each receiver index belongs. Any goroutine may call it.
type Steering interface {
	SetIndex(index uint32, bucket int)
	ClearIndex(index uint32)
}

const (
	// Handshake work waits in two queues of this size, so that strangers cannot
	// crowd out our own initiations.
	handshakeQueue = 4096
	// From loadThreshold queued messages on, and for loadMemory after, senders
	// must prove their address with a cookie.
	loadThreshold = handshakeQueue / 8
	loadMemory    = time.Second
)

// Gateway is what all tunnels and workers of a node share.
type Gateway struct {
	sessions []atomic.Pointer[session] // by index % spec.IndexSlots
	steering Steering                  // may be nil
	issuer   noise.Issuer
	limiter  *noise.Limiter
	wall     func() time.Time

	received, own chan *handshake
	inFlight      atomic.Int32 // handshakes between a worker and their peer's owner
	loadedUntil   atomic.Int64
	upgrading
	stagedBytes atomic.Int64

	// The controller's.
	peersIn    []int // by bucket
	peers      int
	nextBucket int
}

// NewGateway makes a gateway. Its handshakes need goroutines that Serve.
func NewGateway(buckets int, steering Steering) *Gateway {
	var seed [32]byte
	random(seed[:])
	return &Gateway{
		sessions: make([]atomic.Pointer[session], spec.IndexSlots), steering: steering, wall: time.Now,
		issuer: noise.NewIssuer(&seed), limiter: noise.NewLimiter(inet.NewKey(), noise.DefaultRate, noise.DefaultBurst),
		received: make(chan *handshake, handshakeQueue), own: make(chan *handshake, handshakeQueue),
		peersIn: make([]int, buckets),
	}
}

// PeersIn is the number of peers in a bucket. Controller only.
func (g *Gateway) PeersIn(bucket int) int { return g.peersIn[bucket] }

func random(b []byte) { _, _ = rand.Read(b) } // never fails

func (g *Gateway) slot(index uint32) *atomic.Pointer[session] {
	return &g.sessions[index%spec.IndexSlots]
}

// newSession draws an index for p. It returns nil if the table is nearly full,
// which takes four sessions for each of spec.MaxPeers.
func (g *Gateway) newSession(p *Peer) *session {
	s := &session{peer: p, bucket: p.bucket, device: p.device}
	for range 1024 {
		var b [4]byte
		random(b[:])
		if s.index = binary.LittleEndian.Uint32(b[:]); s.index != 0 && g.mayDraw(s.index) && g.list(s) {
			return s
		}
	}
	return nil
}

func (g *Gateway) list(s *session) bool {
	if !g.slot(s.index).CompareAndSwap(nil, s) {
		return false
	}
	if g.steering != nil {
		g.steering.SetIndex(s.index, int(s.bucket))
	}
	return true
}

// retire frees the index of s, which may be nil, and erases its keys.
func (g *Gateway) retire(s *session) {
	if s == nil {
		return
	}
	if g.steering != nil {
		g.steering.ClearIndex(s.index) // before another session can take the slot
	}
	g.slot(s.index).Store(nil)
	if s.pending != nil {
		s.pending.Wipe()
	}
	s.keyed, s.keys, s.pending = false, noise.Keys{}, nil
}
