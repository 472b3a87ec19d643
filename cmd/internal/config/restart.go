package config

import (
	"reflect"
	"slices"
)

// Differences names the keys in which other differs from n, as far as it can
// tell them apart.
func (n *Node) Differences(other *Node) (keys []string) {
	if reflect.DeepEqual(n, other) {
		return nil
	}
	a, b := &n.Workers, &other.Workers
	sorted := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
	for key, same := range map[string]bool{
		"workers":        len(a.CPUs) == len(b.CPUs),
		"cpus":           len(a.CPUs) != len(b.CPUs) || slices.Equal(a.CPUs, b.CPUs),
		"poller_cpus":    slices.Equal(a.PollerCPUs, b.PollerCPUs),
		"buckets":        a.Buckets == b.Buckets,
		"engine":         a.Engine == b.Engine,
		"gso":            a.NoGSO == b.NoGSO,
		"zero_copy":      a.NoZeroCopy == b.NoZeroCopy,
		"max_flows":      a.MaxFlows == b.MaxFlows,
		"upstream_ports": a.Ports == b.Ports,
		"socket_buffer":  a.SocketBuffer == b.SocketBuffer,
		"interfaces":     slices.Equal(sorted(n.Interfaces), sorted(other.Interfaces)),
		"steering":       n.Steering == other.Steering,
		"rebalance":      n.Rebalance == other.Rebalance,
		"offload":        n.Offload == other.Offload,
		"offload_flows":  n.OffloadFlows == other.OffloadFlows,
		"cpumap":         n.CPUMap == other.CPUMap,
		"metrics":        n.Monitoring.Address == other.Monitoring.Address,
		"pprof":          n.Monitoring.Pprof == other.Monitoring.Pprof,
		"peer_metrics":   n.Monitoring.Peers == other.Monitoring.Peers,
	} {
		if !same {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 && slices.Equal(n.Interfaces, other.Interfaces) {
		return []string{"a key"}
	}
	slices.Sort(keys)
	return keys
}
