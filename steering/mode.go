package steering

import (
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/vishvananda/netlink"

	"weir/internal/spec"
)

// deviceFacts is what the choice of an offload mode depends on.
type deviceFacts struct {
	kind          string // "device" for hardware, or "loopback", "veth", "bond", ...
	enslaved      bool
	mtu           int
	noDriverXDP   error
	features      xdpFeatures
	featuresKnown bool
	notForwarding []string // families
	virtualExit   string   // another device with an address that takes no XDP frames
}

func kindOf(l netlink.Link) string {
	if l.Attrs().Flags&net.FlagLoopback != 0 {
		return "loopback"
	}
	return l.Type()
}

func gatherFacts(l netlink.Link, noDriverXDP error) deviceFacts {
	features, err := listXDPFeatures()
	f := deviceFacts{
		kind: kindOf(l), enslaved: l.Attrs().MasterIndex != 0, mtu: l.Attrs().MTU, noDriverXDP: noDriverXDP,
		features: features[l.Attrs().Index], featuresKnown: err == nil,
	}
	for _, family := range families {
		if !family.forwards(l.Attrs().Name) {
			f.notForwarding = append(f.notForwarding, family.name)
		}
	}
	// Without these lists XDP still checks each packet's way out.
	addrs, _ := netlink.AddrList(nil, netlink.FAMILY_ALL)
	links, _ := netlink.LinkList()
	addressed := map[int]bool{}
	for _, a := range addrs {
		addressed[a.LinkIndex] = addressed[a.LinkIndex] || a.IP.IsGlobalUnicast()
	}
	for _, other := range links {
		switch kind, a := kindOf(other), other.Attrs(); kind {
		case "device", "loopback", "dummy", "tuntap":
		default:
			if addressed[a.Index] && a.Flags&net.FlagUp != 0 {
				f.virtualExit = fmt.Sprintf("%s, a %s", a.Name, kind)
			}
		}
	}
	return f
}

// chooseMode turns the wanted mode into one that the device can have, and says why.
func chooseMode(want spec.OffloadMode, f deviceFacts) (mode spec.OffloadMode, why string, err error) {
	const asked = "as configured"
	switch {
	case want == spec.OffloadOff:
		return want, asked, nil
	case f.kind == "loopback" && want == spec.OffloadAuto:
		return spec.OffloadOff, "traffic on a loopback device stays on this host", nil
	case f.kind == "loopback":
		return "", "", errors.New("traffic on a loopback device stays on this host")
	case want == spec.OffloadTC:
		return want, asked, nil
	case want == spec.OffloadAuto:
		if why := againstXDP(f); why != "" {
			return spec.OffloadTC, why, nil
		}
		return spec.OffloadXDP, "its driver receives and sends XDP frames", nil
	case f.noDriverXDP != nil:
		return "", "", fmt.Errorf("no XDP in its driver (try offload = \"tc\"): %w", f.noDriverXDP)
	case f.featuresKnown && f.features&xdpRedirects == 0:
		return "", "", errors.New("its driver cannot redirect XDP frames (try offload = \"tc\")")
	case len(f.notForwarding) == len(families):
		return "", "", errors.New("XDP can look up routes only with forwarding on " +
			"(sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1, or try offload = \"tc\")")
	}
	return want, asked, nil
}

// againstXDP gives the reason, if any, why XDP would lose packets on a device
// or leave to the workers what TC can forward.
func againstXDP(f deviceFacts) string {
	switch {
	case f.kind == "veth":
		return "on a veth XDP copies every frame, and loses it unless the peer has GRO or XDP"
	case f.kind != "device":
		return fmt.Sprintf("a %s may lose XDP frames", f.kind)
	case f.enslaved:
		return "it is part of a bond, bridge or VRF, which XDP would bypass"
	case f.noDriverXDP != nil:
		return "XDP is not available in its driver"
	case !f.featuresKnown:
		return "this kernel does not say which devices can send XDP frames"
	case f.features&xdpRedirects == 0 || f.features&xdpSends == 0:
		return "its driver cannot send XDP frames"
	case len(f.notForwarding) > 0:
		return fmt.Sprintf("XDP can look up routes only with %s forwarding on", strings.Join(f.notForwarding, " and "))
	case f.mtu > 1500:
		return "XDP does not forward jumbo frames"
	case f.virtualExit != "":
		return fmt.Sprintf("packets may leave by %s, which XDP cannot send on", f.virtualExit)
	}
	return ""
}
