// Package uapi speaks WireGuard's cross-platform configuration protocol, which
// wg(8) and wgctrl use for a device that is not in the kernel.
package uapi

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
	"weir/internal/stats"
)

// maxLine bounds a line of a request. The longest valid one has under 100 bytes.
const maxLine = 64 << 10

// Device is one tunnel. Its methods are called concurrently.
type Device interface {
	State() stats.Tunnel
	Peers() iter.Seq[stats.Peer]
	// Change may wrap a unix.Errno, which the client is then given.
	Change(spec.TunnelChange) error
}

// Serve answers requests on l until stop is called. stop closes l, and returns
// once nothing uses d any more.
func Serve(l net.Listener, d Device, log *slog.Logger) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			conn, err := l.Accept()
			if err != nil {
				select { // out of descriptors, or stopping
				case <-ctx.Done():
				case <-time.After(100 * time.Millisecond):
				}
				continue
			}
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
				converse(conn, conn, d, log)
			})
		}
	})
	return func() {
		cancel()
		_ = l.Close()
		running.Wait()
	}
}

// converse answers one request after another, until r ends or makes no sense.
func converse(r io.Reader, w io.Writer, d Device, log *slog.Logger) {
	in, out := bufio.NewScanner(r), bufio.NewWriterSize(w, 64<<10)
	in.Buffer(make([]byte, maxLine), maxLine)
	for in.Scan() {
		// wg wants a positive errno from get, and a negative one from set.
		var errno int
		switch in.Text() {
		case "get=1":
			if !in.Scan() || in.Text() != "" {
				errno = int(unix.EPROTO)
			} else if writeState(out, d) != nil {
				return
			}
		case "set=1":
			change, err := readChange(in)
			if err == nil {
				err = d.Change(change)
			}
			if err != nil {
				log.Warn("refused a change from the UAPI socket", "error", err)
				errno = -int(errnoOf(err))
			}
		default:
			errno = -int(unix.EPROTO)
		}
		fmt.Fprintf(out, "errno=%d\n\n", errno)
		if out.Flush() != nil || errno == int(unix.EPROTO) || errno == -int(unix.EPROTO) {
			return
		}
	}
}

func errnoOf(err error) unix.Errno {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}
