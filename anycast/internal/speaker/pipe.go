package speaker

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// pipe is one end. It stays out of Go's poller, whose O_NONBLOCK would be
// shared with the process that the descriptor is passed to.
type pipe struct {
	fd  int
	buf []byte
}

func send[T Order | Report](p *pipe, message T) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return unix.Send(p.fd, data, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// receive returns io.EOF once every copy of the other end is closed.
func receive[T Order | Report](p *pipe, deadline time.Time) (message T, err error) {
	if p.buf == nil {
		p.buf = make([]byte, maxMessage)
	}
	for {
		if err := awaitReadable(p.fd, deadline); err != nil {
			return message, err
		}
		switch n, _, err := unix.Recvfrom(p.fd, p.buf, unix.MSG_DONTWAIT); {
		case errors.Is(err, unix.EAGAIN):
		case errors.Is(err, unix.ECONNRESET), err == nil && n == 0:
			return message, io.EOF
		case err != nil:
			return message, err
		default:
			err = json.Unmarshal(p.buf[:n], &message)
			return message, err
		}
	}
}

// awaitReadable looks at least once, however late it is.
func awaitReadable(fd int, deadline time.Time) error {
	for {
		left := unix.NsecToTimespec(int64(max(time.Until(deadline), 0)))
		switch n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, &left, nil); {
		case errors.Is(err, unix.EINTR):
		case err == nil && n == 0:
			return os.ErrDeadlineExceeded
		default:
			return err
		}
	}
}
