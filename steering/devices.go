package steering

import (
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"weir/internal/stats"
)

// maxDevices limits the interfaces that weir attaches to, and those it reports on.
const maxDevices = 64

// Devices says how the first 64 devices that are up, loopback aside, segment
// and coalesce UDP. It needs no privilege.
func Devices() ([]stats.Device, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list devices: %w", err)
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("ask for device features: %w", err)
	}
	defer unix.Close(socket)
	var devices []stats.Device
	for _, d := range all {
		if d.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp || len(devices) == maxDevices {
			continue
		}
		on, err := activeFeatures(socket, d.Name)
		if err != nil {
			continue // it has gone
		}
		devices = append(devices, stats.Device{
			Name:         d.Name,
			Segmentation: doneIn(on["tx-udp-segmentation"], on["tx-generic-segmentation"]),
			GRO:          doneIn(on["rx-gro-hw"], on["rx-gro"]),
		})
	}
	return devices, nil
}

func doneIn(hardware, software bool) string {
	switch {
	case hardware:
		return "hardware"
	case software:
		return "software"
	}
	return "off"
}

// xdpFeatures is enum netdev_xdp_act.
type xdpFeatures uint64

const (
	xdpRedirects xdpFeatures = 1 << 1
	xdpSends     xdpFeatures = 1 << 2 // a veth has it only if its peer can receive
)

// listXDPFeatures returns each device's features by its index. Linux 6.1
// cannot tell, and gives an error.
func listXDPFeatures() (map[int]xdpFeatures, error) {
	const devGet, attrIndex, attrFeatures = 1, 1, 3
	family, err := netlink.GenlFamilyGet("netdev")
	if err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_DUMP)
	request.AddRawData([]byte{devGet, 1, 0, 0})
	features := map[int]xdpFeatures{}
	return features, dump(unix.NETLINK_GENERIC, request, func(m []byte) error {
		if a := attributes(m[nl.SizeofGenlmsg:]); len(a[attrFeatures]) == 8 {
			features[int(a.uint32(attrIndex))] = xdpFeatures(binary.NativeEndian.Uint64(a[attrFeatures]))
		}
		return nil
	})
}

// sysctl reads a number below /proc/sys/net, or returns otherwise.
func sysctl(name string, otherwise int) int {
	b, _ := os.ReadFile("/proc/sys/net/" + name)
	if n, err := strconv.Atoi(strings.TrimSpace(string(b))); err == nil {
		return n
	}
	return otherwise
}

// A family is IPv4 or IPv6.
type family struct {
	name, sysctl string
	number       int
}

var families = []family{{"IPv4", "ipv4", unix.AF_INET}, {"IPv6", "ipv6", unix.AF_INET6}}

// forwards reports whether bpf_fib_lookup answers for packets from device, or
// the host lacks the family.
func (f family) forwards(device string) bool {
	return sysctl(f.sysctl+"/conf/lo/forwarding", 1) != 0 || sysctl(f.sysctl+"/conf/"+device+"/forwarding", 0) != 0
}
