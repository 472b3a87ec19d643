package engine

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

// refused deals with a message that the kernel did not take.
func (o *Outbox) refused(m *message, errno unix.Errno) {
	cannotSegment := errno == unix.EIO || errno == unix.EINVAL || errno == unix.EMSGSIZE
	if m.socket.Kind == TUN || m.packets == 1 || !cannotSegment {
		o.lostFrom(m, m.packets, m.size, errno)
		return
	}
	if !o.sendSingly(m) {
		return
	}
	largest := m.segment - 1
	if errno == unix.EIO { // the device cannot, whatever the size
		largest = 0
	}
	o.limits.set(&m.path.Remote.IP, largest, errno)
}

// sendSingly sends a train's datagrams one by one, and reports whether the
// first got through: only then was segmentation at fault.
func (o *Outbox) sendSingly(m *message) (helped bool) {
	var h unix.Msghdr
	single := *m
	single.packets = 1
	o.describe(&single, &h)
	for i, whole := range o.pieces[m.first : m.first+m.pieces] {
		data := unsafe.Slice(whole.Base, whole.Len)
		for at := 0; at < len(data); at += m.segment {
			iov := piece(data[at:min(at+m.segment, len(data))])
			h.Iov, h.Iovlen = &iov, 1
			_, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(m.socket.FD), uintptr(unsafe.Pointer(&h)), unix.MSG_DONTWAIT)
			if errno != 0 {
				o.lostFrom(m, 1, int(iov.Len), errno)
			}
			helped = helped || errno == 0 && i == 0 && at == 0
		}
	}
	return helped
}

func (o *Outbox) lost(k Kind, packets, size int, errno unix.Errno) {
	o.Sent.Count(-packets, -size)
	o.drops[reasonOf(k, errno)] += uint64(packets)
}

func reasonOf(k Kind, errno unix.Errno) drop.Reason {
	if k == TUN {
		return drop.TunWriteFailed
	}
	switch errno {
	case unix.EAGAIN, unix.ENOBUFS, unix.ENOMEM:
		return drop.SendFull
	case unix.EMSGSIZE:
		return drop.TooBig
	case unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.EADDRNOTAVAIL:
		return drop.Unreachable
	}
	return drop.SendFailed
}

// trainLog remembers the trains of one flush. A train that the kernel refuses
// is sent again singly after the flush, so nothing that might succeed where it
// fails may follow it to the same place within that flush.
type trainLog struct {
	used    bool
	segment [512]uint16 // the largest, by a hash of the socket and destination
}

func trainSlot(from *Socket, to *inet.Addr) uint32 {
	return (le.Uint32(to.IP[12:]) + uint32(to.Port) + uint32(from.FD)<<16) * 0x9e3779b1 >> 23
}

func (t *trainLog) note(from *Socket, to *inet.Addr, segment int) {
	s := &t.segment[trainSlot(from, to)]
	t.used, *s = true, max(*s, uint16(segment))
}

func (t *trainLog) couldOvertake(from *Socket, to *inet.Addr, segment, packets int) bool {
	if !t.used {
		return false
	}
	earlier := int(t.segment[trainSlot(from, to)])
	return earlier != 0 && (packets == 1 || segment < earlier)
}

func (t *trainLog) reset() {
	if t.used {
		*t = trainLog{}
	}
}

// maxLimitedPaths bounds pathLimits. A path that is forgotten costs one
// refused send to learn again.
const maxLimitedPaths = 16384

// pathLimits has the largest segment for each host that refused a train.
type pathLimits struct {
	largest map[inet.IP]int
	last    inet.IP
	cause   unix.Errno
}

func (p *pathLimits) allow(to *inet.IP, segment int) bool {
	if len(p.largest) == 0 {
		return true
	}
	largest, limited := p.largest[*to]
	return !limited || segment <= largest
}

func (p *pathLimits) set(to *inet.IP, largest int, cause unix.Errno) {
	if p.largest == nil || len(p.largest) == maxLimitedPaths {
		p.largest = map[inet.IP]int{}
	}
	p.largest[*to], p.last, p.cause = largest, *to, cause
}

// RetryPaths forgets what was learned about paths, which may have changed.
func (o *Outbox) RetryPaths() {
	o.limits.largest = nil
	clear(o.lender.copying[:])
}

// Fallback describes the paths that go without segmentation offload, if any.
func (o *Outbox) Fallback() (stats.Fallback, bool) {
	if len(o.limits.largest) == 0 {
		return stats.Fallback{}, false
	}
	return stats.Fallback{
		Feature: "UDP segmentation",
		Using:   "single sends on the paths that refuse it",
		Cause:   fmt.Sprintf("a train to %s: %v", o.limits.last.Netip(), o.limits.cause),
	}, true
}
