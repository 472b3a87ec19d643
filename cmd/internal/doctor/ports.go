package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// Wildcards are the addresses on which a tunnel listens.
func Wildcards(port uint16) []netip.AddrPort {
	return []netip.AddrPort{netip.AddrPortFrom(netip.IPv4Unspecified(), port), netip.AddrPortFrom(netip.IPv6Unspecified(), port)}
}

func (e *exam) listeners() (all []netip.AddrPort) {
	for _, s := range e.Services {
		all = append(all, s.Listen...)
	}
	for _, t := range e.Tunnels {
		if t.File.ListenPort != 0 {
			all = append(all, Wildcards(t.File.ListenPort)...)
		}
	}
	return all
}

func (e *exam) ports() {
	for _, addr := range e.listeners() {
		t := e.on("port", addr.String())
		if slices.Contains(e.Serving, addr) {
			t.ok("the running weir has it")
			continue
		}
		// weir adds its anycast addresses itself.
		virtual := e.Anycast != nil && slices.ContainsFunc(e.Anycast.Prefixes, func(p spec.Prefix) bool { return slices.Contains(p.Addresses, addr.Addr()) })
		switch err := tryBind(addr, virtual); {
		case err == nil:
			t.ok("free")
		case errors.Is(err, unix.EADDRINUSE):
			t.fail(fmt.Sprintf("sudo ss -ulpn 'sport = :%d'", addr.Port()), "another program has it; find it and stop it")
		case errors.Is(err, unix.EACCES):
			t.fail(e.withCapabilities(), "a low port needs CAP_NET_BIND_SERVICE")
		case errors.Is(err, unix.EADDRNOTAVAIL):
			t.fail("sudo ip address add "+text.Shell(netip.PrefixFrom(addr.Addr(), addr.Addr().BitLen()).String())+" dev lo", "this host lacks the address")
		default:
			t.skip("%v", err)
		}
	}
}

func tryBind(addr netip.AddrPort, anyAddress bool) error {
	family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16()})
	if addr.Addr().Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if family == unix.AF_INET6 {
		err = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 1)
	}
	if anyAddress {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_FREEBIND, 1))
	}
	if err != nil {
		return err
	}
	return unix.Bind(fd, name)
}

func (e *exam) forwarding() {
	for _, f := range []struct {
		name, sysctl string
		is4          bool
	}{{"IPv4", "net.ipv4.ip_forward", true}, {"IPv6", "net.ipv6.conf.all.forwarding", false}} {
		tunnelled := false
		for _, t := range e.Tunnels {
			tunnelled = tunnelled || slices.ContainsFunc(t.File.Addresses, func(p netip.Prefix) bool { return p.Addr().Is4() == f.is4 })
		}
		t, fix := e.on("forwarding", f.name), "sudo sysctl -w "+f.sysctl+"=1"
		switch on := sysctl(f.sysctl); {
		case on < 0:
			t.skip("this host has no %s", f.name)
		case on > 0:
			t.ok("on")
		case e.Node.Offload == spec.OffloadXDP:
			t.lack(f.is4 && sysctl("net.ipv6.conf.all.forwarding") < 1, fix, "off, so XDP cannot look up routes")
		case tunnelled:
			t.warn(fix, "off, so peers reach this host and nothing beyond it")
		default:
			t.ok("off, and not needed")
		}
	}
}
