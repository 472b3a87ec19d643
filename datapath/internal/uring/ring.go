// Package uring is a small binding of io_uring for little-endian Linux.
//
// A Ring belongs to the locked thread that made it. Memory whose address goes
// into a request must be mapped or on the heap, since Go moves stacks.
package uring

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Options shape a Ring.
type Options struct {
	Requests, Completions uint32 // powers of two
	Poller                *Poller
}

// Poller asks for a kernel thread that takes requests without system calls.
type Poller struct {
	CPU   int           // negative: not pinned
	Idle  time.Duration // how long it spins before it sleeps
	Share *Ring         // use this ring's thread instead of a new one
}

// Ring is one submission queue and its completion queue.
type Ring struct {
	fd          int
	enterFD     uintptr // the registered index where there is one
	enterFlags  uintptr
	polled      bool
	rings, sqem []byte

	sqHead, sqTail, sqFlags *atomic.Uint32
	cqHead, cqTail          *atomic.Uint32
	sqes                    []SQE
	cqes                    []CQE
	tail                    uint32 // includes requests not yet published

	supported probe
	arg       waitArg
	timeout   unix.Timespec
	file      int32
}

// New makes a ring for the calling thread.
func New(o Options) (*Ring, error) {
	p := params{cqEntries: o.Completions, flags: setupCQSize | setupSubmitAll}
	switch {
	case o.Poller == nil:
		p.flags |= setupSingleIssuer | setupDeferTaskrun | setupTaskrunFlag
	case o.Poller.Share != nil:
		p.flags |= setupSQPoll | setupAttachWQ
		p.attach = uint32(o.Poller.Share.fd)
	case o.Poller.CPU >= 0:
		p.flags |= setupSQPoll | setupSQAffinity
		p.pollerCPU = uint32(o.Poller.CPU)
	default:
		p.flags |= setupSQPoll
	}
	if o.Poller != nil {
		p.pollerIdle = uint32(o.Poller.Idle.Milliseconds())
	}
	if p.flags&(setupSQPoll|setupSQAffinity|setupAttachWQ) == setupSQPoll {
		defer unpin()()
	}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(o.Requests), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("io_uring_setup: %w", errno)
	}
	r := &Ring{fd: int(fd), enterFD: fd, polled: o.Poller != nil}
	if err := r.mapQueues(&p); err != nil {
		r.Close()
		return nil, fmt.Errorf("map io_uring queues: %w", err)
	}
	if err := r.register(registerProbe, unsafe.Pointer(&r.supported), uintptr(len(r.supported.ops))); err != nil {
		r.Close()
		return nil, fmt.Errorf("probe io_uring: %w", err)
	}
	r.registerSelf()
	return r, nil
}

// processCPUs is read before any thread is pinned.
var processCPUs = func() (set unix.CPUSet) {
	_ = unix.SchedGetaffinity(0, &set) // an empty set makes unpin do nothing
	return set
}()

// unpin frees the calling thread for a while, as a new poller inherits its CPUs.
func unpin() (restore func()) {
	var pinned unix.CPUSet
	if unix.SchedGetaffinity(0, &pinned) != nil || unix.SchedSetaffinity(0, &processCPUs) != nil {
		return func() {}
	}
	return func() { _ = unix.SchedSetaffinity(0, &pinned) } // it has just had them
}

func (r *Ring) mapQueues(p *params) (err error) {
	const prot, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.cqes+p.cqEntries*uint32(unsafe.Sizeof(CQE{})))
	if r.rings, err = unix.Mmap(r.fd, 0, int(size), prot, flags); err != nil {
		return err
	}
	if r.sqem, err = unix.Mmap(r.fd, offsetSQEs, int(p.sqEntries)*int(unsafe.Sizeof(SQE{})), prot, flags); err != nil {
		return err
	}
	word := func(at uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[at])) }
	r.sqHead, r.sqTail, r.sqFlags = word(p.sq.head), word(p.sq.tail), word(p.sq.flags)
	r.cqHead, r.cqTail = word(p.cq.head), word(p.cq.tail)
	r.sqes = unsafe.Slice((*SQE)(unsafe.Pointer(&r.sqem[0])), p.sqEntries)
	r.cqes = unsafe.Slice((*CQE)(unsafe.Pointer(&r.rings[p.cq.cqes])), p.cqEntries)
	for i := range p.sqEntries {
		word(p.sq.array + 4*i).Store(i)
	}
	return nil
}

// Close releases the ring. The kernel cancels what is left in its own time.
func (r *Ring) Close() {
	r.unregisterSelf()
	_ = unix.Munmap(r.rings) // fails only on what was never mapped
	_ = unix.Munmap(r.sqem)
	_ = unix.Close(r.fd)
}

// Supports reports whether the kernel knows an operation.
func (r *Ring) Supports(op uint8) bool { return r.supported.ops[op].flags&opSupported != 0 }

// Queued is the number of requests that the kernel has yet to take.
func (r *Ring) Queued() int { return int(r.tail - r.sqHead.Load()) }

// Next returns the next request, for the caller to overwrite whole. Fewer
// than Options.Requests must be Queued.
func (r *Ring) Next() *SQE {
	s := &r.sqes[r.tail&uint32(len(r.sqes)-1)]
	r.tail++
	return s
}

// Submit returns once the kernel has taken every request. One that cannot
// block has then run, and posted its completion.
func (r *Ring) Submit() error {
	for spins := 0; r.Queued() > 0; spins++ {
		if err := r.Start(); err != nil {
			return err
		}
		if r.polled {
			Relax(spins)
		}
	}
	return nil
}

// Start hands the requests to the kernel, or to its poller.
func (r *Ring) Start() error {
	if r.sqTail.Load() != r.tail {
		r.sqTail.Store(r.tail)
	}
	switch {
	case r.Queued() == 0:
		return nil
	case !r.polled:
		return r.enter(0)
	case r.sqFlags.Load()&sqNeedWakeup != 0:
		return r.enter(enterSQWakeup)
	}
	return nil
}

// Ready reports whether there are completions to Reap, after a Run if need be.
func (r *Ring) Ready() bool { return r.cqHead.Load() != r.cqTail.Load() || r.Overflowed() }

// Overflowed reports whether the kernel holds completions that did not fit.
func (r *Ring) Overflowed() bool { return r.sqFlags.Load()&sqCQOverflow != 0 }

// Run starts the requests and lets the kernel post the completions that it
// has put off. It never blocks.
func (r *Ring) Run() error {
	deferred := r.sqFlags.Load()&(sqTaskrun|sqCQOverflow) != 0
	if !r.polled && (deferred || r.Queued() > 0) {
		r.sqTail.Store(r.tail)
		return r.enter(enterGetEvents)
	}
	if err := r.Start(); err != nil || !deferred {
		return err
	}
	return r.enter(enterGetEvents)
}

// enter never blocks, so it does not tell the Go scheduler.
func (r *Ring) enter(flags uintptr) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_IO_URING_ENTER, r.enterFD, uintptr(r.Queued()), 0, flags|r.enterFlags, 0, 0)
	return enterError(errno)
}

// Wait blocks for a completion, for at most timeout. It may return early.
// Every request must have been started.
func (r *Ring) Wait(timeout time.Duration) error {
	r.timeout = unix.NsecToTimespec(int64(timeout))
	r.arg.timeout = Address(&r.timeout)
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, r.enterFD, 0, 1,
		enterGetEvents|enterExtArg|r.enterFlags, uintptr(unsafe.Pointer(&r.arg)), unsafe.Sizeof(r.arg))
	return enterError(errno)
}

// WaitOr is like Wait, but also ends when fd is readable, and reports whether
// it is. Unlike a request for the same, this leaves a sleeping poller asleep.
func (r *Ring) WaitOr(fd int, timeout time.Duration) (readable bool, err error) {
	fds := [...]unix.PollFd{{Fd: int32(r.fd), Events: unix.POLLIN}, {Fd: int32(fd), Events: unix.POLLIN}}
	r.timeout = unix.NsecToTimespec(int64(timeout))
	if _, err := unix.Ppoll(fds[:], &r.timeout, nil); err != nil && !errors.Is(err, unix.EINTR) {
		return false, fmt.Errorf("poll io_uring: %w", err)
	}
	return fds[1].Revents != 0, nil
}

func enterError(errno unix.Errno) error {
	switch errno {
	case 0, unix.EINTR, unix.ETIME, unix.EAGAIN, unix.EBUSY: // the caller's loop tries again
		return nil
	}
	return fmt.Errorf("io_uring_enter: %w", errno)
}

// Reap takes every posted completion and appends it to into.
func (r *Ring) Reap(into []CQE) []CQE {
	head, tail := r.cqHead.Load(), r.cqTail.Load()
	if head == tail {
		return into
	}
	for mask := uint32(len(r.cqes) - 1); head != tail; head++ {
		into = append(into, r.cqes[head&mask])
	}
	r.cqHead.Store(head)
	return into
}

// Relax is one step of a wait for the poller. The poller may share the
// caller's CPU, so a wait that lasts gives the CPU away, ever more rarely.
func Relax(spins int) {
	if spins >= 1<<14 && spins&(spins-1) == 0 {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
}

// Address is p as a request holds it.
func Address[T any](p *T) uint64 { return uint64(uintptr(unsafe.Pointer(p))) }
