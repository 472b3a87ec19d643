package config

import (
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Limits is what the process's cgroup allows it. Zero stands for no limit.
type Limits struct {
	Quota  int   // CPUs, rounded up
	Memory int64 // bytes
}

// What a node needs of its memory limit.
const (
	baseMemory   = 64 << 20 // the binary, the BPF maps and the fixed tables
	workerMemory = 32 << 20 // packet buffers and rings, outside the Go heap
	flowMemory   = 256
)

// workers is the most that take no more than half of the memory.
func (l Limits) workers(otherwise int) int {
	if l.Memory == 0 {
		return otherwise
	}
	return int(min(int64(otherwise), max(1, l.Memory/2/workerMemory)))
}

// maxFlows is the default of max_flows. Flows get half of what the workers
// leave; the rest is for peers and for packets that wait in sockets.
func (l Limits) maxFlows(workers int) int {
	const most, least = 2_000_000, 10_000
	if l.Memory == 0 {
		return most
	}
	return int(min(most, max(least, (l.Memory-baseMemory-int64(workers)*workerMemory)/2/flowMemory)))
}

// GoMemory is the default of GOMEMLIMIT, or 0 for none.
func (l Limits) GoMemory(workers int) int64 {
	if l.Memory == 0 {
		return 0
	}
	return max(l.Memory/4, l.Memory-l.Memory/10-int64(workers)*workerMemory)
}

func readLimits(root fs.FS) Limits { return Limits{Quota: cpuQuota(root), Memory: memoryLimit(root)} }

func cpuQuota(root fs.FS) int {
	return int(tightest(root, "cpu", func(read func(string) string) int64 {
		// "QUOTA PERIOD", from version 2 or version 1.
		fields := strings.Fields(read("cpu.max") + read("cpu.cfs_quota_us") + " " + read("cpu.cfs_period_us"))
		if len(fields) != 2 {
			return 0
		}
		quota, period := amount(fields[0]), amount(fields[1])
		if period == 0 {
			return 0
		}
		return (quota + period - 1) / period
	}))
}

func memoryLimit(root fs.FS) int64 {
	return tightest(root, "memory", func(read func(string) string) int64 {
		return tighter(amount(read("memory.limit_in_bytes")), tighter(amount(read("memory.max")), amount(read("memory.high"))))
	})
}

// amount reads a limit. "max", -1 and version 1's huge number for none give 0.
func amount(s string) int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(s), 10, 61)
	if err != nil {
		return 0
	}
	return max(n, 0)
}

func tighter(a, b int64) int64 {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

// tightest returns the least limit of the process's cgroup and its ancestors,
// in version 1 or 2. In a container the cgroup's own directory may be missing,
// with its files at the root of the mount: the walk ends there.
func tightest(root fs.FS, controller string, limit func(read func(file string) string) int64) (least int64) {
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without it there is no limit to find
	for line := range strings.Lines(string(groups)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(parts) != 3 {
			continue
		}
		mount := "sys/fs/cgroup"
		if slices.Contains(strings.Split(parts[1], ","), controller) {
			mount += "/" + controller
		} else if parts[1] != "" {
			continue
		}
		for dir := path.Join("/", parts[2]); ; dir = path.Dir(dir) {
			least = tighter(least, limit(func(file string) string {
				raw, _ := fs.ReadFile(root, path.Join(mount, dir, file))
				return string(raw)
			}))
			if dir == "/" {
				break
			}
		}
	}
	return least
}
