package relay

import (
	"encoding/binary"
	"iter"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/hint"
	"weir/internal/spec"
)

// protocol is what the relay reads in a service's datagrams.
type protocol uint8

const (
	opaque protocol = iota
	dns
	quic
	wireGuard
	ipsec
	protocols
)

var (
	protocolOf = map[spec.Protocol]protocol{spec.DNS: dns, spec.QUIC: quic, spec.WireGuard: wireGuard, spec.IPsec: ipsec}
	// QUIC finds the path's MTU by what gets lost; the other two cannot.
	fragmentsOf = [protocols]engine.Fragments{quic: engine.FragmentNever, wireGuard: engine.FragmentAnywhere, ipsec: engine.FragmentAnywhere}
)

func (p protocol) hinted() bool { return p >= quic }

const (
	// indexLife is a little longer than a WireGuard key lasts.
	indexLife = 190 * time.Second
	// handshakeLife is how long a backend's first connection ID, or an IKE SA's
	// SPIs, are kept unless the flow goes on.
	handshakeLife = 30 * time.Second
	// renewEvery is how often a flow in use prolongs its hint.
	renewEvery = 15 * time.Second
	// keptCIDs is how many connection IDs a flow may leave behind in the table.
	// Beyond that, each takes the place of the one before.
	keptCIDs = 8

	dnsHeader = 12
)

// datagrams yields the datagrams of a train.
func datagrams(p *engine.Packet) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		rest := p.Data
		for len(rest) > p.Segment {
			if !yield(rest[:p.Segment]) {
				return
			}
			rest = rest[p.Segment:]
		}
		yield(rest)
	}
}

func lastDatagram(p *engine.Packet) []byte { return p.Data[(p.Count()-1)*p.Segment:] }

// readClient notes what a client's packet says about its flow.
func (r *Relay) readClient(b *Bucket, s *Service, f *flow, p *engine.Packet) {
	switch s.protocol {
	case dns:
		for d := range datagrams(p) {
			if len(d) >= dnsHeader {
				f.mark += queryMark(d)
			}
		}
	case quic:
		r.followCID(b, s, f, lastDatagram(p))
	case ipsec:
		r.renew(s, f)
	}
}

// readBackend learns from a backend's packet, and reports whether it completes
// its flow.
func (r *Relay) readBackend(s *Service, f *flow, p *engine.Packet) (complete bool) {
	for d := range datagrams(p) {
		switch s.protocol {
		case dns:
			if len(d) >= dnsHeader && d[2]&0x80 != 0 {
				f.mark -= queryMark(d)
				complete = f.mark == 0
			}
		case wireGuard:
			if index := hint.WireGuardSender(d); index != nil {
				r.learn(s, f, s.scope.ID(index), indexLife)
			}
		case quic:
			if cid := hint.QUICSource(d); cid != nil && !r.table.Backends[f.slot].named {
				f.cidLength = uint8(len(cid))
				s.hints.NoteLength(len(cid))
				r.learn(s, f, s.scope.ID(cid), handshakeLife)
			}
		case ipsec:
			r.followIKE(s, f, d)
		}
	}
	return complete
}

// queryMark makes a sum that is zero when each query has had its own answer,
// and is hardly ever so when one was answered twice and another not at all.
func queryMark(message []byte) uint32 {
	x := (uint32(binary.BigEndian.Uint16(message)) + 1) * 0x9e3779b1
	return (x^x>>15)*0x85ebca6b | 1
}

func (r *Relay) learn(s *Service, f *flow, id hint.ID, life time.Duration) (added bool) {
	return f.slot < spec.BackendSlots && s.hints.Learn(*r.Now, id, uint16(f.slot), life)
}

// renew keeps the hints of a flow in use for as long as the flow could last.
func (r *Relay) renew(s *Service, f *flow) {
	if f.hint == 0 || f.renewed == r.period() || s.hints == nil {
		return
	}
	f.renewed = r.period()
	r.learn(s, f, f.hint, s.idle+2*renewEvery)
	if s.protocol == ipsec {
		r.learn(s, f, s.addressID(&f.client.IP), s.idle+2*renewEvery)
	}
}

func (r *Relay) period() uint8 { return uint8(*r.Now / renewEvery) }

// followIKE learns the SPIs of an IKE SA from its backend, and that this is
// where the client's address is served.
func (r *Relay) followIKE(s *Service, f *flow, d []byte) {
	spis, _ := hint.IKESPIs(d, f.port)
	if spis == nil && f.hint != 0 {
		return
	}
	address := s.addressID(&f.client.IP)
	if slot, ok := s.hints.Find(*r.Now, address); ok && uint32(slot) != f.slot && (!r.serves(s, slot) || !r.table.Backends[slot].open) {
		s.hints.Forget(*r.Now, address, slot)
	}
	if f.hint = address; spis != nil {
		f.hint = s.scope.ID(spis)
	}
	// Both last only once the client goes on, which a forged source does not.
	f.renewed = r.period() - 1
	r.learn(s, f, f.hint, handshakeLife)
	r.learn(s, f, address, handshakeLife)
}

// shortCID returns the connection ID of a short header, if its length is known.
func (f *flow) shortCID(d []byte) []byte {
	if n := int(f.cidLength); n > 0 && len(d) > n && d[0]&hint.QUICLong == 0 {
		return d[1 : 1+n]
	}
	return nil
}

// followCID learns the connection IDs that a backend issued under encryption,
// as its client comes to use them.
func (r *Relay) followCID(b *Bucket, s *Service, f *flow, d []byte) {
	cid := f.shortCID(d)
	if cid == nil {
		return
	}
	if mark := fold(cid); mark == f.mark {
		r.renew(s, f)
	} else if f.answered() {
		f.mark = mark
		r.learnCID(s, f, cid)
	}
	if f.offload != 0 {
		r.request.Up, r.request.Down = s.guards(f, d)
		r.Offloader.SetGuards(b.offloads[f.offload-1].handle, &r.request.Up, &r.request.Down)
	}
}

func (r *Relay) learnCID(s *Service, f *flow, cid []byte) {
	if f.flags&borrowed != 0 {
		s.hints.Forget(*r.Now, f.hint, uint16(f.slot))
	}
	f.flags &^= borrowed
	f.hint, f.renewed = s.scope.ID(cid), r.period()
	switch added := r.learn(s, f, f.hint, s.idle+2*renewEvery); {
	case added && f.cids < keptCIDs:
		f.cids++
	case added:
		f.flags |= borrowed
	}
}

// fold tells a connection ID from the flow's last. It is never zero.
func fold(cid []byte) uint32 {
	le := binary.LittleEndian
	sum := le.Uint32(cid[len(cid)-hint.MinCID:])
	for ; len(cid) > hint.MinCID; cid = cid[hint.MinCID:] {
		sum = sum*0x9e3779b1 + le.Uint32(cid)
	}
	return max(sum, 1)
}

// guards keep for the worker the datagrams that it learns from. last is the
// client's latest, or nil.
func (s *Service) guards(f *flow, last []byte) (up, down spec.Guard) {
	switch s.protocol {
	case wireGuard:
		up = spec.Guard{Len: 1, Value: [spec.GuardBytes]byte{hint.WireGuardData}, Mask: [spec.GuardBytes]byte{0xff}}
		return up, up
	case ipsec:
		down = spec.Guard{Len: hint.IKEMarker, Mask: [spec.GuardBytes]byte{0xff, 0xff, 0xff, 0xff}, Not: true}
		if !hint.IKEMarked(f.port) {
			down = spec.Guard{Len: 1, Not: true} // nothing passes
		}
	case quic:
		down = spec.Guard{Len: 1, Mask: [spec.GuardBytes]byte{hint.QUICLong}}
		up = down
		if cid := f.shortCID(last); cid != nil && fold(cid) == f.mark {
			for i, b := range cid {
				up.Value[1+i], up.Mask[1+i] = b, 0xff
			}
			up.Len += f.cidLength
		} else if f.cidLength > 0 {
			up = spec.Guard{Len: 1, Not: true} // until the worker has learned the ID
		}
	}
	return up, down
}
