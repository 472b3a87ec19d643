package engine

import (
	"golang.org/x/sys/unix"

	"weir/datapath/internal/uring"
)

// sender is the sending half of the ring engine.
type sender struct {
	registered bool
	headers    [maxMessages]unix.Msghdr
}

// transmit relies on sends that cannot wait: once the kernel has taken them
// they are over, so only failures need a completion.
func (e *ring) transmit() {
	for i := range e.out.messages {
		m := &e.out.messages[i]
		if m.socket.Kind == TUN {
			e.write(m)
			continue
		}
		if loan, ok := e.out.lend(m); ok && e.sendLent(loan, m, &e.headers[i]) {
			continue
		}
		r := e.requestOn(m.socket, tagSend|uint64(i))
		r.Flags |= uring.SkipSuccess
		r.OpFlags = unix.MSG_DONTWAIT
		if m.packets == 1 && m.path.TOS == 0 && m.path.Local.IsZero() {
			data := &e.out.pieces[m.first]
			r.Op, r.Addr, r.Len = uring.OpSend, uring.Address(data.Base), uint32(data.Len)
			r.Addr2, r.AddrLen = uring.Address(&m.name), uint16(putName(&m.name, &m.path.Remote))
		} else {
			e.out.describe(m, &e.headers[i])
			r.Op, r.Addr = uring.OpSendmsg, uring.Address(&e.headers[i])
		}
	}
	e.complete()
}

// requestOn starts a request on s, which has a slot only while it is watched.
func (e *ring) requestOn(s *Socket, userData uint64) *uring.SQE {
	r := e.request()
	*r = uring.SQE{Flags: uring.FixedFile, File: s.slot, UserData: userData}
	if !s.Watched() {
		r.Flags, r.File = 0, int32(s.FD)
	}
	return r
}

// complete runs the queued requests and takes their results, even from behind
// a full completion queue.
func (e *ring) complete() {
	e.fail(e.Submit())
	for e.reap(); e.Overflowed() && e.err == nil; e.reap() {
		e.fail(e.Run())
	}
}

// write puts in its user data enough to count a failure, which the kernel may
// report after the message is gone.
func (e *ring) write(m *message) {
	r := e.requestOn(m.socket, tagWrite|uint64(m.packets)<<32|uint64(m.size))
	r.Flags |= uring.SkipSuccess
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
	switch tag, errno := c.UserData&tagMask, unix.Errno(-c.Result); {
	case tag == tagLoan:
		e.loaned(c)
	case c.Result >= 0:
	case tag == tagSend:
		e.out.refused(&e.out.messages[uint32(c.UserData)], errno)
	default:
		e.out.lost(TUN, int(uint16(c.UserData>>32)), int(uint32(c.UserData)), errno)
	}
}
