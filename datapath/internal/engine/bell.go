package engine

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Bell wakes a worker. Ringing costs a system call only while it sleeps.
type Bell struct {
	rung, asleep atomic.Bool
	// An engine that watches the edges of this eventfd never needs to read it.
	fd int
}

// NewBell makes a bell.
func NewBell() (*Bell, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("eventfd: %w", err)
	}
	return &Bell{fd: fd}, nil
}

var one = [8]byte{1}

// Ring may be called from any goroutine.
func (b *Bell) Ring() {
	if !b.rung.Swap(true) && b.asleep.Load() {
		_, _ = unix.Write(b.fd, one[:]) // fails after 2^64 rings
	}
}

// Answer reports whether the bell has rung since the last Answer.
func (b *Bell) Answer() bool { return b.rung.Load() && b.rung.Swap(false) }

// doze reports whether the worker may block. If so, it calls wake afterwards.
func (b *Bell) doze() bool {
	b.asleep.Store(true)
	if b.rung.Load() {
		b.wake()
		return false
	}
	return true
}

func (b *Bell) wake() { b.asleep.Store(false) }

// hush makes the eventfd unreadable again.
func (b *Bell) hush() {
	var count [8]byte
	_, _ = unix.Read(b.fd, count[:]) // fails only if it was so already
}

// Close releases the bell, once nobody can ring it.
func (b *Bell) Close() { _ = unix.Close(b.fd) }
