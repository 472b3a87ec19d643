package config

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// Steering names the way in which packets find their worker.
type Steering string

// The ways of steering.
const (
	SteeringAuto Steering = "auto"
	SteeringEBPF Steering = "ebpf"
	SteeringHash Steering = "hash"
)

// Node is the [node] table.
type Node struct {
	Workers      spec.Workers
	Interfaces   []string
	Steering     Steering
	Rebalance    bool
	Offload      spec.OffloadMode
	OffloadFlows int
	CPUMap       bool
	Monitoring   Monitoring
}

const (
	maxCPUs       = 1024 // what an affinity mask holds
	maxInterfaces = 64
)

func (d *decoder) node(v *value) Node {
	f := d.table(v, nodeSection)
	pollers := d.cpus(f["poller_cpus"])
	engine := choice(d, f["engine"], spec.EngineAuto, spec.EngineURing, spec.EngineSQPoll, spec.EngineMmsg)
	cpus := d.workerCPUs(f["workers"], f["cpus"], engine, pollers)
	n := Node{
		Workers: spec.Workers{
			CPUs:         cpus,
			Buckets:      d.int(f["buckets"], 1024, 1, spec.MaxBuckets),
			Engine:       engine,
			MaxFlows:     d.int(f["max_flows"], d.host.maxFlows(len(cpus)), 1, 100_000_000),
			Ports:        d.host.Ports,
			SocketBuffer: d.size(f["socket_buffer"], 4<<20, 64<<10, 512<<20),
			PollerCPUs:   pollers,
			NoGSO:        !d.bool(f["gso"], true),
			NoZeroCopy:   choice(d, f["zero_copy"], "auto", "off") == "off",
		},
		Interfaces:   d.interfaces(f["interfaces"]),
		Steering:     choice(d, f["steering"], SteeringAuto, SteeringEBPF, SteeringHash),
		Offload:      choice(d, f["offload"], spec.OffloadAuto, spec.OffloadXDP, spec.OffloadTC, spec.OffloadOff),
		OffloadFlows: d.int(f["offload_flows"], spec.DefaultOffloadFlows, 1, spec.MaxOffloadFlows),
		CPUMap:       d.bool(f["cpumap"], false),
		Rebalance:    d.bool(f["rebalance"], true),
		Monitoring:   d.monitoring(f),
	}
	if ports, ok := parsed(d, f["upstream_ports"], `a range such as "20000-59999"`, parsePorts); ok {
		n.Workers.Ports = ports
	}
	switch buckets, workers := n.Workers.Buckets, len(n.Workers.CPUs); {
	case buckets&(buckets-1) != 0:
		d.failf(f["buckets"], "%d is not a power of two", buckets)
	case buckets < workers:
		d.failf(f["buckets"], "%d is fewer than the %d workers", buckets, workers)
	}
	if len(pollers) > 0 && n.Workers.Engine != spec.EngineSQPoll && len(d.errs) == 0 {
		d.failf(f["poller_cpus"], `only engine = "sqpoll" has pollers`)
	}
	if n.Steering == SteeringHash && len(n.Interfaces) > 0 {
		d.failf(f["interfaces"], `attaching needs eBPF, which steering = "hash" turns off`)
	}
	if len(n.Interfaces) == 0 && len(d.errs) == 0 {
		if n.offloadByName() {
			d.failf(f["offload"], "%q needs interfaces to attach to", n.Offload)
		}
		if n.CPUMap {
			d.failf(f["cpumap"], "it needs interfaces to attach to")
		}
	}
	return n
}

func (n *Node) offloadByName() bool {
	return n.Offload == spec.OffloadXDP || n.Offload == spec.OffloadTC
}

// NeedsBPF names the setting, if any, that rules out doing without eBPF.
func (n *Node) NeedsBPF() string {
	switch {
	case n.offloadByName():
		return fmt.Sprintf("offload = %q", n.Offload)
	case n.CPUMap:
		return "cpumap = true"
	case n.Steering == SteeringEBPF:
		return fmt.Sprintf("steering = %q", n.Steering)
	}
	return ""
}

// workerCPUs returns each worker's CPU. By default they leave the pollers
// theirs: two threads that spin on one CPU wait a time slice for each other.
func (d *decoder) workerCPUs(workers, list *value, engine spec.Engine, pollers []int) []int {
	cpus := d.cpus(list)
	count := len(cpus)
	if count == 0 {
		cpus = slices.DeleteFunc(slices.Clone(d.host.CPUs), func(cpu int) bool { return slices.Contains(pollers, cpu) })
		if len(cpus) == 0 {
			cpus = d.host.CPUs
		}
		count = len(cpus)
		if d.host.Quota > 0 {
			count = min(count, d.host.Quota-len(pollers))
		}
		if engine == spec.EngineSQPoll && len(pollers) == 0 { // each worker brings its own
			count /= 2
		}
		count = d.host.workers(min(max(1, count), spec.MaxWorkers))
	}
	pinned := make([]int, d.int(workers, count, 1, spec.MaxWorkers))
	for w := range pinned {
		pinned[w] = cpus[w%len(cpus)]
	}
	return pinned
}

func (d *decoder) cpus(v *value) []int {
	var all []int
	for _, item := range d.list(v, 1, spec.MaxWorkers) {
		var cpus []int
		if item.kind != unstable.Integer {
			cpus, _ = parsed(d, item, `CPUs such as [2, 3] or "2-5,8"`, parseCPUs)
		} else if cpu := d.int(item, -1, 0, maxCPUs-1); cpu >= 0 {
			cpus = []int{cpu}
		}
		for _, cpu := range cpus {
			if !slices.Contains(d.host.UsableCPUs, cpu) {
				d.failf(item, "CPU %d is offline, absent, or outside this process's cpuset", cpu)
				return nil
			}
		}
		all = append(all, cpus...)
	}
	if len(all) > spec.MaxWorkers {
		d.failf(v, "%d CPUs, but the limit is %d", len(all), spec.MaxWorkers)
		return nil
	}
	return all
}

// parseRange reads "A-B", or "A" alone.
func parseRange(s string, least, most int) (first, last int, ok bool) {
	from, to, isRange := strings.Cut(s, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.Atoi(strings.TrimSpace(from))
	last, err2 := strconv.Atoi(strings.TrimSpace(to))
	return first, last, err1 == nil && err2 == nil && least <= first && first <= last && last <= most
}

func parseCPUs(s string) (cpus []int, err error) {
	for part := range strings.SplitSeq(s, ",") {
		first, last, ok := parseRange(part, 0, maxCPUs-1)
		if !ok || len(cpus) > maxCPUs {
			return nil, errors.New(`is not a list of CPUs such as "2-5,8"`)
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

func parsePorts(s string) (spec.PortRange, error) {
	first, last, ok := parseRange(s, 1, 65535)
	if !ok {
		return spec.PortRange{}, errors.New(`is not a range of ports from low to high, such as "20000-59999"`)
	}
	return spec.PortRange{First: uint16(first), Last: uint16(last)}, nil
}

func (d *decoder) interfaces(v *value) (names []string) {
	for _, item := range d.list(v, 0, maxInterfaces) {
		name, ok := parsed(d, item, "an interface's name", func(s string) (string, error) {
			if s == "" || len(s) > 127 || strings.ContainsAny(s, "/:, ") || text.Escape(s) != s {
				return "", errors.New("is not an interface's name")
			}
			if slices.Contains(names, s) {
				return "", errors.New("is listed twice")
			}
			return s, nil
		})
		if ok {
			names = append(names, name)
		}
	}
	return names
}
