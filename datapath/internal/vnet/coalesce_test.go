package vnet

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// byFlow groups packets by addresses and ports, without what a train may
// change: the IPv4 ID under DF, and which of its two forms a zero checksum has.
func byFlow(packets [][]byte) map[string][][]byte {
	flows := map[string][][]byte{}
	for _, p := range packets {
		p = slices.Clone(p)
		key := string(addresses(p))
		if is4(p) && slowSum(p[:ip4HeaderLen(p)]) == 0xffff {
			if p[ip4Fragment]&0x40 != 0 {
				put16(p, ip4ID, 0)
			}
			setLength(p, len(p))
		}
		if t, ok := findTransport(p); ok && len(p) >= t.offset+udpSize {
			key += fmt.Sprint(t.protocol, get32(p, t.offset))
			if at := t.offset + tcpChecksum; t.protocol == protoTCP && len(p) >= at+2 && get16(p, at) == 0xffff {
				put16(p, at, 0)
			}
		}
		flows[key] = append(flows[key], p)
	}
	return flows
}

// checkLossless requires that splitting the writes gives each flow's packets
// back in order, bad checksums included.
func checkLossless(t rapid.TB, c *Coalescer, packets [][]byte) {
	var back [][]byte
	for _, w := range coalesce(c, packets) {
		segments := split(w)
		if len(segments) > MaxSegments || len(segments) == 1 && [HeaderSize]byte(w) != [HeaderSize]byte{} {
			t.Fatalf("%d segments under header %x", len(segments), w[:HeaderSize])
		}
		back = append(back, segments...)
	}
	if len(back) != len(packets) {
		t.Fatalf("%d packets became %d", len(packets), len(back))
	}
	got := byFlow(back)
	for flow, want := range byFlow(packets) {
		samePackets(t, got[flow], want)
	}
}

// differences are ways in which a packet may not belong in a train.
var differences = map[string]func(*model){
	"tos":        func(m *model) { m.tos ^= 1 },
	"ttl":        func(m *model) { m.ttl-- },
	"source":     func(m *model) { m.source = m.source.Next() },
	"dest":       func(m *model) { m.dest = m.dest.Next() },
	"port":       func(m *model) { m.port++ },
	"protocol":   func(m *model) { m.protocol ^= protoTCP ^ protoUDP },
	"id":         func(m *model) { m.id += 7 },
	"df":         func(m *model) { m.fragment ^= ip4DontFragment },
	"fragment":   func(m *model) { m.fragment |= ip4MoreFragments },
	"ip options": func(m *model) { m.options = 1 },
	"seq":        func(m *model) { m.seq++ },
	"ack":        func(m *model) { m.ack++ },
	"window":     func(m *model) { m.window++ },
	"fin":        func(m *model) { m.flags |= tcpFIN },
	"psh":        func(m *model) { m.flags |= tcpPSH },
	"ece":        func(m *model) { m.flags |= tcpECE },
	"cwr":        func(m *model) { m.flags |= tcpCWR },
	"tcp option": func(m *model) { m.tcpOptions = make([]byte, len(m.tcpOptions)) },
	"tcp header": func(m *model) { m.tcpOptions = nil },
	"empty":      func(m *model) { m.payload = nil },
	"shorter":    func(m *model) { m.payload = m.payload[:len(m.payload)/2] },
	"longer":     func(m *model) { m.payload = append(slices.Clone(m.payload), 1) },
}

func TestEachDifferenceSurvives(t *testing.T) {
	c := &Coalescer{UDP: true}
	for name, change := range differences {
		t.Run(name, func(t *testing.T) {
			for i := range 16 {
				m := newModel(i&1 != 0, []uint8{protoTCP, protoUDP}[i>>1&1], 400)
				m.tcpOptions = []byte{1, 1, 1, 1}
				segments := m.segments(100)
				change(&segments[i>>2])
				checkLossless(t, c, packetsOf(segments))
			}
		})
	}
}

func TestEachFlippedBitSurvives(t *testing.T) {
	c := &Coalescer{UDP: true}
	for i := range 12 {
		segments := newModel(i&1 != 0, []uint8{protoTCP, protoUDP}[i>>1&1], 15).segments(5)
		for bit := range 8 * len(segments[0].bytes()) {
			packets := packetsOf(segments)
			packets[i>>2][bit/8] ^= 1 << (bit % 8)
			if packets[i>>2] = Trim(packets[i>>2]); packets[i>>2] != nil {
				checkLossless(t, c, packets)
			}
		}
	}
}

func TestInterleavedFlowsSurvive(t *testing.T) {
	names := slices.Sorted(maps.Keys(differences))
	c := new(Coalescer) // shared, so that it carries stale slots
	rapid.Check(t, func(t *rapid.T) {
		c.UDP = rapid.Bool().Draw(t, "udp")
		flows := make([][]model, rapid.IntRange(1, 6).Draw(t, "flows"))
		for i := range flows {
			step := rapid.IntRange(1, 1500).Draw(t, "step")
			m := drawModel(t, 150*step)
			m.port += uint16(i)
			flows[i] = m.segments(step)
		}
		var packets [][]byte
		for range 150 {
			flow := &flows[rapid.IntRange(0, len(flows)-1).Draw(t, "flow")]
			m := (*flow)[0]
			*flow = (*flow)[1:]
			if rapid.IntRange(0, 15).Draw(t, "differs") == 15 {
				differences[rapid.SampledFrom(names).Draw(t, "how")](&m)
			}
			packets = append(packets, m.bytes())
		}
		checkLossless(t, c, packets)
	})
}

func TestCoalesceUndoesSplit(t *testing.T) {
	c := &Coalescer{UDP: true}
	rapid.Check(t, func(t *rapid.T) {
		step := rapid.IntRange(1, 1500).Draw(t, "step")
		m := drawModel(t, rapid.IntRange(step+1, min(MaxSegments*step, 65000)).Draw(t, "size"))
		m.flags |= rapid.Byte().Draw(t, "flags") & (tcpPSH | tcpECE)
		read := m.read(true, step, len(m.bytes())-len(m.payload))
		samePackets(t, coalesce(c, split(read)), [][]byte{read})
	})
}

func TestTrainLengths(t *testing.T) {
	train := func(protocol uint8, n, step int) [][]byte {
		return packetsOf(newModel(false, protocol, n*step).segments(step))
	}
	var mixed, unchecked [][]byte
	for i := range 80 {
		m := newModel(i%2 == 0, protoUDP, 100)
		m.port, m.id = uint16(i%8), uint16(i/8)
		mixed = append(mixed, m.bytes())
	}
	for _, p := range train(protoUDP, 2, 100) {
		put16(p, ip4Size+udpChecksum, 0)
		unchecked = append(unchecked, p)
	}
	for _, c := range []struct {
		name    string
		udp     bool
		packets [][]byte
		want    []int
	}{
		{"segment limit", false, train(protoTCP, 130, 100), []int{64, 64, 2}},
		{"size limit", false, train(protoTCP, 50, 1380), []int{47, 3}},
		{"full batch", true, train(protoUDP, MaxBatch, 10), slices.Repeat([]int{64}, 16)},
		{"UDP off", false, train(protoUDP, 3, 100), []int{1, 1, 1}},
		{"no UDP checksum", true, unchecked, []int{1, 1}},
		{"eight flows", true, mixed, slices.Repeat([]int{10}, 8)},
	} {
		var got []int
		for _, w := range coalesce(&Coalescer{UDP: c.udp}, c.packets) {
			got = append(got, len(split(w)))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got trains of %v, want %v", c.name, got, c.want)
		}
	}
}

func TestNothingAllocates(t *testing.T) {
	read, c := newModel(true, protoTCP, 5000).read(true, 1000, 0), new(Coalescer)
	bufs := new([6][Headroom + MaxUnreachable]byte)
	if n := testing.AllocsPerRun(10, func() {
		var s Splitter
		s.Reset(read)
		for i := range s.Count() {
			c.Add(bufs[i][:Headroom+s.Segment(bufs[i][Headroom:], i)])
		}
		c.Flush()
		Unreachable(bufs[5][:], s.Packet())
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// FuzzCoalesce mends checksums on request, as the fuzzer could not.
func FuzzCoalesce(f *testing.F) {
	for i := range 4 {
		m := newModel(i&1 != 0, []uint8{protoTCP, protoUDP}[i>>1], 14)
		f.Add(bytes.Join(packetsOf(m.segments(4)), nil), ^uint64(0))
	}
	c := &Coalescer{UDP: true}
	f.Fuzz(func(t *testing.T, b []byte, mend uint64) {
		var packets [][]byte
		b = slices.Clone(b)
		for p := Trim(b); p != nil && len(packets) < MaxBatch; p = Trim(b) {
			start, protocol := plainTransport(p)
			field := map[uint8]int{protoTCP: tcpChecksum, protoUDP: udpChecksum}[protocol]
			if mend>>len(packets)&1 != 0 && field != 0 && start+field+2 <= len(p) {
				setLength(p, len(p))
				put16(p, start+field, 0)
				put16(p, start+field, finish(pseudoSum(p, protocol, len(p)-start)+sum(p[start:]), field))
			}
			packets, b = append(packets, p), b[len(p):]
		}
		checkLossless(t, c, packets)
	})
}

func BenchmarkCoalesce(b *testing.B) {
	var lone []model
	for i := range 64 {
		m := newModel(false, protoUDP, 100)
		m.port = uint16(i)
		lone = append(lone, m)
	}
	for name, models := range map[string][]model{"lone": lone, "train": newModel(false, protoTCP, 45*1380).segments(1380)} {
		b.Run(name, func(b *testing.B) {
			c, packets := &Coalescer{UDP: true}, packetsOf(models)
			var bufs [][]byte
			for _, p := range packets {
				bufs = append(bufs, append(make([]byte, Headroom), p...))
			}
			for b.Loop() {
				copy(bufs[0][Headroom:], packets[0])
				for _, buf := range bufs {
					c.Add(buf)
				}
				c.Flush()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(len(bufs)*b.N), "ns/packet")
		})
	}
}
