package steering

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"weir/bpf"
)

// maxExits is a quarter of the exits map, which holds both families, and for a
// moment their old routes beside the new.
const maxExits = 4096

// readExits returns the next hops and MTU of each of a family's routes, learned
// path MTUs included. It fails where a table of prefixes cannot say the same.
func readExits(f family) (map[bpf.Prefix]bpf.Exit, error) {
	if err := checkRules(f); err != nil {
		return nil, err
	}
	links, err := netlink.LinkList()
	if err != nil {
		return nil, err
	}
	mtus := map[uint32]uint32{}
	for _, l := range links {
		mtus[uint32(l.Attrs().Index)] = uint32(l.Attrs().MTU)
	}

	exits, ranks := map[bpf.Prefix]bpf.Exit{}, map[bpf.Prefix]int64{}
	count := 0
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, unix.NLM_F_DUMP)
	request.AddData(&nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(f.number)}})
	return exits, dump(unix.NETLINK_ROUTE, request, func(m []byte) error {
		if count++; count > maxExits {
			return fmt.Errorf("there are more than %d routes", maxExits)
		}
		route, a := nl.DeserializeRtMsg(m), attributes(m[unix.SizeofRtMsg:])
		table := a.uint32(unix.RTA_TABLE)
		if int(route.Family) != f.number || table != unix.RT_TABLE_MAIN && table != unix.RT_TABLE_LOCAL {
			return nil
		}
		to, ok := netip.AddrFromSlice(a[unix.RTA_DST])
		if !ok {
			if to = netip.IPv6Unspecified(); f.number == unix.AF_INET {
				to = netip.IPv4Unspecified()
			}
		}
		key, rank := prefixKey(netip.PrefixFrom(to, int(route.Dst_len))), int64(a.uint32(unix.RTA_PRIORITY))
		if table == unix.RT_TABLE_LOCAL {
			rank = -2
		} else if route.Flags&unix.RTM_F_CLONED != 0 {
			rank = -1
		}
		if best, known := ranks[key]; !known || rank < best {
			exits[key], ranks[key] = exitOf(route, a, mtus), rank
		}
		if route.Src_len != 0 || route.Tos != 0 {
			return errors.New("some routes depend on the source address or TOS")
		}
		return nil
	})
}

func checkRules(f family) error {
	rules, err := netlink.RuleList(f.number)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	standard := map[int]int{0: unix.RT_TABLE_LOCAL, 32766: unix.RT_TABLE_MAIN, 32767: unix.RT_TABLE_DEFAULT}
	for _, r := range rules {
		if table, ok := standard[max(r.Priority, 0)]; !ok || table != r.Table {
			return errors.New("there are routing rules")
		}
	}
	return err
}

// exitOf returns no device for a route that is anything but plain.
func exitOf(route *nl.RtMsg, a attrs, mtus map[uint32]uint32) (exit bpf.Exit) {
	if route.Type != unix.RTN_UNICAST || a[unix.RTA_ENCAP] != nil {
		return exit
	}
	var devices []uint32
	var gateways [][4]uint32
	if device := a.uint32(unix.RTA_OIF); device != 0 && route.Flags&unix.RTNH_F_DEAD == 0 {
		devices, gateways = append(devices, device), append(gateways, gatewayOf(a))
	}
	for hops := a[unix.RTA_MULTIPATH]; len(hops) >= unix.SizeofRtNexthop; {
		size := int(binary.NativeEndian.Uint16(hops))
		if size < unix.SizeofRtNexthop || size > len(hops) || attributes(hops[unix.SizeofRtNexthop:size])[unix.RTA_ENCAP] != nil {
			return exit
		}
		if hops[2]&unix.RTNH_F_DEAD == 0 {
			devices = append(devices, binary.NativeEndian.Uint32(hops[4:]))
			gateways = append(gateways, gatewayOf(attributes(hops[unix.SizeofRtNexthop:size])))
		}
		hops = hops[size:]
	}
	if len(devices) == 0 {
		return exit
	}
	if exit.Mtu = attributes(a[unix.RTA_METRICS]).uint32(unix.RTAX_MTU); exit.Mtu == 0 {
		exit.Mtu = mtus[devices[0]]
	}
	for i := range exit.Devices {
		exit.Devices[i], exit.Gateways[i] = devices[i%len(devices)], gateways[i%len(devices)]
		exit.Mtu = min(exit.Mtu, mtus[exit.Devices[i]])
	}
	return exit
}

// gatewayOf returns zeros for a next hop that has no gateway.
func gatewayOf(a attrs) (words [4]uint32) {
	raw := a[unix.RTA_GATEWAY]
	if via := a[unix.RTA_VIA]; len(via) > 2 { // of the other family, which comes first
		raw = via[2:]
	}
	gateway, _ := netip.AddrFromSlice(raw)
	ip := gateway.As16()
	for i := range words {
		words[i] = binary.NativeEndian.Uint32(ip[4*i:])
	}
	return words
}
