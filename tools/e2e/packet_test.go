package e2e

import (
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"
)

type ipLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func ipHeader(from, to netip.Addr, next layers.IPProtocol, tos byte) ipLayer {
	if from.Is4() {
		return &layers.IPv4{Version: 4, TOS: tos, Id: 1, TTL: 64, Protocol: next, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	return &layers.IPv6{Version: 6, TrafficClass: tos, HopLimit: 64, NextHeader: next, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
}

func (r *rig) serialize(parts ...gopacket.SerializableLayer) []byte {
	r.t.Helper()
	buf := gopacket.NewSerializeBuffer()
	r.must(gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, parts...))
	return buf.Bytes()
}

// udpPacket is a whole IP packet.
func (r *rig) udpPacket(from, to netip.AddrPort, tos byte, payload []byte) []byte {
	r.t.Helper()
	ip := ipHeader(from.Addr(), to.Addr(), layers.IPProtocolUDP, tos)
	udp := &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: layers.UDPPort(to.Port())}
	r.must(udp.SetNetworkLayerForChecksum(ip))
	return r.serialize(ip, udp, gopacket.Payload(payload))
}

// fragments are the IP packets of one datagram, in order.
func (r *rig) fragments(from, to netip.AddrPort, payload []byte) (packets [][]byte) {
	r.t.Helper()
	const size, udpHeader = 1200, 8
	whole := r.udpPacket(from, to, 0, payload)
	whole = whole[len(whole)-len(payload)-udpHeader:]
	for piece := range slices.Chunk(whole, size) {
		offset := len(packets) * size
		more := offset+size < len(whole)
		switch ip := ipHeader(from.Addr(), to.Addr(), layers.IPProtocolUDP, 0).(type) {
		case *layers.IPv4:
			if ip.FragOffset = uint16(offset / 8); more {
				ip.Flags = layers.IPv4MoreFragments
			}
			packets = append(packets, r.serialize(ip, gopacket.Payload(piece)))
		case *layers.IPv6:
			ip.NextHeader = layers.IPProtocolIPv6Fragment
			header := &layers.IPv6Fragment{NextHeader: layers.IPProtocolUDP, FragmentOffset: uint16(offset / 8), MoreFragments: more, Identification: 1}
			packets = append(packets, r.serialize(ip, header, gopacket.Payload(piece)))
		}
	}
	return packets
}

// inject sends ready-made IP packets from the clients' namespace.
func (r *rig) inject(to netip.Addr, packets ...[]byte) {
	r.t.Helper()
	family, dst := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.As16()})
	if to.Is4() {
		family, dst = unix.AF_INET, &unix.SockaddrInet4{Addr: to.As4()}
	}
	r.must(r.Clients.Do(func() error {
		fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for _, packet := range packets {
			if err := unix.Sendto(fd, packet, 0, dst); err != nil {
				return err
			}
		}
		return nil
	}))
}
