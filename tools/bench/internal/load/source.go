package load

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Source is traffic that goes out in bursts.
type Source interface {
	// Burst is the number of packets that each Send sends.
	Burst() int
	Send() error
}

// Cycle sends prebuilt frames, round robin over flows.
type Cycle struct {
	wire        *Wire
	frames      []byte // one round, and the first burst of the next
	size        int
	flows, next int
}

// NewCycle builds a frame with a payload of the given size for each flow.
func NewCycle(wire *Wire, path Path, flows, payload int) *Cycle {
	c := &Cycle{wire: wire, flows: flows}
	zeros := make([]byte, payload)
	for i := range flows + Burst {
		c.frames = path.Frame(c.frames, i%flows, zeros)
	}
	c.size = len(c.frames) / (flows + Burst)
	return c
}

// Burst implements [Source].
func (*Cycle) Burst() int { return Burst }

// Send implements [Source].
func (c *Cycle) Send() error {
	first := c.next
	c.next = (c.next + Burst) % c.flows
	return c.wire.Send(c.frames[first*c.size:][:Burst*c.size], c.size)
}

// Stock sends frames of one size that can each be sent only once.
type Stock struct {
	wire   *Wire
	build  func(dst []byte) []byte
	frames []byte
	size   int
	sent   int // bytes of frames
}

// NewStock returns an empty stock. build appends the next frame to dst.
func NewStock(wire *Wire, build func(dst []byte) []byte) *Stock {
	return &Stock{wire: wire, build: build}
}

// Fill builds frames until n are waiting. Send builds its own when they run out.
func (s *Stock) Fill(n int) {
	s.frames, s.sent = s.frames[:copy(s.frames, s.frames[s.sent:])], 0
	for s.size == 0 || len(s.frames) < n*s.size {
		before := len(s.frames)
		s.frames = s.build(s.frames)
		s.size = len(s.frames) - before
	}
}

// Discard forgets the frames that are waiting.
func (s *Stock) Discard() { s.sent = len(s.frames) }

// Burst implements [Source].
func (*Stock) Burst() int { return Burst }

// Send implements [Source].
func (s *Stock) Send() error {
	if len(s.frames)-s.sent <= Burst*s.size {
		s.Fill(Burst)
	}
	burst := s.frames[s.sent:][:Burst*s.size]
	s.sent += len(burst)
	return s.wire.Send(burst, s.size)
}

// Trains sends trains of datagrams through UDP sockets with segmentation
// offload, round robin over flows.
type Trains struct {
	sockets  []int
	train    []byte
	segments int
	next     int
}

// OpenTrains opens a socket for each flow in the calling thread's namespace.
func OpenTrains(target netip.AddrPort, flows, segments, size int) (*Trains, error) {
	t := &Trains{train: make([]byte, segments*size), segments: segments}
	for range flows {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err == nil {
			t.sockets = append(t.sockets, fd)
			err = errors.Join(
				unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, size),
				unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer),
				unix.Connect(fd, &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())}))
		}
		if err != nil {
			t.Close()
			return nil, fmt.Errorf("open a socket to %s: %w", target, err)
		}
	}
	return t, nil
}

// Close closes the sockets.
func (t *Trains) Close() {
	for _, fd := range t.sockets {
		unix.Close(fd)
	}
}

// Burst implements [Source].
func (t *Trains) Burst() int { return t.segments }

// Send implements [Source].
func (t *Trains) Send() error { return t.SendNumbered(0) }

// SendNumbered sends a train in which every datagram starts with number.
func (t *Trains) SendNumbered(number uint32) error {
	for at := 0; at < len(t.train); at += len(t.train) / t.segments {
		binary.NativeEndian.PutUint32(t.train[at:], number)
	}
	t.next = (t.next + 1) % len(t.sockets)
	// An ICMP error from an earlier contestant fails one send, and only one.
	_, err := unix.Write(t.sockets[t.next], t.train)
	if errors.Is(err, unix.ECONNREFUSED) {
		_, err = unix.Write(t.sockets[t.next], t.train)
	}
	if err != nil {
		return fmt.Errorf("send a train: %w", err)
	}
	return nil
}
