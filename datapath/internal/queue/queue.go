// Package queue holds copies of packets, on their way from one worker to
// another or while their bucket moves.
package queue

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/internal/inet"
)

// Origin says where a packet came in.
type Origin struct {
	Socket uint32 // engine.Socket.ID
	Kind   engine.Kind
}

type header struct {
	size, segment int32 // a negative size skips to the start of the memory
	origin        Origin
	remote        inet.Addr
	local         inet.IP
	tos           uint8
}

const (
	line       = 64
	headerSize = int(unsafe.Sizeof(header{}))
)

// Queue is a ring for one writer and one reader, and needs no lock.
type Queue struct {
	mem []byte

	_         [line]byte
	written   int64 // the writer's own
	published atomic.Int64
	_         [line]byte
	read      int64 // the reader's own
	released  atomic.Int64
}

// New makes a queue of size bytes, a power of two. Pages cost memory once
// they have been used.
func New(size int) (*Queue, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("map a packet queue: %w", err)
	}
	return &Queue{mem: mem}, nil
}

// Close frees the queue.
func (q *Queue) Close() { _ = unix.Munmap(q.mem) }

func recordSize(payload int) int { return (headerSize + payload + line - 1) &^ (line - 1) }

func (q *Queue) at(position int64) (h *header, offset int) {
	offset = int(position) & (len(q.mem) - 1)
	return (*header)(unsafe.Pointer(&q.mem[offset])), offset
}

// Put copies p in, or reports that the queue is full.
func (q *Queue) Put(o Origin, p *engine.Packet) bool {
	h, offset := q.at(q.written)
	size, skip := recordSize(len(p.Data)), 0
	if offset+size > len(q.mem) {
		skip = len(q.mem) - offset
	}
	if int(q.written-q.released.Load())+skip+size > len(q.mem) {
		return false
	}
	if skip > 0 {
		h.size = -1
		q.written += int64(skip)
		h, offset = q.at(q.written)
	}
	*h = header{int32(len(p.Data)), int32(p.Segment), o, p.Remote, p.Local, p.TOS}
	copy(q.mem[offset+headerSize:], p.Data)
	q.written += int64(size)
	return true
}

// Publish shows the reader what was put, and reports whether there was any.
func (q *Queue) Publish() bool {
	if q.published.Load() == q.written {
		return false
	}
	q.published.Store(q.written)
	return true
}

// Drain passes every published packet to take, by way of p. Their data stays
// valid until Release.
func (q *Queue) Drain(p *engine.Packet, take func(Origin, *engine.Packet)) {
	for end := q.published.Load(); q.read < end; {
		h, offset := q.at(q.read)
		if h.size < 0 {
			q.read += int64(len(q.mem) - offset)
			continue
		}
		*p = engine.Packet{Data: q.mem[offset+headerSize:][:h.size], Segment: int(h.segment), Remote: h.remote, Local: h.local, TOS: h.tos}
		take(h.origin, p)
		q.read += int64(recordSize(int(h.size))) // only now, as take may Release
	}
}

// Release gives the writer back the room of what was drained.
func (q *Queue) Release() { q.released.Store(q.read) }

// Reset empties a queue whose writer is also its reader, and returns its
// pages to the system.
func (q *Queue) Reset() {
	if q.written > 0 {
		_ = unix.Madvise(q.mem[:min(int(q.written), len(q.mem))], unix.MADV_DONTNEED) // only advice
	}
	q.written, q.read = 0, 0
	q.published.Store(0)
	q.released.Store(0)
}
