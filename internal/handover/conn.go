// Package handover carries a running node's state and descriptors to the
// process that replaces it. docs/upgrade.md describes the exchange.
//
// The format is a promise to later releases. JSON messages may gain fields,
// records may grow at their end, and a body may gain sections at its end;
// anything else needs a new Version, and a reader for the old one.
package handover

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Version is that of the format which this build writes.
const Version = 1

const (
	headerSize    = 32
	nameSize      = 20
	maxBody       = 1 << 30
	maxFiles      = 1 << 20
	filesPerWrite = 250 // the kernel takes 253
	failureName   = "failure"
)

// Conn is one end of a hand-over. It is not safe for concurrent use.
type Conn struct {
	// Timeout bounds each Send and Receive. Zero is no bound.
	Timeout time.Duration
	// Before, if set, is told the name of each message that is about to be sent
	// or awaited.
	Before func(name string)

	conn *net.UnixConn
}

// Pair makes a connection. The descriptor is the other end, for Open.
func Pair() (*Conn, int, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, -1, fmt.Errorf("make a socket pair: %w", err)
	}
	c, err := Open(fds[0])
	if err != nil {
		_ = unix.Close(fds[1])
		return nil, -1, err
	}
	return c, fds[1], nil
}

// Open takes fd over.
func Open(fd int) (*Conn, error) {
	file := os.NewFile(uintptr(fd), "hand-over")
	defer func() { _ = file.Close() }()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, fmt.Errorf("open the hand-over socket: %w", err)
	}
	stream, ok := conn.(*net.UnixConn)
	if !ok {
		_ = conn.Close()
		return nil, errors.New("the hand-over descriptor is not a Unix socket")
	}
	return &Conn{conn: stream}, nil
}

// Close may be called while another goroutine sends or receives, to stop it.
func (c *Conn) Close() { _ = c.conn.Close() }

func (c *Conn) begin(name string) {
	if c.Before != nil {
		c.Before(name)
	}
	var deadline time.Time
	if c.Timeout > 0 {
		deadline = time.Now().Add(c.Timeout)
	}
	_ = c.conn.SetDeadline(deadline) // on a closed socket the next call fails
}

// Send sends a named message. The caller keeps its descriptors.
func (c *Conn) Send(name string, body []byte, files ...int) error {
	c.begin(name)
	var header [headerSize]byte
	copy(header[:nameSize], name)
	binary.LittleEndian.PutUint32(header[nameSize:], Version)
	binary.LittleEndian.PutUint32(header[nameSize+4:], uint32(len(body)))
	binary.LittleEndian.PutUint32(header[nameSize+8:], uint32(len(files)))
	_, err := (&net.Buffers{header[:], body}).WriteTo(c.conn)
	for some := range slices.Chunk(files, filesPerWrite) {
		if err == nil {
			_, _, err = c.conn.WriteMsgUnix([]byte{0}, unix.UnixRights(some...), nil)
		}
	}
	if err != nil {
		return fmt.Errorf("send %q: %w", name, err)
	}
	return nil
}

// Fail tells the other end why this one gives up. Its next Receive returns that.
func (c *Conn) Fail(cause error) { _ = c.Send(failureName, []byte(cause.Error())) }

// Receive awaits a named message. Its descriptors are the caller's. The error
// wraps io.EOF if the other end has closed between two messages.
func (c *Conn) Receive(name string) (body []byte, files []int, err error) {
	c.begin(name)
	got, body, files, err := c.receive()
	switch {
	case err != nil:
		err = fmt.Errorf("wait for %q: %w", name, err)
	case got == failureName:
		err = errors.New(string(body))
	case got != name:
		err = fmt.Errorf("got %q instead of %q", got, name)
	}
	if err != nil {
		CloseAll(files)
		return nil, nil, err
	}
	return body, files, nil
}

func (c *Conn) receive() (name string, body []byte, files []int, err error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.conn, header[:]); err != nil {
		return "", nil, nil, err
	}
	name = unix.ByteSliceToString(header[:nameSize])
	field := func(i int) int { return int(binary.LittleEndian.Uint32(header[nameSize+4*i:])) }
	switch version := field(0); {
	case version != Version && name != failureName:
		return "", nil, nil, fmt.Errorf("the other process writes hand-over format %d, and this one reads format %d", version, Version)
	case field(1) > maxBody || field(2) > maxFiles:
		return "", nil, nil, fmt.Errorf("a message of %d bytes and %d descriptors is too large", field(1), field(2))
	}
	body = make([]byte, field(1))
	if _, err := io.ReadFull(c.conn, body); err != nil {
		return "", nil, nil, errors.Join(io.ErrUnexpectedEOF, withoutEOF(err))
	}
	for len(files) < field(2) && err == nil {
		files, err = c.receiveFiles(files)
	}
	return name, body, files, err
}

func withoutEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (c *Conn) receiveFiles(files []int) ([]int, error) {
	control := make([]byte, unix.CmsgSpace(4*filesPerWrite))
	_, n, flags, _, err := c.conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return files, errors.Join(io.ErrUnexpectedEOF, withoutEOF(err))
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err == nil && len(messages) == 1 {
		var some []int
		some, err = unix.ParseUnixRights(&messages[0])
		files = append(files, some...)
	}
	if err == nil && (len(messages) != 1 || flags&unix.MSG_CTRUNC != 0) {
		err = errors.New("descriptors were lost on the way; is the limit on open files too low?")
	}
	return files, err
}

// CloseAll closes descriptors.
func CloseAll(files []int) {
	for _, fd := range files {
		_ = unix.Close(fd)
	}
}

// SendJSON sends v as a message.
func SendJSON[T any](c *Conn, name string, v T, files ...int) error {
	body, err := json.Marshal(v)
	if err != nil {
		return fmt.Errorf("encode %q: %w", name, err)
	}
	defer clear(body) // it may hold keys
	return c.Send(name, body, files...)
}

// ReceiveJSON awaits what SendJSON sent.
func ReceiveJSON[T any](c *Conn, name string) (v T, files []int, err error) {
	body, files, err := c.Receive(name)
	if err != nil {
		return v, nil, err
	}
	defer clear(body)
	if err := json.Unmarshal(body, &v); err != nil {
		CloseAll(files)
		return v, nil, fmt.Errorf("decode %q: %w", name, err)
	}
	return v, files, nil
}
