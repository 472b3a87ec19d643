package engine

import (
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Fragments says what a socket does with a datagram above the path's MTU.
type Fragments uint8

// The choices.
const (
	// FragmentHere is the kernel's default: fragment at this host, and ask
	// routers not to.
	FragmentHere Fragments = iota
	// FragmentNever refuses the datagram, so that the ends can find the MTU.
	FragmentNever
	// FragmentAnywhere lets routers fragment too.
	FragmentAnywhere
)

// SocketOptions shape a UDP socket.
type SocketOptions struct {
	Shared    bool // SO_REUSEPORT
	Local     bool // report the address that each packet came to
	NoGRO     bool
	Fragments Fragments
	Buffer    int
}

// Bind opens a UDP socket on addr, for its family alone.
func Bind(addr netip.AddrPort, o SocketOptions) (int, error) {
	family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16()})
	if addr.Addr().Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open a socket: %w", err)
	}
	if err = configure(fd, family == unix.AF_INET, o); err == nil {
		err = unix.Bind(fd, name)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func configure(fd int, is4 bool, o SocketOptions) error {
	level, tos, local := unix.SOL_IPV6, unix.IPV6_RECVTCLASS, unix.IPV6_RECVPKTINFO
	if is4 {
		level, tos, local = unix.SOL_IP, unix.IP_RECVTOS, unix.IP_PKTINFO
	}
	for _, opt := range [...]struct {
		wanted      bool
		level, name int
	}{
		{true, level, tos},
		{o.Local, level, local},
		{!is4, unix.SOL_IPV6, unix.IPV6_V6ONLY},
		{o.Shared, unix.SOL_SOCKET, unix.SO_REUSEPORT},
		{!o.NoGRO, unix.SOL_UDP, unix.UDP_GRO},
	} {
		if !opt.wanted {
			continue
		}
		if err := unix.SetsockoptInt(fd, opt.level, opt.name, 1); err != nil {
			return fmt.Errorf("set socket option %d/%d: %w", opt.level, opt.name, err)
		}
	}
	if o.Buffer > 0 {
		setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, o.Buffer)
		setBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, o.Buffer)
	}
	if o.Fragments == FragmentHere {
		return nil
	}
	return SetFragments(fd, is4, o.Fragments)
}

// setBuffer takes what it can get; ReceiveBuffer tells how much that was.
func setBuffer(fd, forced, plain, size int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size)
	}
}

// SetFragments changes how a socket treats large datagrams.
func SetFragments(fd int, is4 bool, f Fragments) error {
	mode := [...]int{FragmentHere: unix.IP_PMTUDISC_WANT, FragmentNever: unix.IP_PMTUDISC_DO, FragmentAnywhere: unix.IP_PMTUDISC_DONT}[f]
	if is4 {
		return unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_MTU_DISCOVER, mode)
	}
	if f == FragmentAnywhere { // IPv6 routers never fragment
		mode = unix.IPV6_PMTUDISC_WANT
	}
	return unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, mode)
}

// Memory is the kernel's account of a socket's receive queue.
type Memory struct {
	Queued        int    // bytes, overheads included
	ReceiveBuffer int    // as SocketOptions.Buffer counts it
	Drops         uint32 // since the socket was opened; a train counts once
}

// MemoryOf asks the kernel about an open socket.
func MemoryOf(fd int) Memory {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return Memory{
		Queued:        int(info[unix.SK_MEMINFO_RMEM_ALLOC]),
		ReceiveBuffer: int(info[unix.SK_MEMINFO_RCVBUF]) / 2, // the kernel doubles it
		Drops:         info[unix.SK_MEMINFO_DROPS],
	}
}

// Empty reports whether nothing waits to be read from fd.
func Empty(fd int) bool {
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	_, err := unix.Poll(fds[:], 0)
	return err == nil && fds[0].Revents&unix.POLLIN == 0
}
