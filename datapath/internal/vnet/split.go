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
	partial      bool  // a lone packet's checksum is unfinished
	protocol     uint8 // of the segments, if the packet is to be split
	// The sums of all that is the same in every segment: in the IPv4 header, and
	// in the transport header with its pseudo-header.
	ipSum, transportSum uint32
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
	s.sumHeaders()
	s.count = max(1, (len(s.packet)-s.headers+s.step-1)/s.step)
	return true
}

func (s *Splitter) sumHeaders() {
	ip, l4 := s.packet[:s.start], s.packet[s.start:s.headers]
	if is4(ip) {
		s.ipSum = sum(ip) + minus(ip, ip4Length) + minus(ip, ip4ID) + minus(ip, ip4Checksum)
	}
	s.transportSum = sum(l4)
	if s.partial && s.start > s.fixedHeaderLen() {
		// There may be a source route, whose last address is the pseudo-header's.
		// So keep the kernel's sum in the checksum field, less the length.
		s.transportSum += uint32(^uint16(len(s.packet) - s.start))
	} else {
		s.transportSum += minus(l4, s.field) + pseudoSum(ip, s.protocol, 0)
	}
	if s.protocol == protoUDP {
		s.transportSum += minus(l4, udpLength)
	} else {
		s.transportSum += minus(l4, tcpSequence) + minus(l4, tcpSequence+2) + minus(l4, tcpOffset)
	}
}

// minus returns what takes a 16-bit field out of a sum.
func minus(b []byte, at int) uint32 { return uint32(^get16(b, at)) }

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

// cut never loads what it has just stored, which would stall the processor.
func (s *Splitter) cut(dst []byte, i int) {
	skip, length := i*s.step, uint16(len(dst)-s.start)
	copy(dst, s.packet[:s.headers])
	total := s.transportSum + uint32(length) + copySum(dst[s.headers:], s.packet[skip+s.headers:skip+len(dst)])

	if is4(s.packet) {
		id := get16(s.packet, ip4ID) + uint16(i)
		put16(dst, ip4Length, uint16(len(dst)))
		put16(dst, ip4ID, id)
		put16(dst, ip4Checksum, ^fold(s.ipSum+uint32(len(dst))+uint32(id)))
	} else {
		put16(dst, ip6Length, uint16(len(dst)-ip6Size))
	}

	from, to := s.packet[s.start:], dst[s.start:]
	if s.protocol == protoUDP {
		put16(to, udpLength, length)
		total += uint32(length)
	} else {
		sequence, flags := get32(from, tcpSequence)+uint32(skip), get16(from, tcpOffset)
		if i > 0 {
			flags &^= tcpCWR
		}
		if i < s.count-1 {
			flags &^= tcpFIN | tcpPSH
		}
		put32(to, tcpSequence, sequence)
		put16(to, tcpOffset, flags)
		total += uint32(fold(sequence)) + uint32(flags)
	}
	put16(to, s.field, finish(total, s.field))
}
