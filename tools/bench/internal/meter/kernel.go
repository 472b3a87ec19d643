package meter

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Memory is what a process holds. Sizes are in bytes.
type Memory struct {
	Resident, Peak float64
	Descriptors    int
	Sockets        int     // UDP sockets in its network namespace
	Queued         float64 // charged to the UDP sockets of the whole machine
	Slab           float64 // the kernel's objects, on the whole machine
}

// ReadMemory looks at a process.
func ReadMemory(pid int) (m Memory, err error) {
	dir := fmt.Sprintf("/proc/%d/", pid)
	read := func(path, prefix string, i int) float64 {
		found, failure := numbers(path, prefix)
		if failure != nil {
			err = failure
			return 0
		}
		return found[i]
	}
	m = Memory{
		Resident:    read(dir+"status", "VmRSS:", 0) * 1024,
		Peak:        read(dir+"status", "VmHWM:", 0) * 1024,
		Descriptors: len(ids(dir + "fd")),
		Sockets:     int(read(dir+"net/sockstat", "UDP:", 0)),
		Queued:      read(dir+"net/sockstat", "UDP:", 1) * float64(os.Getpagesize()),
		Slab:        read("/proc/meminfo", "SUnreclaim:", 0) * 1024,
	}
	return m, err
}

// StackTrips is the number of times that IPv4 in the namespace of a process
// has delivered or sent a packet. A train is one trip.
func StackTrips(pid int) (float64, error) {
	const inDelivers, outRequests = 8, 9
	ip, err := numbers(fmt.Sprintf("/proc/%d/net/snmp", pid), "Ip:")
	if err != nil {
		return 0, err
	}
	return ip[inDelivers] + ip[outRequests], nil
}

// Interrupts is the number of hard interrupts that a CPU has taken.
func Interrupts(cpu int) (total float64, err error) {
	text, err := os.ReadFile("/proc/interrupts")
	if err != nil {
		return 0, err
	}
	head, body, _ := strings.Cut(string(text), "\n")
	cpus := strings.Fields(head)
	column := slices.Index(cpus, fmt.Sprint("CPU", cpu))
	if column < 0 {
		return 0, fmt.Errorf("/proc/interrupts has no CPU %d", cpu)
	}
	for line := range strings.Lines(body) {
		if counts := numbersIn(line); len(counts) >= len(cpus) {
			total += counts[column]
		}
	}
	return total, nil
}

// GHz is the clock rate that the kernel reports, or 0.
func GHz() float64 {
	mhz, err := numbers("/proc/cpuinfo", "cpu MHz")
	if err != nil {
		return 0
	}
	return mhz[0] / 1000
}

// Machine describes the hardware and the kernel.
func Machine() string {
	model := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo") // the architecture will do
	if _, rest, ok := strings.Cut(string(info), "model name\t: "); ok {
		model, _, _ = strings.Cut(rest, "\n")
	}
	if ghz := GHz(); ghz > 0 {
		model += fmt.Sprintf(" at %.1f GHz", ghz)
	}
	kind := "CPUs"
	if strings.Contains(string(info), " hypervisor") {
		kind = "virtual CPUs"
	}
	var name unix.Utsname
	_ = unix.Uname(&name) // cannot fail
	release, _, _ := strings.Cut(unix.ByteSliceToString(name.Release[:]), "-")
	return fmt.Sprintf("%s, %d %s, Linux %s", model, runtime.NumCPU(), kind, release)
}
