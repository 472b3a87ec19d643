// Package door holds the stream sockets on which a daemon takes requests, so
// that an upgrade can hold the requests back and pass the sockets on. Callers
// wait in the backlog meanwhile, for whichever process opens the door next.
package door

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"weir/cmd/internal/unixsock"
)

// grace is how long Shut waits for callers that cannot change anything: those
// that have not spoken yet, and those of a TCP socket.
const grace = 500 * time.Millisecond

var errBusy = errors.New("another command is still under way; try again")

type position int

const (
	open position = iota
	shut
	left // for good, to another process
)

// Door is a daemon's listeners. It is safe for concurrent use.
type Door struct {
	mu        sync.Mutex
	moved     sync.Cond
	position  position
	inherited map[string]int
	listeners map[string]*listener
	conns     map[*conn]bool
	accepting int // calls that may have taken a connection that conns lacks
}

// New returns a door. Given another process's Sockets, it starts shut.
func New(inherited map[string]int) *Door {
	d := &Door{inherited: inherited, listeners: map[string]*listener{}, conns: map[*conn]bool{}}
	d.moved.L = &d.mu
	if inherited != nil {
		d.position = shut
	}
	return d
}

type socket interface {
	net.Listener
	syscall.Conn
	SetDeadline(time.Time) error
}

// Unix listens at path as unixsock does. Its callers may change the daemon.
func (d *Door) Unix(path string) (net.Listener, error) {
	return d.listen("unix:"+path, true, func(inherited net.Listener) (net.Listener, error) {
		if inherited != nil {
			return unixsock.Adopt(path, inherited)
		}
		return unixsock.Listen(path)
	})
}

// TCP listens on address, for callers that only read.
func (d *Door) TCP(address string) (net.Listener, error) {
	return d.listen("tcp:"+address, false, func(inherited net.Listener) (net.Listener, error) {
		if inherited != nil {
			return inherited, nil
		}
		return new(net.ListenConfig).Listen(context.Background(), "tcp", address)
	})
}

func (d *Door) listen(name string, trusted bool, obtain func(inherited net.Listener) (net.Listener, error)) (l net.Listener, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if fd, ok := d.inherited[name]; ok {
		delete(d.inherited, name)
		file := os.NewFile(uintptr(fd), name)
		defer file.Close()
		if l, err = net.FileListener(file); err != nil {
			return nil, fmt.Errorf("inherit %s: %w", name, err)
		}
	}
	if l, err = obtain(l); err != nil {
		return nil, err
	}
	d.listeners[name] = &listener{socket: l.(socket), door: d, name: name, trusted: trusted}
	return d.listeners[name], nil
}

// Sockets returns the descriptors, which stay the door's.
func (d *Door) Sockets() (sockets map[string]int, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	sockets = map[string]int{}
	for name, l := range d.listeners {
		raw, err := l.SyscallConn()
		if err == nil {
			err = raw.Control(func(fd uintptr) { sockets[name] = int(fd) })
		}
		if err != nil {
			return nil, fmt.Errorf("pass %s on: %w", name, err)
		}
	}
	return sockets, nil
}

// Shut takes no more callers or requests, and waits until those under way are
// answered, but for own of them. Open must follow even if it fails.
func (d *Door) Shut(own int, patience time.Duration) error {
	d.move(shut, time.Unix(1, 0))
	if !d.await(patience, func() bool { return d.accepting == 0 }) {
		return errBusy
	}
	d.await(grace, func() bool { return d.count(func(c *conn) bool { return c.phase != answered }) <= own })
	d.mu.Lock()
	for c := range d.conns {
		if c.phase == arrived {
			c.phase = answered // its first request now waits like any later one
		}
	}
	d.mu.Unlock()
	if !d.await(patience, func() bool { return d.count((*conn).mayChange) <= own }) {
		return errBusy
	}
	return nil
}

// Open serves again, or for the first time.
func (d *Door) Open() { d.move(open, time.Time{}) }

// Leave follows Shut once another process has the sockets. It waits for the
// answers to Shut's own requests, and breaks every other answer off, since
// that may come from a datapath that has stopped.
func (d *Door) Leave(patience time.Duration) {
	d.move(left, time.Unix(1, 0))
	d.await(patience, func() bool { return d.count((*conn).mayChange) == 0 })
}

func (d *Door) move(to position, acceptUntil time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.position = to
	for _, l := range d.listeners {
		_ = l.SetDeadline(acceptUntil) // fails only once it is closed
	}
	d.moved.Broadcast()
}

// await reports whether done, which it calls under the mutex, came true in time.
func (d *Door) await(patience time.Duration, done func() bool) bool {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		d.mu.Lock()
		ok := done()
		d.mu.Unlock()
		if ok {
			return true
		}
	}
	return false
}

func (d *Door) count(matches func(*conn) bool) (n int) {
	for c := range d.conns {
		if matches(c) {
			n++
		}
	}
	return n
}
