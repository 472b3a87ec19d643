package vnet

// Splitter turns one read from a TUN into complete IP packets, its segments.
// It refers to the read and never changes it.
type Splitter struct {
	packet []byte
	count  int
	// Segments share headers bytes and have up to step bytes of their own.
	headers, step int
	// The checksum covers everything from start and is at start+field.
	start, field int
	partial      bool   // a lone packet's checksum is unfinished
	protocol     uint8  // of the segments, if the packet is to be split
	pseudo       uint32 // the pseudo-header's sum without the length
}

// Reset starts on a read: a virtio-net header, then a packet. If the two make
// no sense, or the packet was cut short, it reports false and Count is 0.
func (s *Splitter) Reset(read []byte) bool {
	*s = Splitter{}
	if len(read) < HeaderSize {
		return false
	}
	if s.packet = Trim(read[HeaderSize:]); s.packet == nil {
		return false
	}
	h := parseHeader((*[HeaderSize]byte)(read))
	s.partial = h.flags&flagNeedsChecksum != 0
	if h.gsoType != gsoNone {
		return s.resetGSO(h)
	}
	s.start, s.field = int(h.checksumStart), int(h.checksumOffset)
	if s.partial && (s.start < s.fixedHeaderLen() || s.start+s.field+2 > len(s.packet)) {
		return false
	}
	s.count, s.step = 1, len(s.packet)
	return true
}

func (s *Splitter) fixedHeaderLen() int {
	if is4(s.packet) {
		return ip4Size
	}
	return ip6Size
}

// resetGSO finds the headers in the packet itself: h.headerLen is only a hint.
func (s *Splitter) resetGSO(h header) bool {
	t, ok := findTransport(s.packet)
	if !ok || t.fragment || t.signed || h.gsoSize == 0 {
		return false
	}
	l4 := s.packet[t.offset:]
	switch kind := h.gsoType &^ gsoECN; {
	case t.protocol == protoTCP && kind == tcpGSOType(s.packet):
		if len(l4) < tcpSize || tcpHeaderLen(l4) < tcpSize {
			return false
		}
		s.headers, s.field = t.offset+tcpHeaderLen(l4), tcpChecksum
	case t.protocol == protoUDP && kind == gsoUDP:
		s.headers, s.field = t.offset+udpSize, udpChecksum
	default:
		return false
	}
	if s.headers > len(s.packet) || t.routed && !s.partial {
		return false
	}
	s.start, s.protocol, s.step = t.offset, t.protocol, int(h.gsoSize)
	if s.partial && t.offset > s.fixedHeaderLen() {
		// There may be a source route. The kernel's sum has its final destination.
		s.pseudo = uint32(get16(l4, s.field)) + uint32(^uint16(len(l4)))
	} else {
		s.pseudo = pseudoSum(s.packet, t.protocol, 0)
	}
	s.count = max(1, (len(s.packet)-s.headers+s.step-1)/s.step)
	return true
}

func tcpGSOType(packet []byte) uint8 {
	if is4(packet) {
		return gsoTCP4
	}
	return gsoTCP6
}

// Packet returns the packet as it was read. Its addresses and ECN bits are
// those of every segment.
func (s *Splitter) Packet() []byte { return s.packet }

// Count is the number of segments, at most 65,535.
func (s *Splitter) Count() int { return s.count }

// Size is the length of segment i. Only the last can differ, and is then shorter.
func (s *Splitter) Size(i int) int { return min(s.headers+s.step, len(s.packet)-i*s.step) }

// Segment writes segment i to dst and returns Size(i). dst must not overlap
// the read, except that a sole segment may be finished in place, with Packet
// as dst.
func (s *Splitter) Segment(dst []byte, i int) int {
	dst = dst[:s.Size(i)]
	switch {
	case s.protocol != 0:
		s.cut(dst, i)
	case s.partial:
		copy(dst, s.packet[:s.start])
		total := copySum(dst[s.start:], s.packet[s.start:])
		put16(dst, s.start+s.field, finish(total, s.field))
	default:
		copy(dst, s.packet)
	}
	return len(dst)
}

func (s *Splitter) cut(dst []byte, i int) {
	skip := i * s.step
	copy(dst, s.packet[:s.headers])
	l4, length := dst[s.start:s.headers], len(dst)-s.start
	if is4(dst) {
		put16(dst, ip4ID, get16(s.packet, ip4ID)+uint16(i))
	}
	if s.protocol == protoUDP {
		put16(l4, udpLength, uint16(length))
	} else {
		put32(l4, tcpSequence, get32(l4, tcpSequence)+uint32(skip))
		if i > 0 {
			l4[tcpFlags] &^= tcpCWR
		}
		if i < s.count-1 {
			l4[tcpFlags] &^= tcpFIN | tcpPSH
		}
	}
	put16(l4, s.field, 0)
	// The payload goes first, so that the stores above are done before their
	// bytes are loaded again.
	total := copySum(dst[s.headers:], s.packet[skip+s.headers:skip+len(dst)])
	total += sum(l4) + s.pseudo + uint32(length)
	put16(l4, s.field, finish(total, s.field))
	setLength(dst, len(dst))
}
