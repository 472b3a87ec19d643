// Package probe asks a server, in its own protocol, whether it works.
package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
)

const maxReply = 4096 // bytes of a datagram that are looked at

// proxyLocal is the PROXY protocol v2 header of a proxy's own traffic.
var proxyLocal = []byte("\r\n\r\n\x00\r\nQUIT\n\x20\x00\x00\x00")

// ErrLocal marks a probe that could not be sent for want of something on this
// host. It says nothing about the server.
var ErrLocal = errors.New("could not probe")

// Target is a server, and the address to speak to it from.
type Target struct {
	Address netip.AddrPort
	Source  netip.Addr // the zero value leaves it to the route
}

// Prober runs probes. Each has a socket of its own, so that it hears of ICMP
// errors, and packets for a dead neighbour fill nobody else's buffer.
// The zero value is ready, and safe for concurrent use.
type Prober struct{ spare sparePort }

// Close releases what the Prober holds between probes.
func (pr *Prober) Close() { pr.spare.close() }

// Run probes t once. It returns nil if the server is healthy, and otherwise a
// short error for people.
func (pr *Prober) Run(ctx context.Context, p spec.Probe, t Target) error {
	if p.Port != 0 {
		t.Address = netip.AddrPortFrom(t.Address.Addr(), p.Port)
	}
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	run := pr.overUDP
	if p.Kind == spec.ProbeTCP || p.Kind == spec.ProbeHTTP {
		run = overTCP
	}
	err := run(ctx, &p, t)
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case slices.Contains([]syscall.Errno{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, unix.EADDRINUSE, unix.EAGAIN}, errno):
		return fmt.Errorf("%w: %w", ErrLocal, errno)
	case errno == unix.EADDRNOTAVAIL && t.Source.IsValid():
		return fmt.Errorf("cannot send from %v: %w", t.Source, errno)
	case errno != 0:
		return errno
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("no answer within %v", p.Timeout)
	}
	return err
}

// interrupt ends conn's reads and writes when ctx ends.
func interrupt(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(0, 1)) })
}

func withHeader(p *spec.Probe, request []byte) []byte {
	if p.Proxy {
		return slices.Concat(proxyLocal, request)
	}
	return request
}

func (pr *Prober) overUDP(ctx context.Context, p *spec.Probe, t Target) error {
	x, err := newExchange(p)
	if err != nil {
		return err
	}
	conn, release, err := pr.spare.dial(t)
	if err != nil {
		return err
	}
	defer release()
	defer conn.Close()
	defer interrupt(ctx, conn)()
	if _, err := conn.Write(withHeader(p, x.request)); err != nil {
		return err
	}
	var stray error
	for reply := make([]byte, maxReply); ; {
		n, err := conn.Read(reply)
		if errors.Is(err, os.ErrDeadlineExceeded) && stray != nil {
			return stray
		} else if err != nil {
			return err
		}
		err = x.judge(reply[:n])
		if _, isStray := errors.AsType[strayError](err); !isStray {
			return err
		}
		stray = err
	}
}

func overTCP(ctx context.Context, p *spec.Probe, t Target) error {
	dialer := net.Dialer{KeepAlive: -1, Control: option(unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT)}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(t.Source, 0), t.Address)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer interrupt(ctx, conn)()
	if p.Kind == spec.ProbeTCP {
		_, err := conn.Write(withHeader(p, nil))
		return err
	}
	if _, err := conn.Write(withHeader(p, httpRequest(p, t.Address))); err != nil {
		return err
	}
	if err := judgeHTTP(conn, p.Status); err != nil {
		return err
	}
	// Closing on unread data would reset the connection, which servers log.
	_ = conn.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
	_, _ = io.CopyN(io.Discard, conn, maxHTTPReply)
	return nil
}

// option switches a socket option on, before the socket is bound.
func option(level, name int) func(string, string, syscall.RawConn) error {
	return func(_, _ string, c syscall.RawConn) error {
		var err error
		return errors.Join(c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, name, 1) }), err)
	}
}
