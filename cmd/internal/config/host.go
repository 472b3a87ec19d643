package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
)

// Host is what the defaults and the checks need to know about the machine.
type Host struct {
	CPUs       []int // the affinity mask
	UsableCPUs []int // what a thread may pin itself to, isolated CPUs included
	Limits
	Ports     spec.PortRange
	Addresses []netip.Addr
	IPv6      bool

	shelf *shelf // during a Load
}

// ProbeHost looks at this machine. It needs no privilege.
func ProbeHost() (Host, error) {
	h := Host{Limits: readLimits(os.DirFS("/")), Ports: spec.PortRange{First: 32768, Last: 60999}}
	var err error
	if h.CPUs, h.UsableCPUs, err = probeCPUs(); err != nil {
		return h, fmt.Errorf("read the CPU affinity: %w", err)
	}
	if raw, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"); err == nil {
		if ports, err := parsePorts(strings.Join(strings.Fields(string(raw)), "-")); err == nil {
			h.Ports = ports
		}
	}
	addrs, _ := net.InterfaceAddrs() // without them, only a check for loops is weaker
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			h.Addresses = append(h.Addresses, p.Addr())
		}
	}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		_ = unix.Close(fd)
	}
	h.IPv6 = !errors.Is(err, unix.EAFNOSUPPORT)
	return h, nil
}

// probeCPUs asks for every CPU and sees which the kernel grants.
func probeCPUs() (mask, usable []int, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var own, all unix.CPUSet
	if err := unix.SchedGetaffinity(0, &own); err != nil {
		return nil, nil, err
	}
	all.Fill()
	if unix.SchedSetaffinity(0, &all) == nil {
		err = errors.Join(unix.SchedGetaffinity(0, &all), unix.SchedSetaffinity(0, &own))
	} else {
		all = own
	}
	for cpu := range maxCPUs {
		if own.IsSet(cpu) {
			mask = append(mask, cpu)
		}
		if all.IsSet(cpu) {
			usable = append(usable, cpu)
		}
	}
	return mask, usable, err
}
