package engine

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
)

const (
	mmsgBatch = 64
	bellFD    = -1 // in an epoll event
)

type mmsghdr struct {
	unix.Msghdr
	size uint32
	_    uint32
}

// mmsg is the engine for hosts without io_uring.
type mmsg struct {
	epoll   int
	bell    *Bell
	drops   *drop.Counts
	buffers buffers
	out     *Outbox
	sockets map[int32]*Socket
	events  []unix.EpollEvent
	used    [kinds]int // buffers filled since the handler settled
	packet  Packet

	inbound  [allBuffers]mmsghdr
	iovecs   [allBuffers]unix.Iovec
	outbound [maxMessages]mmsghdr
}

func newMmsg(c Config) (Engine, error) {
	b, err := mapBuffers()
	if err != nil {
		return nil, err
	}
	e := &mmsg{bell: c.Bell, drops: c.Drops, buffers: b, sockets: map[int32]*Socket{}, events: make([]unix.EpollEvent, 0, 128)}
	e.out = newOutbox(c, b, e.transmit)
	if e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err == nil {
		err = unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, c.Bell.fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: bellFD})
	}
	if err != nil {
		e.Close()
		return nil, fmt.Errorf("set up epoll: %w", err)
	}
	for id := range e.inbound {
		buf := b.get(id)
		e.iovecs[id] = piece(buf[headerSpace:])
		e.inbound[id].Msghdr = unix.Msghdr{
			Name: &buf[0], Namelen: nameSpace, Control: &buf[nameSpace], Controllen: controlSpace,
			Iov: &e.iovecs[id], Iovlen: 1,
		}
	}
	return e, nil
}

func (e *mmsg) Outbox() *Outbox { return e.out }
func (e *mmsg) Sync()           {}
func (e *mmsg) Register() error { return errors.New("the mmsg engine has none") }

func (e *mmsg) Close() {
	_ = unix.Close(e.epoll)
	e.buffers.unmap()
}

func (e *mmsg) Watch(s *Socket) error {
	if err := unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, s.FD, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(s.FD)}); err != nil {
		return fmt.Errorf("add a socket to epoll: %w", err)
	}
	e.sockets[int32(s.FD)], s.state = s, armed
	return nil
}

func (e *mmsg) Unwatch(s *Socket) {
	if s.Watched() {
		_ = unix.EpollCtl(e.epoll, unix.EPOLL_CTL_DEL, s.FD, nil) // Watch added it
		delete(e.sockets, int32(s.FD))
		s.state = unwatched
	}
}

func (e *mmsg) Wait(timeout time.Duration) error {
	e.used = [kinds]int{}
	events := e.events[:cap(e.events)]
	// While there is work, stay out of the Go scheduler's sight.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if n == 0 && timeout > 0 && e.bell.doze() {
		ms := (timeout + time.Millisecond - 1) / time.Millisecond
		n, _, errno = unix.Syscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(ms), 0, 0)
		e.bell.wake()
	}
	switch errno {
	case 0:
		e.events = events[:n]
	case unix.EINTR:
	default:
		return fmt.Errorf("epoll_wait: %w", errno)
	}
	return nil
}

func (e *mmsg) Deliver(h Handler) {
	for _, event := range e.events {
		s := e.sockets[event.Fd]
		if s == nil {
			continue
		}
		if e.used[s.Kind]+mmsgBatch > groupBuffers {
			h.Settle()
			e.used = [kinds]int{}
		}
		first := firstBuffer(s.Kind) + e.used[s.Kind]
		if s.Kind != TUN {
			e.used[s.Kind] += e.receive(s, first, h)
			continue
		}
		n, gone := readTUN(s, e.buffers, first, mmsgBatch, &e.packet, h)
		e.used[TUN] += n
		if gone {
			e.Unwatch(s)
		}
	}
	e.events = e.events[:0]
}

func (e *mmsg) receive(s *Socket, first int, h Handler) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(s.FD), uintptr(unsafe.Pointer(&e.inbound[first])), mmsgBatch, unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0
	}
	for id := first; id < first+int(n); id++ {
		in, buf := &e.inbound[id], e.buffers.get(id)
		if in.Flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			e.drops[drop.Truncated]++
		} else {
			e.packet.fill(buf[headerSpace:][:in.size], buf, buf[nameSpace:][:in.Controllen])
			h.Receive(s, &e.packet)
		}
		in.Namelen, in.Controllen = nameSpace, controlSpace
	}
	return int(n)
}

// readTUN delivers up to limit packets, using the buffers from first on.
func readTUN(s *Socket, b buffers, first, limit int, p *Packet, h Handler) (n int, gone bool) {
	for ; n < limit; n++ {
		buf := b.get(first + n)
		size, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(s.FD), uintptr(unsafe.Pointer(&buf[0])), bufferSize)
		if errno != 0 {
			return n, errno == unix.EBADFD // someone deleted the device
		}
		*p = Packet{Data: buf[:size], Segment: int(size)}
		h.Receive(s, p)
	}
	return n, false
}

func (e *mmsg) transmit() {
	messages := e.out.messages
	for i := 0; i < len(messages); {
		m := &messages[i]
		if m.socket.Kind == TUN {
			_, _, errno := unix.RawSyscall(unix.SYS_WRITEV, uintptr(m.socket.FD), uintptr(unsafe.Pointer(&e.out.pieces[m.first])), uintptr(m.pieces))
			if errno != 0 {
				e.out.refused(m, errno)
			}
			i++
			continue
		}
		end := i
		for ; end < len(messages) && messages[end].socket == m.socket; end++ {
			e.out.describe(&messages[end], &e.outbound[end].Msghdr)
		}
		for i < end {
			n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(m.socket.FD), uintptr(unsafe.Pointer(&e.outbound[i])), uintptr(end-i), unix.MSG_DONTWAIT, 0, 0)
			if errno != 0 {
				e.out.refused(&messages[i], errno)
				n = 1
			}
			i += int(n)
		}
	}
}
