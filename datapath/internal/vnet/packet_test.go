package vnet

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"

	"weir/internal/inet"
)

func TestPacketHelpers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawModel(t, rapid.IntRange(0, 100).Draw(t, "size"))
		m.options = rapid.IntRange(0, 5).Draw(t, "options")
		want := m.bytes()
		p := Trim(append(m.bytes(), make([]byte, rapid.IntRange(0, 15).Draw(t, "padding"))...))
		if !bytes.Equal(p, want) || Source(p) != inet.IPFrom(m.source) || Destination(p) != inet.IPFrom(m.dest) || ECN(p) != m.tos&3 {
			t.Fatalf("misread %x", want)
		}
		for n := range p {
			if Trim(p[:n]) != nil {
				t.Fatalf("accepted the first %d bytes of %x", n, p)
			}
		}
		if m.tos&3 != NotECT {
			m.tos |= CE
		}
		SetCE(p)
		samePackets(t, [][]byte{p}, [][]byte{m.bytes()})
	})
}

func TestSetCEWithEveryChecksum(t *testing.T) {
	m := newModel(false, protoUDP, 0)
	for id := range 1 << 16 {
		m.id, m.tos = uint16(id), ECT1
		p := m.bytes()
		SetCE(p)
		if m.tos = CE; !bytes.Equal(p, m.bytes()) {
			t.Fatalf("got %x, want %x", p, m.bytes())
		}
	}
}

func TestTrimRefuses(t *testing.T) {
	mapped := netip.MustParseAddr("::ffff:192.0.2.2")
	from, to := newModel(true, protoUDP, 0), newModel(true, protoUDP, 0)
	from.source, to.dest = mapped, mapped
	first := func(b byte) []byte { return append([]byte{b}, newModel(false, protoUDP, 0).bytes()[1:]...) }
	for name, p := range map[string][]byte{
		"mapped source": from.bytes(), "mapped destination": to.bytes(),
		"version 5": first(0x55), "short header": first(0x44), "header past the end": first(0x48),
	} {
		if Trim(p) != nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestUnreachable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawModel(t, rapid.IntRange(0, 2000).Draw(t, "size"))
		m.options = rapid.IntRange(0, 2).Draw(t, "options")
		p, reply := m.bytes(), bytes.Repeat([]byte{0xa5}, MaxUnreachable)
		reply = reply[:Unreachable(reply, p)]

		var ip gopacket.SerializableLayer
		var icmp gopacket.SerializableLayer
		var quote []byte
		if m.source.Is4() {
			ip = &layers.IPv4{
				Version: 4, TOS: 0xc0, Flags: layers.IPv4DontFragment, TTL: 64,
				Protocol: layers.IPProtocolICMPv4, SrcIP: m.dest.AsSlice(), DstIP: m.source.AsSlice(),
			}
			icmp = &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeDestinationUnreachable, layers.ICMPv4CodeHost)}
			quote = p[:min(len(p), 576-28)]
		} else {
			ip6 := &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolICMPv6, SrcIP: m.dest.AsSlice(), DstIP: m.source.AsSlice()}
			icmp6 := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(layers.ICMPv6TypeDestinationUnreachable, layers.ICMPv6CodeAddressUnreachable)}
			_ = icmp6.SetNetworkLayerForChecksum(ip6)
			ip, icmp, quote = ip6, icmp6, append(make([]byte, 4), p[:min(len(p), 1280-48)]...)
		}
		want := gopacket.NewSerializeBuffer()
		options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
		if err := gopacket.SerializeLayers(want, options, ip, icmp, gopacket.Payload(quote)); err != nil {
			t.Fatal(err)
		}
		samePackets(t, [][]byte{reply}, [][]byte{want.Bytes()})
	})
}

func TestWhatIsAnswered(t *testing.T) {
	between := func(source, dest string) []byte {
		m := newModel(false, protoUDP, 10)
		m.source, m.dest = netip.MustParseAddr(source), netip.MustParseAddr(dest)
		return m.bytes()
	}
	// The model's ports stand in for the first bytes after the IP headers.
	starting := func(v6 bool, protocol uint8, first ...byte) []byte {
		m := newModel(v6, protocol, 10)
		m.options = 1
		p, start, _ := m.build(false)
		copy(p[start:], first)
		return p
	}
	fragment := func(bits uint16) []byte {
		m := newModel(false, protoUDP, 10)
		m.fragment = bits
		return m.bytes()
	}
	for want, cases := range map[bool]map[string][]byte{
		true: {
			"ping": starting(false, protoICMP, 8), "ping6": starting(true, protoICMP6, 128),
			"first fragment": fragment(ip4MoreFragments), "first fragment6": starting(true, protoFragment, protoUDP, 0, 0, 1),
			"AH": starting(true, protoAH, protoUDP, 1),
		},
		false: {
			"error": starting(false, protoICMP, 3), "time exceeded": starting(false, protoICMP, 11),
			"error6": starting(true, protoICMP6, 1), "redirect6": starting(true, protoICMP6, 137),
			"later fragment": fragment(1), "later fragment6": starting(true, protoFragment, protoUDP, 0, 0, 8),
			"to multicast": between("192.0.2.1", "224.0.0.1"), "to multicast6": between("2001:db8::1", "ff02::2"),
			"to broadcast": between("192.0.2.1", "255.255.255.255"), "from loopback": between("127.0.0.1", "192.0.2.1"),
			"from nobody": between("0.0.0.0", "192.0.2.1"), "from nobody6": between("::", "2001:db8::1"),
		},
	} {
		for name, p := range cases {
			if got := Unreachable(make([]byte, MaxUnreachable), p) != 0; got != want {
				t.Errorf("%s: answered = %v", name, got)
			}
		}
	}
}

func FuzzPacket(f *testing.F) {
	f.Add(newModel(false, protoICMP, 4).bytes())
	f.Add(newModel(true, protoFragment, 20).bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		p := slices.Clip(Trim(slices.Clone(b)))
		if p == nil {
			return
		}
		before := ECN(p)
		if SetCE(p); (ECN(p) == CE) != (before != NotECT) {
			t.Errorf("ECN went from %d to %d", before, ECN(p))
		}
		reply := make([]byte, MaxUnreachable)
		if n := Unreachable(reply, p); n != 0 {
			if len(Trim(reply)) != n || Destination(reply) != Source(p) || answerable(reply[:n]) {
				t.Errorf("bad reply %x", reply[:n])
			}
		}
	})
}
