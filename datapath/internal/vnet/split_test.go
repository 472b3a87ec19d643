package vnet

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestSplitMatchesModel(t *testing.T) {
	for _, gso := range []bool{false, true} {
		rapid.Check(t, func(t *rapid.T) {
			size, step := rapid.IntRange(0, 65000).Draw(t, "size"), 0
			if gso {
				step = size/200 + rapid.IntRange(1, 2000).Draw(t, "step")
			}
			m, partial := drawModel(t, size), rapid.Bool().Draw(t, "partial")
			m.flags, m.options = rapid.Byte().Draw(t, "flags"), rapid.IntRange(0, 5).Draw(t, "options")
			m.routed = partial && rapid.Bool().Draw(t, "routed")
			read := m.read(partial, step, int(rapid.Uint16().Draw(t, "hdr_len")))
			before, want := slices.Clone(read), packetsOf(m.segments(step))
			samePackets(t, split(read), want)
			if !bytes.Equal(read, before) {
				t.Fatal("the read was changed")
			}
			if s := new(Splitter); s.Reset(read) && s.Count() == 1 {
				s.Segment(s.Packet(), 0)
				samePackets(t, [][]byte{s.Packet()}, want)
			}
		})
	}
}

func TestChecksumOfZero(t *testing.T) {
	for _, protocol := range []uint8{protoTCP, protoUDP} {
		m := newModel(false, protocol, 100)
		clear(m.payload[:2])
		packet, start, field := m.build(false)
		copy(m.payload, packet[start+field:][:2]) // which brings the checksum to zero
		for _, step := range []int{0, 100} {
			samePackets(t, split(m.read(true, step, 0)), [][]byte{m.bytes()})
		}
	}
}

func TestSplitRefusesNonsense(t *testing.T) {
	set := func(read []byte, at int, b ...byte) []byte { copy(read[at:], b); return read }
	native := func(v uint16) []byte { return binary.NativeEndian.AppendUint16(nil, v) }
	tcp4 := func(step int) []byte { return newModel(false, protoTCP, 30).read(true, step, 0) }
	routed := newModel(true, protoTCP, 30)
	routed.options, routed.routed = 1, true
	for name, read := range map[string][]byte{
		"no header":               tcp4(0)[:9],
		"cut short":               tcp4(10)[:70],
		"unknown GSO type":        set(tcp4(10), 1, 3),
		"wrong family":            set(tcp4(10), 1, gsoTCP6),
		"wrong protocol":          set(tcp4(10), 1, gsoUDP),
		"no segment size":         set(tcp4(10), 4, 0, 0),
		"fragment":                set(tcp4(10), HeaderSize+ip4Fragment, 0x20),
		"short TCP header":        set(tcp4(10), HeaderSize+ip4Size+tcpOffset, 0x40),
		"long TCP header":         set(tcp4(10), HeaderSize+ip4Size+tcpOffset, 0xf0),
		"checksum in IP header":   set(tcp4(0), 6, native(2)...),
		"checksum past the end":   set(tcp4(0), 8, native(49)...),
		"long extension":          set(routed.read(true, 10, 0), HeaderSize+ip6Size+1, 200),
		"route with no known end": routed.read(false, 10, 0),
	} {
		if s := new(Splitter); s.Reset(read) || s.Count() != 0 {
			t.Errorf("%s: accepted", name)
		}
	}
}

func FuzzSplit(f *testing.F) {
	for i := range 16 {
		m := newModel(i&1 != 0, []uint8{protoTCP, protoUDP}[i>>1&1], 70)
		m.options, m.routed = i>>2&1, true
		f.Add(m.read(true, i>>3*33, 0))
	}
	f.Fuzz(func(t *testing.T, read []byte) {
		packets := split(read)
		for i, p := range packets {
			if len(Trim(p)) != len(p) || len(p) > len(packets[0]) || i < len(packets)-1 && len(p) != len(packets[0]) {
				t.Fatalf("bad segment %d: %x", i, p)
			}
		}
	})
}

func BenchmarkSplit(b *testing.B) {
	read, dst := newModel(false, protoTCP, 45*1380).read(true, 1380, 0), make([]byte, 1<<17)
	var s Splitter
	for b.Loop() {
		s.Reset(read)
		for i := range s.Count() {
			s.Segment(dst[16+1456*i:], i)
		}
	}
	b.ReportMetric(float64(b.Elapsed())/float64(45*b.N), "ns/packet")
}
