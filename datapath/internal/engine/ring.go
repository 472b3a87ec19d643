package engine

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/uring"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/spec"
)

const (
	ringRequests    = 2 * maxMessages
	ringCompletions = 4096
	// With sqpoll, the poller and the worker both spin for this long after the
	// last packet before they sleep.
	pollerIdle = 100 * time.Millisecond
)

// What a completion is about: the top byte of its user data.
const (
	tagReceive uint64 = iota << 56
	tagReadable
	tagCancel
	tagBell
	tagNop
	tagSend
	tagWrite
	tagLoan
	tagMask uint64 = 0xff << 56
)

// ring is the io_uring engine.
type ring struct {
	*uring.Ring
	polled  bool
	pollTUN bool // there is no multishot read
	bell    *Bell
	drops   *drop.Counts
	buffers buffers
	out     *Outbox
	err     error // the first failure; Wait returns it

	sockets   []*Socket // by registered-file slot
	freeSlots []int32
	maxSlots  int
	unarmed   []*Socket // in the order in which their receives ended
	served    []*Socket // like unarmed, but these have had their turn
	bellArmed bool

	groups [kinds]*uring.BufferRing
	filled []uint16 // buffers to give back once the Outbox has settled
	done   []uring.CQE
	packet Packet
	layout unix.Msghdr // how much of each buffer is for the name and control

	lastWork clock.Instant
	sender
}

func newRing(c Config) (Engine, error) {
	options := uring.Options{Requests: ringRequests, Completions: ringCompletions}
	if c.Engine == spec.EngineSQPoll {
		options.Poller = &uring.Poller{CPU: c.PollerCPU, Idle: pollerIdle}
		if other, ok := c.SharePoller.(*ring); ok {
			options.Poller.Share = other.Ring
		}
	}
	r, err := uring.New(options)
	if err != nil {
		return nil, err
	}
	e := &ring{
		Ring: r, polled: options.Poller != nil, bell: c.Bell, drops: c.Drops, maxSlots: c.Sockets,
		pollTUN: !r.Supports(uring.OpReadMultishot),
		done:    make([]uring.CQE, 0, ringCompletions), filled: make([]uint16, 0, allBuffers),
		layout: unix.Msghdr{Namelen: nameSpace, Controllen: controlSpace},
	}
	if err := e.setUp(c); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *ring) setUp(c Config) (err error) {
	if !e.Supports(uring.OpSendmsgZC) { // came with the last feature that we need
		return errors.New("this kernel's io_uring is older than that of Linux 6.1")
	}
	if e.buffers, err = mapBuffers(); err != nil {
		return err
	}
	e.out = newOutbox(c, e.buffers, e.transmit)
	for k := range kinds {
		if e.groups[k], err = e.NewBufferRing(uint16(k), groupBuffers); err != nil {
			return err
		}
		for i := range groupBuffers {
			e.filled = append(e.filled, uint16(firstBuffer(k)+i))
		}
	}
	return e.RegisterFiles(c.Sockets)
}

func (e *ring) Outbox() *Outbox { return e.out }

func (e *ring) fail(err error) {
	if e.err == nil {
		e.err = err
	}
}

// request returns a request to fill in.
func (e *ring) request() *uring.SQE {
	if e.Queued() == ringRequests {
		e.fail(e.Submit())
	}
	return e.Next()
}

func (e *ring) Wait(timeout time.Duration) error {
	e.recycle()
	e.arm()
	idle := timeout > 0 && len(e.done) == 0 && len(e.unarmed) == 0
	if idle && e.polled {
		idle = e.spin(timeout)
	}
	// The kernel's flag for deferred work can stay set with none left, so only
	// the completions say whether there is anything to do.
	e.fail(e.Run())
	if idle && e.Queued() == 0 && !e.Ready() && e.bell.doze() {
		e.fail(e.sleep(timeout))
		e.bell.wake()
	}
	e.reap()
	return e.err
}

func (e *ring) sleep(timeout time.Duration) error {
	if !e.polled {
		return e.Ring.Wait(timeout)
	}
	rung, err := e.WaitOr(e.bell.fd, timeout)
	if rung {
		e.bell.hush()
	}
	return err
}

// spin waits without a system call, and reports whether it is time to sleep.
func (e *ring) spin(timeout time.Duration) bool {
	e.fail(e.Start())
	start := clock.Now()
	for spins := 0; !e.Ready() && !e.bell.rung.Load(); spins++ {
		if spins%64 == 0 {
			now := clock.Now()
			if now-e.lastWork > pollerIdle {
				return true
			}
			if now-start > timeout {
				return false
			}
		}
		uring.Relax(spins)
	}
	return false
}

// reap takes completions off the ring. Those of sends cannot wait for
// Deliver, as their messages are about to be overwritten.
func (e *ring) reap() {
	kept := len(e.done)
	all := e.Reap(e.done)
	for _, c := range all[kept:] {
		if c.UserData >= tagSend {
			e.sent(c)
		} else {
			all[kept] = c
			kept++
		}
	}
	e.done = all[:kept]
}

func (e *ring) Sync() {
	if e.polled { // the poller does one thing at a time
		*e.request() = uring.SQE{Op: uring.OpNop, Flags: uring.SkipSuccess, UserData: tagNop}
	}
	e.complete()
}

// Close waits for the receives to end, or their sockets would stay bound for
// a while after they are closed.
func (e *ring) Close() {
	for _, s := range e.sockets {
		if s != nil {
			e.Unwatch(s)
		}
	}
	for deadline := clock.Now() + time.Second; len(e.freeSlots) < len(e.sockets) && clock.Now() < deadline; {
		if e.Wait(time.Millisecond) != nil {
			break
		}
		e.Deliver(discard{})
	}
	e.Ring.Close()
	for _, g := range e.groups {
		if g != nil {
			g.Close()
		}
	}
	e.buffers.unmap()
}

type discard struct{}

func (discard) Receive(*Socket, *Packet) {}
func (discard) Settle()                  {}

func (e *ring) Register() error {
	if e.registered {
		return nil
	}
	mem := e.buffers.mem[:sendBuffers*bufferSize]
	if err := e.RegisterBuffer(mem); err != nil {
		return fmt.Errorf("lock %d MiB for a worker: %w", len(mem)>>20, err)
	}
	e.registered = true
	return nil
}
