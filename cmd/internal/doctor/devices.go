package doctor

import (
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
	"weir/internal/ethtool"
	"weir/internal/stats"
	"weir/steering"
)

// devices checks the configured interfaces, or else the NICs that are up.
func (e *exam) devices() {
	names := e.Node.Interfaces
	if len(names) == 0 {
		links, _ := netlink.LinkList() // without the list there is nothing to advise on
		for _, l := range links {
			if l.Type() == "device" && l.Attrs().Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp {
				names = append(names, l.Attrs().Name)
			}
		}
	}
	features, _ := steering.Devices()
	for _, name := range names {
		t := e.on("interface", name)
		l, err := netlink.LinkByName(name)
		switch {
		case err != nil:
			t.fail("ip -brief link", "%v; name one of this host's in interfaces", err)
			continue
		case l.Attrs().Flags&net.FlagUp == 0:
			t.warn("sudo ip link set dev "+text.Shell(name)+" up", "it is down")
		case l.Attrs().Xdp != nil && l.Attrs().Xdp.Attached && len(e.Node.Interfaces) > 0 && len(e.Serving) == 0:
			t.warn("sudo ip link set dev "+text.Shell(name)+" xdp off", "it has another program's XDP, which weir does not replace")
		default:
			t.ok("up, with MTU %d", l.Attrs().MTU)
		}
		if i := slices.IndexFunc(features, func(d stats.Device) bool { return d.Name == l.Attrs().Name }); i >= 0 {
			e.offloads(features[i])
		}
		if l.Type() == "device" {
			e.queues(l.Attrs().Name)
		}
	}
}

func (e *exam) offloads(d stats.Device) {
	t, fix := e.on("offloads", d.Name), ""
	if d.GRO == "off" {
		fix += " gro on"
	}
	if d.Segmentation == "off" {
		fix += " gso on"
	}
	if detail := fmt.Sprintf("GRO: %s; UDP segmentation: %s", d.GRO, d.Segmentation); fix == "" || e.Node.Workers.NoGSO {
		t.ok("%s", detail)
	} else {
		t.warn("sudo ethtool -K "+text.Shell(d.Name)+fix, "%s", detail)
	}
}

func (e *exam) queues(name string) {
	c, err := channelsOf(name)
	t, workers, have := e.on("queues", name), len(e.Node.Workers.CPUs), int(c.Rx+c.Combined)
	switch {
	case err != nil:
		t.skip("its driver does not say: %v", err)
	case have >= workers || e.Node.CPUMap:
		t.ok("%s for %s", text.Count(have, "receive queue"), text.Count(workers, "worker"))
	case c.MaxCombined > c.Combined:
		t.warn("sudo ethtool -L "+text.Shell(name, "combined", strconv.Itoa(min(workers, int(c.MaxCombined)))),
			"%s for %d workers", text.Count(have, "receive queue"), workers)
	case c.MaxRx > c.Rx:
		t.warn("sudo ethtool -L "+text.Shell(name, "rx", strconv.Itoa(min(workers, int(c.MaxRx)))),
			"%s for %d workers", text.Count(have, "receive queue"), workers)
	default:
		t.ok("%s for %d workers, and it has no more; cpumap = true spreads the kernel's work", text.Count(have, "receive queue"), workers)
	}
}

// channels is struct ethtool_channels, after its command.
type channels struct{ MaxRx, _, _, MaxCombined, Rx, _, _, Combined uint32 }

func channelsOf(name string) (c channels, err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return c, err
	}
	defer unix.Close(fd)
	reply, _, err := ethtool.Call(fd, name, binary.Size(c), unix.ETHTOOL_GCHANNELS)
	if err == nil {
		_, err = binary.Decode(reply, binary.NativeEndian, &c)
	}
	return c, err
}
