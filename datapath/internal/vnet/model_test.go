package vnet

import (
	"bytes"
	"encoding/binary"
	"flag"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"weir/internal/netlab/labtest"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line may still override it
	labtest.Main(m)
}

func slowSum(parts ...[]byte) uint16 {
	var s uint64
	for i, b := range slices.Concat(parts...) {
		s += uint64(b) << (8 * (1 - i%2))
	}
	for s > 0xffff {
		s = s>>16 + s&0xffff
	}
	return uint16(s)
}

func random(seed uint64, n int) []byte {
	b := make([]byte, n)
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(b)
	return b
}

// model is a packet as fields, which the tests turn into bytes the slow way.
type model struct {
	source, dest netip.Addr
	tos, ttl     uint8
	id, fragment uint16
	options      int  // 8-byte units of IPv4 options, or IPv6 extension headers
	routed       bool // the last of those is an IPv6 routing header
	protocol     uint8
	port, window uint16
	seq, ack     uint32
	flags        uint8
	tcpOptions   []byte
	payload      []byte
}

func newModel(v6 bool, protocol uint8, size int) model {
	m := model{
		source: netip.MustParseAddr("192.0.2.2"), dest: netip.MustParseAddr("198.51.100.2"),
		ttl: 64, protocol: protocol, port: 1000, flags: tcpACK, payload: random(1, size),
	}
	if v6 {
		m.source, m.dest = netip.MustParseAddr("2001:db8:a::2"), netip.MustParseAddr("2001:db8:b::2")
	}
	return m
}

func drawModel(t *rapid.T, size int) model {
	m := newModel(rapid.Bool().Draw(t, "v6"), rapid.SampledFrom([]uint8{protoTCP, protoUDP}).Draw(t, "protocol"), 0)
	m.tos = rapid.Byte().Draw(t, "tos")
	m.id, m.seq = -rapid.Uint16().Draw(t, "id"), -rapid.Uint32().Draw(t, "seq")
	m.fragment = rapid.SampledFrom([]uint16{0, ip4DontFragment}).Draw(t, "df")
	m.tcpOptions = bytes.Repeat([]byte{1}, 4*rapid.IntRange(0, 10).Draw(t, "tcp options"))
	m.payload = random(rapid.Uint64().Draw(t, "payload"), size)
	return m
}

func (m model) transport() (l4 []byte, field int) {
	be := binary.BigEndian
	l4 = be.AppendUint16(be.AppendUint16(nil, m.port), 2000)
	if m.protocol != protoTCP {
		return slices.Concat(be.AppendUint16(l4, uint16(8+len(m.payload))), []byte{0, 0}, m.payload), 6
	}
	l4 = append(be.AppendUint32(be.AppendUint32(l4, m.seq), m.ack), byte(5+len(m.tcpOptions)/4)<<4, m.flags)
	return slices.Concat(be.AppendUint16(l4, m.window), []byte{0, 0, 0, 0}, m.tcpOptions, m.payload), 16
}

// ip returns the IP headers for size bytes, and the final destination.
func (m model) ip(size int) (h []byte, final netip.Addr) {
	be := binary.BigEndian
	if m.source.Is4() {
		h = be.AppendUint16([]byte{0x45 + byte(2*m.options), m.tos}, uint16(20+8*m.options+size))
		h = append(be.AppendUint16(be.AppendUint16(h, m.id), m.fragment), m.ttl, m.protocol, 0, 0)
		h = slices.Concat(h, m.source.AsSlice(), m.dest.AsSlice(), bytes.Repeat([]byte{1}, 8*m.options))
		be.PutUint16(h[10:], ^slowSum(h))
		return h, m.dest
	}
	next, final := m.protocol, m.dest
	var extensions []byte
	for i := range m.options {
		if i == 0 && m.routed {
			final = m.dest.Next()
			extensions, next = append([]byte{next, 2, 2, 1, 0, 0, 0, 0}, final.AsSlice()...), protoRouting
		} else {
			extensions, next = append([]byte{next, 0, 1, 4, 0, 0, 0, 0}, extensions...), protoDestOptions
		}
	}
	h = be.AppendUint16(be.AppendUint32(nil, 6<<28|uint32(m.tos)<<20), uint16(len(extensions)+size))
	return slices.Concat(h, []byte{next, m.ttl}, m.source.AsSlice(), m.dest.AsSlice(), extensions), final
}

func (m model) build(partial bool) (packet []byte, start, field int) {
	l4, field := m.transport()
	ip, final := m.ip(len(l4))
	pseudo := slices.Concat(m.source.AsSlice(), final.AsSlice(), []byte{0, m.protocol, byte(len(l4) >> 8), byte(len(l4))})
	check := ^slowSum(pseudo, l4)
	if partial {
		check = slowSum(pseudo)
	} else if check == 0 && m.protocol == protoUDP {
		check = 0xffff
	}
	binary.BigEndian.PutUint16(l4[field:], check)
	return append(ip, l4...), len(ip), field
}

func (m model) bytes() []byte {
	packet, _, _ := m.build(false)
	return packet
}

// read is m as a TUN gives it, to be split if step is not zero.
func (m model) read(partial bool, step, headerLen int) []byte {
	packet, start, field := m.build(partial)
	h := []byte{0, 0}
	if partial {
		h[0] = 1
	} else {
		start, field = 0, 0
	}
	switch {
	case step == 0:
	case m.protocol == protoUDP:
		h[1] = 5
	case m.source.Is4():
		h[1] = 1 | m.flags&tcpCWR
	default:
		h[1] = 4 | m.flags&tcpCWR
	}
	for _, v := range []int{headerLen, step, start, field} {
		h = binary.NativeEndian.AppendUint16(h, uint16(v))
	}
	return append(h, packet...)
}

func (m model) segments(step int) []model {
	if step == 0 || len(m.payload) == 0 {
		return []model{m}
	}
	var all []model
	for at := 0; at < len(m.payload); at += step {
		s := m
		s.payload = m.payload[at:min(at+step, len(m.payload))]
		s.id, s.seq = m.id+uint16(len(all)), m.seq+uint32(at)
		if at > 0 {
			s.flags &^= tcpCWR
		}
		if at+step < len(m.payload) {
			s.flags &^= tcpFIN | tcpPSH
		}
		all = append(all, s)
	}
	return all
}

func packetsOf(models []model) (packets [][]byte) {
	for _, m := range models {
		packets = append(packets, m.bytes())
	}
	return packets
}

// split returns the segments of a read, or nil if it is refused.
func split(read []byte) (packets [][]byte) {
	var s Splitter
	s.Reset(read)
	for i := range s.Count() {
		dst := bytes.Repeat([]byte{0xa5}, s.Size(i))
		packets = append(packets, dst[:s.Segment(dst[:len(dst):len(dst)], i)])
	}
	return packets
}

// coalesce returns the bytes of each write for a batch.
func coalesce(c *Coalescer, packets [][]byte) (writes [][]byte) {
	for _, p := range packets {
		c.Add(slices.Clip(append(bytes.Repeat([]byte{0xa5}, Headroom), p...)))
	}
	for _, w := range c.Flush() {
		writes = append(writes, slices.Concat(w.Head, slices.Concat(w.Tail...)))
	}
	return writes
}

func samePackets(t rapid.TB, got, want [][]byte) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d packets, want %d", len(got), len(want))
	}
	for i := range got {
		if !bytes.Equal(got[i], want[i]) {
			t.Fatalf("packet %d:\n got %.100x\nwant %.100x", i, got[i], want[i])
		}
	}
}
