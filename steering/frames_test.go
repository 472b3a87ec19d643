package steering

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"weir/internal/netlab/labtest"
)

// frame describes a UDP datagram on an Ethernet.
type frame struct {
	from, to       netip.AddrPort
	payload        []byte
	srcMAC, dstMAC net.HardwareAddr // default: zeros, as the test run's device has
	tos, ttl       uint8
	vlans          int
	options        bool // IPv4 options, or IPv6 extension headers
	fragment       bool
}

func (f frame) bytes() []byte {
	ether := &layers.Ethernet{SrcMAC: make([]byte, 6), DstMAC: make([]byte, 6)}
	copy(ether.SrcMAC, f.srcMAC)
	copy(ether.DstMAC, f.dstMAC)
	stack, next := []gopacket.SerializableLayer{ether}, &ether.EthernetType
	for i := range f.vlans {
		if *next = layers.EthernetTypeDot1Q; i < f.vlans-1 {
			*next = layers.EthernetTypeQinQ
		}
		tag := &layers.Dot1Q{VLANIdentifier: 7}
		stack, next = append(stack, tag), &tag.Type
	}
	udp := &layers.UDP{SrcPort: layers.UDPPort(f.from.Port()), DstPort: layers.UDPPort(f.to.Port())}
	src, dst := f.from.Addr().AsSlice(), f.to.Addr().AsSlice()
	if f.from.Addr().Is4() {
		ip := &layers.IPv4{Version: 4, Id: 99, TOS: f.tos, TTL: f.ttl, Protocol: layers.IPProtocolUDP, SrcIP: src, DstIP: dst}
		if f.options {
			ip.Options = slices.Repeat([]layers.IPv4Option{{OptionType: 1, OptionLength: 1}}, 8)
		}
		if f.fragment {
			ip.Flags = layers.IPv4MoreFragments
		}
		*next, stack = layers.EthernetTypeIPv4, append(stack, ip)
		_ = udp.SetNetworkLayerForChecksum(ip)
	} else {
		ip := &layers.IPv6{Version: 6, FlowLabel: 99, TrafficClass: f.tos, HopLimit: f.ttl, NextHeader: layers.IPProtocolUDP, SrcIP: src, DstIP: dst}
		*next, stack = layers.EthernetTypeIPv6, append(stack, ip)
		if f.options {
			ip.NextHeader = layers.IPProtocolIPv6Destination
			stack = append(stack, gopacket.Payload{60, 0, 1, 4, 7: 0}, gopacket.Payload{17, 1, 1, 12, 15: 0})
		} else if f.fragment {
			ip.NextHeader = layers.IPProtocolIPv6Fragment
			stack = append(stack, gopacket.Payload{17, 0, 0, 1, 7: 9})
		}
		_ = udp.SetNetworkLayerForChecksum(ip)
	}
	buf := gopacket.NewSerializeBuffer()
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(buf, options, append(stack, udp, gopacket.Payload(f.payload))...); err != nil {
		panic(err)
	}
	return buf.Bytes()
}

// udpAt is the offset of the UDP header in a frame with no tags or options.
func (f frame) udpAt() int {
	if f.from.Addr().Is4() {
		return 34
	}
	return 54
}

type action string

const (
	passed    action = "passed"
	dropped   action = "dropped"
	forwarded action = "forwarded"
)

// hook is weir_xdp or weir_tc, loaded but attached to nothing.
type hook struct{ *ebpf.Program }

func loadHook(t testing.TB, k *Kernel, name string, on ...string) hook {
	t.Helper()
	mac, err := newMap(k.objects.spec.Maps["device_mac"])
	labtest.Must(t, err)
	defer mac.Close()
	program, err := k.objects.program(name, on, map[string]*ebpf.Map{"device_mac": mac})
	labtest.Must(t, err)
	t.Cleanup(func() { _ = program.Close() })
	return hook{program}
}

// run gives the program a frame: in TC a train, if segment is not 0.
func (h hook) run(in []byte, segment int) (action, []byte) {
	options := &ebpf.RunOptions{Data: in, DataOut: make([]byte, len(in)+256)}
	actions := map[uint32]action{1: dropped, 2: passed, 3: forwarded, 4: forwarded}
	if h.Type() == ebpf.SchedCLS {
		actions = map[uint32]action{2: dropped, 1<<32 - 1: passed, 7: forwarded}
		var skb [48]uint32
		skb[44] = uint32(segment) // gso_size
		options.Context = skb
	}
	result, err := h.Run(options)
	if err != nil {
		return action(err.Error()), nil
	}
	return actions[result], options.DataOut
}
