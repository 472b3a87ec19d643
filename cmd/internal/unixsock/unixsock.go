// Package unixsock makes Unix sockets that only their owner may connect to,
// at paths of any length.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"
)

// maxConnections is how many a listener serves at once. More wait in its backlog.
const maxConnections = 64

// ErrInUse means that a live process listens at the path.
var ErrInUse = errors.New("another process is listening on it")

// Listen listens at path, replacing a socket whose process has died. Closing
// the listener removes the socket.
func Listen(path string) (net.Listener, error) {
	if err := removeStale(path); err != nil {
		return nil, fmt.Errorf("listen on %s: %w", path, err)
	}
	// The file takes its mode from the socket, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }), err)
	}}
	l, err := withShortPath(path, func(short string) (net.Listener, error) {
		return config.Listen(context.Background(), "unix", short)
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", path, err)
	}
	return Adopt(path, l)
}

// Adopt is Listen for a socket that is bound to path already.
func Adopt(path string, l net.Listener) (net.Listener, error) {
	socket, ok := l.(*net.UnixListener)
	if !ok {
		return nil, fmt.Errorf("listen on %s: %w", path, unix.EAFNOSUPPORT)
	}
	socket.SetUnlinkOnClose(false) // it knows only the short path
	return &listener{socket, netutil.LimitListener(l, maxConnections), sync.OnceFunc(func() { _ = os.Remove(path) })}, nil
}

type listener struct {
	*net.UnixListener
	limited net.Listener
	unlink  func()
}

func (l *listener) Accept() (net.Conn, error) { return l.limited.Accept() }

func (l *listener) Close() error {
	l.unlink()
	return l.limited.Close()
}

func removeStale(path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return nil //nolint:nilerr // nothing is there, or bind will say what is wrong
	}
	if info.Mode().Type() != fs.ModeSocket {
		return errors.New("a file that is not a socket is in the way")
	}
	conn, err := Dial(context.Background(), path)
	switch {
	case err == nil:
		_ = conn.Close()
		return ErrInUse
	case errors.Is(err, unix.ECONNREFUSED):
		return os.Remove(path)
	}
	return err
}

// Dial connects to the socket at path. A failure is a bare errno where there is one.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	return withShortPath(path, func(short string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", short)
	})
}

// withShortPath calls f with a name for path that fits in a sockaddr_un.
func withShortPath[T any](path string, f func(string) (T, error)) (result T, err error) {
	if len(path) >= len(unix.RawSockaddrUnix{}.Path) || path[0] == '@' {
		dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return result, err
		}
		defer unix.Close(dir)
		path = fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path))
	}
	result, err = f(path)
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		err = errno
	}
	return result, err
}
