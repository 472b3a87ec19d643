package daemon

import (
	"os"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/internal/spec"
	"weir/internal/stats"
)

func (d *daemon) Status() (api.Status, error) {
	kernel, err := d.kernelStats()
	if err != nil {
		return api.Status{}, err
	}
	node := d.node.Stats()
	node.Drops.Add(&kernel.Drops)
	tunnels, tunnelFallbacks := d.tunnels.Status()
	kernel.Devices = slices.DeleteFunc(kernel.Devices, func(device stats.Device) bool {
		return slices.ContainsFunc(tunnels, func(t api.Tunnel) bool { return t.Name == device.Name })
	})
	s := api.Status{
		Build: d.Build, Instance: d.Instance.Name, PID: os.Getpid(), ConfigFile: d.configFile,
		StartedAt: d.started, UptimeSeconds: seconds(time.Since(d.started)),
		StateFile: d.saved.Path(), LastReload: d.lastReload.Load(), DrainedBackends: d.pools.Drained(),

		Engine: string(node.Engine), Steering: d.steering(), Rebalance: d.settings.Rebalance, PinDir: kernel.PinDir,
		PollerCPUs: d.settings.Workers.PollerCPUs, GSO: !d.settings.Workers.NoGSO, ZeroCopy: d.zeroCopy(&node),
		Interfaces: convert(kernel.Interfaces, describeInterface), CPUMap: d.settings.CPUMap,
		Devices: convert(kernel.Devices, func(d stats.Device) api.Device { return api.Device(d) }),
		Fallbacks: convert(slices.Concat(d.fallbacks, kernel.Fallbacks, node.Fallbacks, tunnelFallbacks),
			func(f stats.Fallback) api.Fallback { return api.Fallback(f) }),

		Workers:  d.workers(&node),
		Services: d.pools.Describe(&node),
		Tunnels:  tunnels,

		Flows: node.Flows, MaxFlows: d.settings.Workers.MaxFlows, UpstreamPorts: node.Ports, MaxUpstreamPorts: node.MaxPorts,
		Buckets: d.settings.Workers.Buckets, BucketMoves: node.Moves, Drops: node.Drops.Named(),
	}
	in, out := kernel.Offload.Forwarded, kernel.Offload.Forwarded
	for i := range node.Workers {
		w := &node.Workers[i]
		in.Add(w.In)
		out.Add(w.Out)
		s.Handoffs += w.Handoffs
	}
	s.Balance = balance(&node, &kernel)
	s.In, s.Out = api.Traffic(in), api.Traffic(out)
	s.Anycast = d.anycastStatus()
	if d.kernel != nil {
		s.BPF = describeBPF(&kernel)
	}
	if d.offloading() {
		s.Offload = describeOffload(&kernel.Offload)
	}
	return s, nil
}

func (d *daemon) zeroCopy(node *stats.Node) api.ZeroCopy {
	if d.settings.Workers.NoZeroCopy || node.Engine == spec.EngineMmsg {
		return api.ZeroCopy{Mode: "off"}
	}
	z := api.ZeroCopy{Mode: "auto"}
	for i := range node.Workers {
		z.Sends += node.Workers[i].ZeroCopy.Sends
		z.Copied += node.Workers[i].ZeroCopy.Copied
	}
	return z
}

func describeInterface(i stats.Interface) api.Interface {
	return api.Interface{Name: i.Name, XDPMode: i.XDP, OffloadMode: string(i.Offload), OffloadReason: i.Why}
}

func describeOffload(o *stats.Offload) *api.Offload {
	r := o.Returned
	return &api.Offload{Flows: o.Flows, MaxFlows: o.MaxFlows, Forwarded: api.Traffic(o.Forwarded), Returned: map[string]uint64{
		"revoked": r.Revoked, "guard": r.Guard, "no_route": r.NoRoute, "no_neighbor": r.NoNeighbor, "too_big": r.TooBig, "egress": r.Egress,
	}}
}

func describeBPF(k *stats.Kernel) *api.BPF {
	return &api.BPF{
		XDP: map[string]uint64{"relay": k.Seen.Relay, "tunnel": k.Seen.Tunnel, "fragment": k.Seen.Fragment, "other": k.Seen.Other},
		Steering: map[string]uint64{
			"hash": k.Steered.Hash, "index": k.Steered.Index, "missed": k.Steered.Missed,
			"route": k.Steered.Route, "unrouted": k.Steered.Unrouted, "cpu": k.Steered.CPU,
		},
	}
}

// convert never returns nil, which JSON would write as null.
func convert[From, To any](from []From, f func(From) To) []To {
	to := make([]To, len(from))
	for i, item := range from {
		to[i] = f(item)
	}
	return to
}

// seconds keeps milliseconds.
func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }
