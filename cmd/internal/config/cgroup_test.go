package config

import (
	"testing"
	"testing/fstest"
)

func TestMemoryLimit(t *testing.T) {
	for want, files := range map[int64]map[string]string{
		0: {"proc/self/cgroup": "4:memory:/a\n0::/\n", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "9223372036854771712\n"},
		1: {"proc/self/cgroup": "4:memory:/outside\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "1\n"},
		2: {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max\n", "sys/fs/cgroup/a/memory.max": "2\n"},
		3: {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "9\n", "sys/fs/cgroup/memory.high": "3\n"},
	} {
		root := fstest.MapFS{}
		for name, content := range files {
			root[name] = &fstest.MapFile{Data: []byte(content)}
		}
		if got := memoryLimit(root); got != want {
			t.Errorf("%v: got %d, want %d", files, got, want)
		}
	}
}

func TestDefaultsFitTheMemoryLimit(t *testing.T) {
	for _, c := range []struct {
		node           string
		memory         int64
		workers, flows int
	}{
		{"", 32 << 20, 1, 10_000},
		{"", 128 << 20, 2, 10_000},
		{"workers = 1", 256 << 20, 1, 327_680},
		{"workers = 2", 1 << 40, 2, 2_000_000},
		{"workers = 3\nmax_flows = 5000000", 32 << 20, 3, 5_000_000},
	} {
		host := testHost
		host.Memory = c.memory
		got := mustParse(t, "[node]\n"+c.node+"\n"+minimal, Flags{}, host).Node.Workers
		if len(got.CPUs) != c.workers || got.MaxFlows != c.flows {
			t.Errorf("%q in %d MiB: %d workers and %d flows, want %d and %d", c.node, c.memory>>20, len(got.CPUs), got.MaxFlows, c.workers, c.flows)
		}
	}
}
