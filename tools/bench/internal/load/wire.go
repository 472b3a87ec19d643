package load

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Burst is the number of frames in one system call.
const Burst = 64

const sendBuffer = 16 << 20

// Wire puts finished frames on a link. That costs a fraction of a UDP send,
// and needs no socket for each flow.
type Wire struct {
	fd       int
	vectors  [Burst]unix.Iovec
	messages [Burst]struct {
		header unix.Msghdr
		_      uint32
	}
}

// OpenWire opens a packet socket on a device of the calling thread's namespace.
func OpenWire(device int) (*Wire, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	w := &Wire{fd: fd}
	if err := errors.Join(
		unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: device}),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer),
	); err != nil {
		w.Close()
		return nil, fmt.Errorf("set up a packet socket: %w", err)
	}
	for i := range w.messages {
		w.messages[i].header.Iov = &w.vectors[i]
		w.messages[i].header.SetIovlen(1)
	}
	return w, nil
}

// Close closes the socket.
func (w *Wire) Close() { unix.Close(w.fd) }

// Send sends the frames of the given size that lie end to end in frames, at
// most [Burst] of them. It waits while the link's ring is full.
func (w *Wire) Send(frames []byte, size int) error {
	n := len(frames) / size
	for i := range n {
		w.vectors[i].Base = &frames[i*size]
		w.vectors[i].SetLen(size)
	}
	for sent, start := 0, time.Now(); sent < n; {
		took, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, uintptr(w.fd), uintptr(unsafe.Pointer(&w.messages[sent])), uintptr(n-sent), 0, 0, 0)
		switch {
		case errno == 0:
			sent += int(took)
		case (errno == unix.ENOBUFS || errno == unix.EINTR) && time.Since(start) < 5*time.Second:
			pause()
		default:
			return fmt.Errorf("send frames: %w", errno)
		}
	}
	return nil
}
