package config

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
)

// Host is what the defaults and the checks need to know about the machine.
type Host struct {
	CPUs       []int // the affinity mask
	UsableCPUs []int // what a thread may pin itself to, isolated CPUs included
	Quota      int   // the cgroup's CPU limit, rounded up; 0 for none
	Ports      spec.PortRange
	Addresses  []netip.Addr
	IPv6       bool
}

// ProbeHost looks at this machine. It needs no privilege.
func ProbeHost() (Host, error) {
	h := Host{Quota: cpuQuota(os.DirFS("/")), Ports: spec.PortRange{First: 32768, Last: 60999}}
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

// cpuQuota returns the tightest CPU limit of the process's cgroup and its
// ancestors, in version 1 or 2. In a container the cgroup's own directory may
// be missing, with its files at the root of the mount: the walk ends there.
func cpuQuota(root fs.FS) (cpus int) {
	read := func(elem ...string) string {
		raw, _ := fs.ReadFile(root, path.Join(elem...))
		return string(raw)
	}
	for line := range strings.Lines(read("proc/self/cgroup")) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(parts) != 3 || parts[1] != "" && !slices.Contains(strings.Split(parts[1], ","), "cpu") {
			continue
		}
		for dir := path.Join("/", parts[2]); ; dir = path.Dir(dir) {
			limit := read("sys/fs/cgroup", dir, "cpu.max")
			if parts[1] != "" {
				limit = read("sys/fs/cgroup/cpu", dir, "cpu.cfs_quota_us") + " " + read("sys/fs/cgroup/cpu", dir, "cpu.cfs_period_us")
			}
			if n := parseQuota(limit); n > 0 && (cpus == 0 || n < cpus) {
				cpus = n
			}
			if dir == "/" {
				break
			}
		}
	}
	return cpus
}

// parseQuota turns "QUOTA PERIOD" into whole CPUs, or 0 for no limit.
func parseQuota(limit string) int {
	fields := strings.Fields(limit)
	if len(fields) != 2 {
		return 0
	}
	quota, _ := strconv.Atoi(fields[0])
	period, _ := strconv.Atoi(fields[1])
	if quota <= 0 || period <= 0 {
		return 0
	}
	return (quota + period - 1) / period
}
