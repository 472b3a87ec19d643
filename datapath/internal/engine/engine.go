// Package engine does a worker's I/O, through io_uring or through epoll with
// recvmmsg and sendmmsg.
//
// A worker goes round: Wait, Deliver, then Outbox.Settle. Everything but the
// Bell belongs to that worker's locked thread.
package engine

import (
	"time"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Kind says what a Socket is for. Each kind has buffers of its own, so that
// none can starve another.
type Kind uint8

// The kinds.
const (
	Listener Kind = iota
	Upstream
	TUN
	kinds
)

// Socket is a UDP socket or a TUN queue.
type Socket struct {
	FD   int
	ID   uint32 // the owner's name for it
	Kind Kind

	state  socketState
	served bool // by its present receive
	slot   int32
}

type socketState uint8

const (
	unwatched socketState = iota
	waiting               // watched, with no receive in the kernel
	armed
	cancelling
)

// Watched reports whether an engine may still deliver packets of s.
func (s *Socket) Watched() bool { return s.state != unwatched }

// Packet is a datagram, a train of datagrams, or one read from a TUN.
type Packet struct {
	// Data may be changed in place, and is valid until the Outbox settles.
	Data []byte
	// Segment is the size of each datagram but the last, which may be
	// shorter. It is len(Data) for a lone datagram.
	Segment int
	Remote  inet.Addr
	Local   inet.IP // zero unless the socket asked for it
	TOS     uint8
}

// Count is the number of datagrams in p.
func (p *Packet) Count() int { return segments(len(p.Data), p.Segment) }

func segments(size, segment int) int {
	if size <= segment {
		return 1
	}
	return (size + segment - 1) / segment
}

// Handler is the worker, as its engine sees it.
type Handler interface {
	// Receive must not keep p, only p.Data.
	Receive(s *Socket, p *Packet)
	// Settle finishes with every packet so far, and settles the Outbox.
	Settle()
}

// Engine moves packets between sockets and a Handler.
type Engine interface {
	// Watch starts receiving from s.
	Watch(s *Socket) error
	// Unwatch stops receiving from s. Packets that have left the socket's queue
	// are still delivered; after the last, s is no longer Watched.
	Unwatch(s *Socket)
	// Wait returns when there is something to Deliver, the Bell has rung or
	// the timeout has passed, or earlier. The Outbox must be settled.
	Wait(timeout time.Duration) error
	// Deliver passes what has arrived to h.
	Deliver(h Handler)
	// Sync makes the next Wait and Deliver include every packet that has left
	// a socket's queue by now.
	Sync()
	// Register pins the buffers that packets are sent from, which spares the
	// kernel work. The engine works without it.
	Register() error
	Outbox() *Outbox
	// Close lets go of every socket, and closes none.
	Close()
}

// Config shapes an Engine.
type Config struct {
	Engine     spec.Engine // not auto
	Sockets    int         // the most that it will watch
	Bell       *Bell
	Drops      *drop.Counts
	NoGSO      bool
	NoZeroCopy bool

	// For sqpoll.
	PollerCPU   int    // negative: not pinned
	SharePoller Engine // nil: a poller of its own
}

// New makes an engine for the calling thread.
func New(c Config) (Engine, error) {
	if c.Engine == spec.EngineMmsg {
		return newMmsg(c)
	}
	return newRing(c)
}
