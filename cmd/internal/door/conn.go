package door

import (
	"errors"
	"net"
	"os"
)

type listener struct {
	socket
	door    *Door
	name    string
	trusted bool
	closed  bool
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		if c, err := l.accept(); !errors.Is(err, os.ErrDeadlineExceeded) {
			return c, err
		}
	}
}

// accept fails with os.ErrDeadlineExceeded if the door shuts meanwhile.
func (l *listener) accept() (net.Conn, error) {
	d := l.door
	d.mu.Lock()
	for d.position != open && !l.closed {
		d.moved.Wait()
	}
	d.accepting++
	d.mu.Unlock()

	accepted, err := l.socket.Accept()

	d.mu.Lock()
	defer d.mu.Unlock()
	d.accepting--
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: accepted, door: d, trusted: l.trusted}
	d.conns[c] = true
	return c, nil
}

func (l *listener) Close() error {
	err := l.socket.Close()
	d := l.door
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.listeners[l.name] == l {
		delete(d.listeners, l.name)
	}
	l.closed = true
	d.moved.Broadcast()
	return err
}

// phase needs no knowledge of the protocol: a request has had its effect by the
// time that its answer starts.
type phase int

const (
	arrived phase = iota
	asking
	answered
)

// conn's phase is guarded by the door's mutex.
type conn struct {
	net.Conn
	door    *Door
	trusted bool
	phase   phase
}

func (c *conn) mayChange() bool { return c.trusted && c.phase == asking }

// Read keeps a new request back while the door is shut.
func (c *conn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if n == 0 {
		return 0, err
	}
	d := c.door
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.position != open && c.phase == answered {
		if d.position == left || !d.conns[c] {
			return 0, net.ErrClosed
		}
		d.moved.Wait()
	}
	c.phase = asking
	return n, err
}

func (c *conn) Write(b []byte) (int, error) {
	d := c.door
	d.mu.Lock()
	stale, last := d.position == left && !c.mayChange(), d.position == left
	if !last {
		c.phase = answered
	}
	d.mu.Unlock()
	if stale {
		return 0, net.ErrClosed
	}
	n, err := c.Conn.Write(b)
	if last { // only now may the process end
		d.mu.Lock()
		c.phase = answered
		d.mu.Unlock()
	}
	return n, err
}

func (c *conn) Close() error {
	d := c.door
	d.mu.Lock()
	delete(d.conns, c)
	d.moved.Broadcast()
	d.mu.Unlock()
	return c.Conn.Close()
}
