package engine

import (
	"golang.org/x/sys/unix"

	"weir/datapath/internal/uring"
)

// sender is the sending half of the ring engine.
type sender struct {
	registered bool
	flushes    uint16
	headers    [maxMessages]unix.Msghdr
}

// A send's user data says enough to count its failure even after its message
// is gone, as happens when the completion queue overflows.
func (e *ring) sendData(tag uint64, index int, m *message) uint64 {
	return tag | uint64(e.flushes)<<40 | uint64(index)<<32 | uint64(m.packets)<<24 | uint64(m.size)
}

// transmit relies on sends that cannot wait: once the kernel has taken them
// they are over, so only failures need a completion.
func (e *ring) transmit() {
	for i := range e.out.messages {
		m := &e.out.messages[i]
		first := &e.out.pieces[m.first]
		r := e.request()
		*r = uring.SQE{Flags: uring.FixedFile | uring.SkipSuccess, File: m.socket.slot, UserData: e.sendData(tagSend, i, m)}
		switch {
		case !m.socket.Watched(): // a deleted TUN, whose slot is no longer its own
			r.Op, r.Flags, r.File = uring.OpNop, uring.SkipSuccess, 0
			e.out.refused(m, unix.EBADFD)
		case m.socket.Kind == TUN:
			r.UserData = e.sendData(tagWrite, i, m)
			e.prepareWrite(r, m)
		case m.packets == 1 && m.path.TOS == 0 && m.path.Local.IsZero():
			r.Op, r.OpFlags = uring.OpSend, unix.MSG_DONTWAIT
			r.Addr, r.Len = uring.Address(first.Base), uint32(first.Len)
			r.Addr2, r.AddrLen = uring.Address(&m.name), uint16(putName(&m.name, &m.path.Remote))
		default:
			e.out.describe(m, &e.headers[i])
			r.Op, r.OpFlags, r.Addr = uring.OpSendmsg, unix.MSG_DONTWAIT, uring.Address(&e.headers[i])
		}
	}
	e.fail(e.Submit())
	e.reap()
	e.flushes++
}

func (e *ring) prepareWrite(r *uring.SQE, m *message) {
	pieces := e.out.pieces[m.first : m.first+m.pieces]
	fixed := e.registered
	for i := 0; fixed && i < len(pieces); i++ {
		_, fixed = e.buffers.sendBuffer(pieces[i].Base)
	}
	if len(pieces) == 1 {
		r.Op, r.Addr, r.Len = uring.OpWrite, uring.Address(pieces[0].Base), uint32(pieces[0].Len)
		if fixed {
			r.Op = uring.OpWriteFixed
		}
		return
	}
	r.Op, r.Addr, r.Len = uring.OpWritev, uring.Address(&pieces[0]), uint32(len(pieces))
	if fixed && e.Supports(uring.OpWritevFixed) {
		r.Op = uring.OpWritevFixed
	}
}

func (e *ring) sent(c uring.CQE) {
	if c.Result >= 0 {
		return
	}
	errno := unix.Errno(-c.Result)
	if uint16(c.UserData>>40) == e.flushes {
		e.out.refused(&e.out.messages[uint8(c.UserData>>32)], errno)
		return
	}
	kind := Listener
	if c.UserData&tagMask == tagWrite {
		kind = TUN
	}
	e.out.lost(kind, int(uint8(c.UserData>>24)), int(c.UserData&(1<<24-1)), errno)
}
