package engine

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/uring"
	"weir/internal/clock"
	"weir/internal/drop"
)

var errNoSlot = errors.New("the ring's file table is full")

func (e *ring) Watch(s *Socket) error {
	if len(e.freeSlots) == 0 {
		if len(e.sockets) == e.maxSlots {
			return errNoSlot
		}
		e.freeSlots = append(e.freeSlots, int32(len(e.sockets)))
		e.sockets = append(e.sockets, nil)
	}
	slot := e.freeSlots[len(e.freeSlots)-1]
	if err := e.SetFile(int(slot), s.FD); err != nil {
		return fmt.Errorf("register a socket with io_uring: %w", err)
	}
	e.freeSlots = e.freeSlots[:len(e.freeSlots)-1]
	e.sockets[slot], s.slot, s.state = s, slot, waiting
	e.unarmed = append(e.unarmed, s)
	return nil
}

func (e *ring) Unwatch(s *Socket) {
	switch s.state {
	case waiting:
		same := func(other *Socket) bool { return other == s }
		e.unarmed, e.served = slices.DeleteFunc(e.unarmed, same), slices.DeleteFunc(e.served, same)
		e.release(s)
	case armed:
		s.state = cancelling
		e.cancel(s)
	case unwatched, cancelling:
	}
}

func (e *ring) cancel(s *Socket) {
	*e.request() = uring.SQE{Op: uring.OpCancel, Flags: uring.SkipSuccess, Addr: e.receiveData(s), UserData: tagCancel | uint64(s.slot)}
}

func (e *ring) release(s *Socket) {
	e.out.Flush() // queued sends may name the slot
	e.fail(e.SetFile(int(s.slot), -1))
	e.sockets[s.slot], s.state = nil, unwatched
	e.freeSlots = append(e.freeSlots, s.slot)
}

// receiveData is the user data of the request that watches s. Before Linux 6.7
// a TUN cannot be read in multishot: it is polled, and read directly.
func (e *ring) receiveData(s *Socket) uint64 {
	if s.Kind == TUN && e.pollTUN {
		return tagReadable | uint64(s.slot)
	}
	return tagReceive | uint64(s.slot)
}

func (e *ring) recycle() {
	var added [kinds]bool
	kept := e.filled[:0]
	for _, id := range e.filled {
		if int(id) < sendBuffers && e.out.lender.lent[id] != 0 {
			kept = append(kept, id)
			continue
		}
		k := kindOfBuffer(int(id))
		e.groups[k].Add(id, e.buffers.get(int(id)))
		added[k] = true
	}
	e.filled = kept
	for k, g := range e.groups {
		if added[k] {
			g.Publish()
		}
	}
}

// arm starts receives, oldest first and no more than there are buffers for,
// so that thousands of ready sockets take turns instead of all failing.
func (e *ring) arm() {
	if !e.bellArmed && !e.polled {
		e.bellArmed = true
		*e.request() = uring.SQE{Op: uring.OpPollAdd, File: int32(e.bell.fd), Len: uring.PollMultishot, OpFlags: unix.POLLIN, UserData: tagBell}
	}
	e.unarmed, e.served = append(e.unarmed, e.served...), e.served[:0]
	if len(e.unarmed) == 0 {
		return
	}
	var started [kinds]int
	kept := e.unarmed[:0]
	for _, s := range e.unarmed {
		if started[s.Kind] == groupBuffers {
			kept = append(kept, s)
			continue
		}
		started[s.Kind]++
		s.state, s.served = armed, false
		// Not by its slot: on older kernels a request that lasts and uses any
		// registered file keeps every file that is unregistered after it open.
		r := uring.SQE{Flags: uring.SelectBuffer, File: int32(s.FD), Buffer: uint16(s.Kind), UserData: e.receiveData(s)}
		switch {
		case s.Kind != TUN:
			r.Op, r.OpBits, r.Addr = uring.OpRecvmsg, uring.RecvMultishot, uring.Address(&e.layout)
		case r.UserData&tagMask == tagReceive:
			r.Op = uring.OpReadMultishot
		default:
			r.Op, r.Flags, r.Buffer, r.OpFlags = uring.OpPollAdd, 0, 0, unix.POLLIN
		}
		*e.request() = r
	}
	e.unarmed = kept
}

func (e *ring) Deliver(h Handler) {
	// Flushes append to done meanwhile; those wait for the next round.
	n := len(e.done)
	for i := range n {
		c := e.done[i]
		slot := uint32(c.UserData)
		switch c.UserData & tagMask {
		case tagReceive:
			e.received(e.sockets[slot], c, h)
		case tagReadable:
			s := e.sockets[slot]
			_, gone := readTUN(s, e.buffers, firstBuffer(TUN), groupBuffers, &e.packet, h)
			h.Settle() // the next TUN needs the same buffers
			e.ended(s, gone)
		case tagCancel: // it caught the receive between two steps
			if s := e.sockets[slot]; s != nil && s.state == cancelling {
				e.cancel(s)
			}
		case tagBell:
			e.bellArmed = c.Flags&uring.More != 0
		}
	}
	e.done = e.done[:copy(e.done, e.done[n:])]
	if e.polled && len(e.filled) > 0 {
		e.lastWork = clock.Now()
	}
}

func (e *ring) received(s *Socket, c uring.CQE, h Handler) {
	if c.Flags&uring.HasBuffer != 0 {
		id := uint16(c.Flags >> uring.BufferShift)
		e.filled, s.served = append(e.filled, id), true
		if c.Result > 0 && e.parse(s.Kind, e.buffers.get(int(id))[:c.Result]) {
			h.Receive(s, &e.packet)
		}
	}
	// A receive ends when buffers or completions run out, on an empty
	// datagram and on a socket error. Only a deleted TUN is beyond hope.
	if c.Flags&uring.More == 0 {
		e.ended(s, s.Kind == TUN && (c.Result == -int32(unix.EBADFD) || c.Result == -int32(unix.EFAULT)))
	}
}

func (e *ring) parse(k Kind, buf []byte) bool {
	if k == TUN {
		e.packet = Packet{Data: buf, Segment: len(buf)}
		return true
	}
	header := (*uring.RecvmsgOut)(unsafe.Pointer(&buf[0]))
	if header.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
		e.drops[drop.Truncated]++
		return false
	}
	const name, control = headerSpace - controlSpace - nameSpace, headerSpace - controlSpace
	e.packet.fill(buf[headerSpace:], buf[name:], buf[control:][:header.ControlLen])
	return true
}

func (e *ring) ended(s *Socket, gone bool) {
	if gone || s.state == cancelling {
		e.release(s)
		return
	}
	s.state = waiting
	if s.served {
		e.served = append(e.served, s)
	} else {
		e.unarmed = append(e.unarmed, s)
	}
}
