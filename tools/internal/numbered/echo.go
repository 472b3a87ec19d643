// Package numbered sends numbered datagrams to an echo server and accounts for
// each one. A flow keeps a fixed number in flight, so a slow machine slows it
// down but overflows no buffer: every loss is a fault.
package numbered

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"weir/internal/netlab"
)

// A datagram is its flow's ID, its number, the path that the server saw, and
// filler that depends on the first two.
const (
	numberAt = 8
	pathAt   = 16
	addrSize = 18

	// MinSize is the size of the smallest datagram.
	MinSize = pathAt + 2*addrSize
)

// Path is the last leg of a datagram's way to the server.
type Path struct{ From, To netip.AddrPort }

func (p Path) put(datagram []byte) {
	for i, a := range []netip.AddrPort{p.From, p.To} {
		field, ip := datagram[pathAt+i*addrSize:], a.Addr().As16()
		copy(field, ip[:])
		binary.BigEndian.PutUint16(field[16:], a.Port())
	}
}

func pathOf(datagram []byte) Path {
	at := func(field []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(field)).Unmap(), binary.BigEndian.Uint16(field[16:]))
	}
	return Path{at(datagram[pathAt:]), at(datagram[pathAt+addrSize:])}
}

// Echo is a server that returns each datagram, with its Path filled in.
type Echo struct {
	conn *net.UDPConn
	done chan struct{}
}

// Listen starts an Echo.
func Listen(ns *netlab.NS, addr netip.AddrPort) (*Echo, error) {
	conn, err := ns.ListenUDP(addr)
	if err != nil {
		return nil, err
	}
	Enlarge(conn)
	e := &Echo{conn, make(chan struct{})}
	go e.serve(addr)
	return e, nil
}

func (e *Echo) serve(addr netip.AddrPort) {
	defer close(e.done)
	buf := make([]byte, 1<<16)
	for {
		n, from, err := e.conn.ReadFromUDPAddrPort(buf)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil && n >= MinSize {
			Path{from, addr}.put(buf)
			_, _ = e.conn.WriteToUDPAddrPort(buf[:n], from) // the flow counts the loss
		}
	}
}

// Close stops the server.
func (e *Echo) Close() {
	_ = e.conn.Close()
	<-e.done
}
