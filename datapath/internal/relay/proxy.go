package relay

import (
	"encoding/binary"

	"weir/datapath/internal/engine"
	"weir/internal/spec"
)

const (
	proxySignature = "\r\n\r\n\x00\r\nQUIT\n"
	proxyLongest   = 52
	// proxyRoom holds the largest datagram with its header, and a batch of small ones.
	proxyRoom = 256 << 10
)

// appendProxyHeader appends a flow's PROXY protocol v2 header.
func appendProxyHeader(to []byte, f *flow) []byte {
	to = append(to, proxySignature...)
	if f.client.IP.Is4() {
		to = append(to, 0x21, 0x12, 0, 12)
		to = append(append(to, f.client.IP[12:]...), f.local[12:]...)
	} else {
		to = append(to, 0x21, 0x22, 0, 36)
		to = append(append(to, f.client.IP[:]...), f.local[:]...)
	}
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(to, f.client.Port), f.port)
}

// sendProxied copies the datagrams that need a header behind one. The Outbox
// joins them into a train again.
func (r *Relay) sendProxied(mode spec.Proxy, f *flow, s *engine.Socket, path *engine.Path, p *engine.Packet) {
	if r.proxied == nil {
		r.proxied = make([]byte, 0, proxyRoom)
	}
	rest := p.Data
	for range p.Count() {
		if mode == spec.ProxyFirst && f.flags&introduced != 0 {
			r.out.Send(s, path, rest, p.Segment)
			return
		}
		f.flags |= introduced
		size := min(p.Segment, len(rest))
		if len(r.proxied)+proxyLongest+size > proxyRoom {
			r.out.Flush()
			r.proxied = r.proxied[:0]
		}
		start := len(r.proxied)
		r.proxied, rest = append(appendProxyHeader(r.proxied, f), rest[:size]...), rest[size:]
		r.out.Send(s, path, r.proxied[start:], len(r.proxied)-start)
	}
}
