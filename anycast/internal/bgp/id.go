package bgp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"

	"weir/internal/spec"
)

// routerID defaults to our address towards a neighbour, so that nodes can
// share one file. With IPv6 alone it is a hash of that, as RFC 6286 allows.
func routerID(c spec.Speaker) (netip.Addr, error) {
	if c.RouterID.IsValid() {
		return c.RouterID, nil
	}
	var fallback netip.Addr
	failure := errors.New("there is no neighbor")
	for _, n := range c.Neighbors {
		switch a, err := sourceTowards(n); {
		case err != nil:
			failure = err
		case a.Is4():
			return a, nil
		case !fallback.IsValid():
			fallback, _ = netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, max(crc32.ChecksumIEEE(a.AsSlice()), 1)))
		}
	}
	if !fallback.IsValid() {
		return fallback, fmt.Errorf("find our address towards a neighbor: %w; set router_id", failure)
	}
	return fallback, nil
}

func sourceTowards(n spec.Neighbor) (netip.Addr, error) {
	if n.LocalAddress.IsValid() {
		return n.LocalAddress, nil
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(n.Address, n.Port))) // sends nothing
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
