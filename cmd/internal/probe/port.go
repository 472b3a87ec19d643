package probe

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// sparePort is one UDP port held for the time when upstream sockets have taken
// all of the host's ephemeral ports. Probes then share it, each socket
// connected to a different server.
type sparePort struct {
	mu     sync.Mutex
	holder net.PacketConn
	busy   map[netip.AddrPort]bool
}

var reusePort = option(unix.SOL_SOCKET, unix.SO_REUSEPORT)

// dial returns a connected socket, and a function to call after closing it.
func (s *sparePort) dial(t Target) (conn *net.UDPConn, release func(), err error) {
	port := s.reserve()
	conn, err = new(net.Dialer).DialUDP(context.Background(), "udp", netip.AddrPortFrom(t.Source, 0), t.Address)
	if noPort := errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EADDRINUSE); !noPort || port == 0 || !s.setBusy(t.Address, true) {
		return conn, func() {}, err
	}
	release = func() { s.setBusy(t.Address, false) }
	source := t.Source
	if !source.IsValid() {
		if source = netip.IPv4Unspecified(); t.Address.Addr().Is6() {
			source = netip.IPv6Unspecified()
		}
	}
	dialer := net.Dialer{Control: reusePort}
	if conn, err = dialer.DialUDP(context.Background(), "udp", netip.AddrPortFrom(source, port), t.Address); err != nil {
		release()
	}
	return conn, release, err
}

// reserve returns the port, or 0 if none can be had.
func (s *sparePort) reserve() uint16 {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Any free port will do if the ephemeral ones are gone already.
	for try, port := 0, 0; s.holder == nil && try < 16; try++ {
		s.hold(port)
		port = 1024 + rand.IntN(65536-1024) //nolint:gosec // no secret
	}
	if s.holder == nil {
		return 0
	}
	return s.holder.LocalAddr().(*net.UDPAddr).AddrPort().Port()
}

// hold allows sharing only after the bind, which would otherwise succeed on a
// listener's port and take a share of its packets.
func (s *sparePort) hold(port int) {
	holder, err := new(net.ListenConfig).ListenPacket(context.Background(), "udp", ":"+strconv.Itoa(port))
	if err != nil {
		return
	}
	raw, err := holder.(*net.UDPConn).SyscallConn()
	if err != nil || reusePort("", "", raw) != nil {
		_ = holder.Close()
		return
	}
	s.holder, s.busy = holder, map[netip.AddrPort]bool{}
}

// setBusy reports whether it made a change.
func (s *sparePort) setBusy(server netip.AddrPort, busy bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	was := s.busy[server]
	if s.busy[server] = busy; !busy {
		delete(s.busy, server)
	}
	return was != busy
}

func (s *sparePort) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holder != nil {
		_ = s.holder.Close()
		s.holder = nil
	}
}
