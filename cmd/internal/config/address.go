package config

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

var broadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// parseAddr reads a unicast or unspecified address.
func parseAddr(s string) (netip.Addr, error) {
	a, err := netip.ParseAddr(s)
	switch a = a.Unmap(); {
	case err != nil && !strings.Contains(s, ":") && strings.Trim(s, "0123456789./") != "":
		return a, errors.New("needs an IP address; host names are not resolved")
	case err != nil:
		return a, errors.New("has no valid IP address")
	case a.Zone() != "":
		return a, errors.New("has a zone; link-local addresses are not supported")
	case a.IsMulticast() || a == broadcast:
		return a, errors.New("is not a unicast address")
	}
	return a, nil
}

func splitHostPort(s string) (host string, port uint16, err error) {
	host, digits, err := net.SplitHostPort(s)
	if err != nil {
		return "", 0, errors.New("is not an address and port, such as 192.0.2.1:53 or [2001:db8::1]:53")
	}
	n, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || n == 0 {
		return "", 0, errors.New("needs a port from 1 to 65535")
	}
	return host, uint16(n), nil
}

// parseListen returns one address for each socket.
func (h *Host) parseListen(s string) ([]netip.AddrPort, error) {
	host, port, err := splitHostPort(s)
	if err != nil {
		return nil, err
	}
	if host == "" || host == "*" {
		return h.wildcards(port), nil
	}
	a, err := parseAddr(host)
	if err != nil {
		return nil, err
	}
	return []netip.AddrPort{netip.AddrPortFrom(a, port)}, nil
}

func (h *Host) wildcards(port uint16) []netip.AddrPort {
	all := []netip.AddrPort{netip.AddrPortFrom(netip.IPv4Unspecified(), port)}
	if h.IPv6 {
		all = append(all, netip.AddrPortFrom(netip.IPv6Unspecified(), port))
	}
	return all
}

func parseSpecific(s string) (netip.Addr, error) {
	a, err := parseAddr(s)
	if err == nil && a.IsUnspecified() {
		err = errors.New("needs a specific address")
	}
	return a, err
}

func parseBackend(s string) (netip.AddrPort, error) {
	host, port, err := splitHostPort(s)
	if err != nil {
		return netip.AddrPort{}, err
	}
	a, err := parseSpecific(host)
	return netip.AddrPortFrom(a, port), err
}

func family(a netip.Addr) string {
	if a.Is4() {
		return "IPv4"
	}
	return "IPv6"
}
