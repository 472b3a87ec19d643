package engine

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

const (
	maxMessages = 256
	maxPieces   = 2048
	// Older kernels take 64 segments. Near 64 KiB a train is cut up in software.
	maxTrainSegments = 64
	maxTrainBytes    = 65400
	// Lone datagrams are joined into a train only if they fit an Ethernet frame.
	maxJoinedSegment = 1472
)

// Path is the way of a datagram.
type Path struct {
	Remote inet.Addr
	Local  inet.IP // zero: the socket's or the route's address
	TOS    uint8
}

// message is one system call's worth of data.
type message struct {
	socket        *Socket
	path          Path
	first, pieces int // in Outbox.pieces
	size, segment int
	packets       int
	name          [nameSpace]byte
	control       [controlSpace]byte
}

// Outbox gathers a worker's sends. Sends never wait, since one that was tried
// again later would be overtaken; what the kernel refuses is a counted drop.
// Data must stay as it is until the Outbox settles.
type Outbox struct {
	Sent     stats.Traffic
	ZeroCopy stats.ZeroCopy
	OnLoss   LossFunc // may be nil

	transmit func() // the engine's: sends every message, and reports each failure
	drops    *drop.Counts
	buffers  buffers
	noGSO    bool

	messages []message
	pieces   []unix.Iovec
	trains   trainLog
	limits   pathLimits
	lender   lender

	scratch     []byte
	nextScratch int
}

func newOutbox(c Config, b buffers, transmit func()) *Outbox {
	return &Outbox{
		transmit: transmit, drops: c.Drops, buffers: b, noGSO: c.NoGSO, lender: lender{off: c.NoZeroCopy},
		messages: make([]message, 0, maxMessages), pieces: make([]unix.Iovec, 0, maxPieces),
	}
}

// Send queues data, a datagram or a train of segment-byte datagrams.
func (o *Outbox) Send(s *Socket, path *Path, data []byte, segment int) {
	if len(data) <= segment {
		o.add(s, path, data, len(data), 1)
		return
	}
	step := segment
	if o.maySegment(path, segment) {
		step *= max(1, min(maxTrainSegments, maxTrainBytes/segment))
	}
	for len(data) > 0 {
		part := data[:min(step, len(data))]
		o.add(s, path, part, min(segment, len(part)), segments(len(part), segment))
		data = data[len(part):]
	}
}

func (o *Outbox) maySegment(path *Path, segment int) bool {
	return !o.noGSO && o.limits.allow(&path.Remote.IP, segment)
}

func (o *Outbox) add(s *Socket, path *Path, data []byte, segment, packets int) {
	o.Sent.Count(packets, len(data))
	if n := len(o.messages); n > 0 && o.messages[n-1].socket == s && o.join(&o.messages[n-1], path, data, segment, packets) {
		return
	}
	if o.trains.couldOvertake(s, &path.Remote, segment, packets) {
		o.Flush()
	}
	m := o.next(s, 1)
	m.path, m.size, m.segment, m.packets = *path, len(data), segment, packets
	o.pieces = append(o.pieces, piece(data))
	if packets > 1 {
		o.trains.note(s, &path.Remote, segment)
	}
}

// join appends data to m, the last message, if the two make one train.
func (o *Outbox) join(m *message, path *Path, data []byte, segment, packets int) bool {
	fits := segment == m.segment || packets == 1 && segment < m.segment
	if !fits || m.path != *path || segment == 0 || m.size != m.packets*m.segment || m.segment > maxJoinedSegment ||
		m.packets+packets > maxTrainSegments || m.size+len(data) > maxTrainBytes ||
		len(o.pieces) == maxPieces || !o.maySegment(path, m.segment) {
		return false
	}
	last := &o.pieces[len(o.pieces)-1]
	if uintptr(unsafe.Pointer(last.Base))+uintptr(last.Len) == uintptr(unsafe.Pointer(&data[0])) {
		last.Len += uint64(len(data))
	} else {
		o.pieces = append(o.pieces, piece(data))
		m.pieces++
	}
	m.size += len(data)
	m.packets += packets
	o.trains.note(m.socket, &path.Remote, m.segment)
	return true
}

func (o *Outbox) next(s *Socket, pieces int) *message {
	if len(o.messages) == maxMessages || len(o.pieces)+pieces > maxPieces {
		o.Flush()
	}
	o.messages = o.messages[:len(o.messages)+1]
	m := &o.messages[len(o.messages)-1]
	m.socket, m.first, m.pieces = s, len(o.pieces), pieces
	return m
}

func piece(data []byte) unix.Iovec {
	return unix.Iovec{Base: unsafe.SliceData(data), Len: uint64(len(data))}
}

// Write queues one write to a TUN, which stands for a number of packets.
func (o *Outbox) Write(s *Socket, parts [][]byte, packets int) {
	m := o.next(s, len(parts))
	m.size, m.packets = 0, packets
	for _, part := range parts {
		o.pieces = append(o.pieces, piece(part))
		m.size += len(part)
	}
	o.Sent.Count(packets, m.size)
}

// Reserve returns size bytes, at most 64 KiB, to build a packet in. They last
// until the Outbox settles. It returns nil if it must settle first.
func (o *Outbox) Reserve(size int) []byte {
	for len(o.scratch) < size {
		if o.nextScratch == scratchBuffers {
			return nil
		}
		if o.lender.lent[o.nextScratch] == 0 {
			o.scratch = o.buffers.get(o.nextScratch)
		}
		o.nextScratch++
	}
	space := o.scratch[:size:size]
	o.scratch = o.scratch[size:]
	return space
}

// Flush sends what is queued.
func (o *Outbox) Flush() {
	if len(o.messages) == 0 {
		return
	}
	o.transmit()
	o.messages, o.pieces = o.messages[:0], o.pieces[:0]
	o.trains.reset()
}

// Settle sends what is queued and takes back what was reserved.
func (o *Outbox) Settle() {
	o.Flush()
	o.scratch, o.nextScratch = nil, 0
}

// describe fills h in for sendmsg.
func (o *Outbox) describe(m *message, h *unix.Msghdr) {
	h.Name, h.Namelen = &m.name[0], uint32(putName(&m.name, &m.path.Remote))
	h.Iov, h.Iovlen = &o.pieces[m.first], uint64(m.pieces)
	segment := 0
	if m.packets > 1 {
		segment = m.segment
	}
	h.Control, h.Controllen = &m.control[0], uint64(putControl(&m.control, &m.path, segment))
}
