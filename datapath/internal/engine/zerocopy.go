package engine

import (
	"math/bits"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/uring"
	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/stats"
)

const (
	// Below this size a copy costs less than a notification.
	leastZeroCopy = 16 << 10
	// However slow the notifications, half of each kind of buffer stays in use.
	maxLoans        = groupBuffers / 2
	maxScratchLoans = scratchBuffers / 2

	// A send that went out uncopied earns a worker one credit, and one that was
	// copied costs it provenCredit. With less than that it only probes.
	provenCredit  = 8
	maxCredit     = 64
	probeInterval = 10 * time.Millisecond
)

// loan is a send whose buffer the kernel may still read.
type loan struct {
	to     inet.IP
	buffer int
	failed bool
}

// lender decides which sends go without a copy, and keeps their buffers from
// being used again until the kernel says so. Only the engine's own buffers are
// lent: other memory is free once the Outbox has settled.
type lender struct {
	off       bool
	credit    int
	nextProbe clock.Instant
	copying   [1024]inet.IP // hosts whose packets were copied, by hash
	pinError  error

	loans        [maxLoans]loan
	busy         uint64 // a bit for each loan
	scratchLoans int
	lent         [sendBuffers]uint8 // loans of each buffer
}

func hostSlot(ip *inet.IP) uint32 {
	return (le.Uint32(ip[4:]) ^ le.Uint32(ip[12:])) * 0x9e3779b1 >> 22
}

// lend returns a loan for m, if it is to go without a copy.
func (o *Outbox) lend(m *message) (id int, ok bool) {
	l := &o.lender
	if m.size < leastZeroCopy || l.off || m.pieces > 1 {
		return 0, false
	}
	to, data := &m.path.Remote.IP, o.pieces[m.first].Base
	buffer, ours := o.buffers.sendBuffer(data)
	last, _ := o.buffers.sendBuffer((*byte)(unsafe.Add(unsafe.Pointer(data), m.size-1)))
	id = bits.TrailingZeros64(^l.busy)
	if !ours || last != buffer || id >= maxLoans || l.copying[hostSlot(to)] == *to ||
		buffer < scratchBuffers && l.scratchLoans == maxScratchLoans {
		return 0, false
	}
	if l.credit < provenCredit {
		now := clock.Now()
		if now < l.nextProbe {
			return 0, false
		}
		l.nextProbe = now + probeInterval
	}
	l.loans[id] = loan{to: *to, buffer: buffer}
	l.busy |= 1 << id
	l.lent[buffer]++
	if buffer < scratchBuffers {
		l.scratchLoans++
	}
	return id, true
}

func (l *lender) takeBack(id int) {
	buffer := l.loans[id].buffer
	l.busy &^= 1 << id
	l.lent[buffer]--
	if buffer < scratchBuffers {
		l.scratchLoans--
	}
}

func (l *lender) avoid(to *inet.IP) {
	l.copying[hostSlot(to)] = *to
	l.credit = max(0, l.credit-provenCredit)
}

// sendLent sends a message without a copy, and reports whether the kernel took
// it. It waits to know, so that a plain send can stand in without reordering.
func (e *ring) sendLent(id int, m *message, h *unix.Msghdr) bool {
	l := &e.out.lender
	// Pinning is for workers that are known to gain by it.
	canFix := e.Supports(uring.OpWritevFixed) // it came with SENDMSG_ZC from registered buffers
	if canFix && l.credit >= provenCredit && l.pinError == nil {
		l.pinError = e.Register()
	}
	e.out.describe(m, h)
	r := e.requestOn(m.socket, tagLoan|uint64(id))
	r.Op, r.OpBits, r.OpFlags, r.Addr = uring.OpSendmsgZC, uring.SendReportUsage, unix.MSG_DONTWAIT, uring.Address(h)
	if canFix && e.registered {
		r.OpBits |= uring.SendFixedBuffer
	}
	e.complete()
	return !l.loans[id].failed
}

// loaned takes the result of a zero-copy send, and then its notification.
func (e *ring) loaned(c uring.CQE) {
	id, l := int(uint8(c.UserData)), &e.out.lender
	loan := &l.loans[id]
	switch {
	case c.Flags&uring.Notification == 0:
		loan.failed = c.Result < 0
		if loan.failed && c.Result != -int32(unix.EAGAIN) {
			l.avoid(&loan.to)
		}
	case loan.failed:
	case uint32(c.Result)&uring.UsageCopied != 0:
		e.out.ZeroCopy.Copied++
		l.avoid(&loan.to)
	default:
		e.out.ZeroCopy.Sends++
		l.credit = min(maxCredit, l.credit+1)
	}
	if c.Flags&uring.More == 0 {
		l.takeBack(id)
	}
}

// PinFallback describes why zero-copy sends go without registered buffers, if
// they have to.
func (o *Outbox) PinFallback() (stats.Fallback, bool) {
	if o.lender.pinError == nil {
		return stats.Fallback{}, false
	}
	return stats.Fallback{Feature: "registered buffers", Using: "pages pinned for each send", Cause: o.lender.pinError.Error()}, true
}
