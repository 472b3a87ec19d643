package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
)

func statusCommand() *cli.Command {
	return remote(cli.Command{Name: "status", Usage: "show the state of the daemon"}, func(c *cli.Context, daemon api.Client) error {
		s, err := api.Get[api.Status](c.Context, daemon, "status")
		if err != nil {
			return err
		}
		return show(c, s, describeStatus)
	})
}

func describeStatus(w io.Writer, s api.Status) {
	field(w, "instance", fmt.Sprintf("%s, serving for %s as process %d", s.Instance, table.Seconds(s.UptimeSeconds), s.PID))
	field(w, "version", describeBuild(s.Build))
	field(w, "config", s.ConfigFile)
	field(w, "last reload", describeLastReload(s.LastReload))
	field(w, "drained", strings.Join(s.DrainedBackends, ", "))
	field(w, "engine", s.Engine+table.If(len(s.PollerCPUs) > 0, fmt.Sprint(", pollers on CPUs ", s.PollerCPUs))+table.If(!s.GSO, ", without GSO or GRO"))
	z := s.ZeroCopy
	field(w, "zero copy", z.Mode+table.If(z.Sends+z.Copied > 0, fmt.Sprintf("; %s sends, and %s that the kernel copied", table.Count(z.Sends), table.Count(z.Copied))))
	field(w, "steering", s.Steering+table.If(s.CPUMap, " with CPUMAP")+table.If(s.PinDir != "", ", maps pinned in "+s.PinDir))
	for _, f := range s.Fallbacks {
		field(w, "fallback", fmt.Sprintf("%s instead of %s: %s", f.Using, f.Feature, f.Cause))
	}
	describeAnycast(w, s.Anycast)
	field(w, "buckets", fmt.Sprintf("%s, %s moved%s", table.Count(s.Buckets), table.Count(s.BucketMoves), table.If(!s.Rebalance, ", rebalancing is off")))
	if len(s.Services) > 0 {
		field(w, "flows", table.Count(s.Flows)+" of "+table.Count(s.MaxFlows))
		field(w, "upstream ports", table.Count(s.UpstreamPorts)+" of "+table.Count(s.MaxUpstreamPorts))
	}
	field(w, "in", traffic(s.In))
	field(w, "out", traffic(s.Out))
	field(w, "drops", counters(s.Drops))
	if s.BPF != nil && len(s.Interfaces) > 0 {
		field(w, "classified", counters(s.BPF.XDP))
	}
	if o := s.Offload; o != nil {
		field(w, "offloaded", fmt.Sprintf("%s of %s flows; %s", table.Count(o.Flows), table.Count(o.MaxFlows), traffic(o.Forwarded)))
		field(w, "not offloaded", counters(o.Returned))
	}
	section(w, interfaceColumns, s.Interfaces)
	section(w, deviceColumns, s.Devices)
	section(w, serviceColumns, s.Services)
	section(w, tunnelColumns, s.Tunnels)
	section(w, workerColumns, s.Workers)
}

var interfaceColumns = []table.Column[api.Interface]{
	table.Left("INTERFACE", func(i api.Interface) string { return i.Name }),
	table.Left("XDP", func(i api.Interface) string { return i.XDPMode }),
	table.Left("OFFLOAD", func(i api.Interface) string { return i.OffloadMode }),
	table.Left("REASON", func(i api.Interface) string { return i.OffloadReason }),
}

var deviceColumns = []table.Column[api.Device]{
	table.Left("DEVICE", func(d api.Device) string { return d.Name }),
	table.Left("UDP-SEGMENTATION", func(d api.Device) string { return d.Segmentation }),
	table.Left("GRO", func(d api.Device) string { return d.GRO }),
}

var serviceColumns = []table.Column[api.Service]{
	table.Left("SERVICE", func(s api.Service) string { return s.Name }),
	table.Left("PROTOCOL", func(s api.Service) string { return s.Protocol }),
	table.Right("BACKENDS", func(s api.Service) string { return table.Count(s.Backends) }),
	table.Right("HEALTHY", func(s api.Service) string {
		if s.Probe == "none" {
			return api.HealthUnchecked
		}
		return table.Count(s.HealthyBackends)
	}),
	table.Right("FLOWS", func(s api.Service) string { return table.Count(s.Flows) }),
	table.Right("PACKETS-UP", func(s api.Service) string { return table.Count(s.Up.Packets) }),
	table.Right("PACKETS-DOWN", func(s api.Service) string { return table.Count(s.Down.Packets) }),
	table.Left("LISTEN", func(s api.Service) string { return table.Join(s.Listen) }),
}

var tunnelColumns = []table.Column[api.Tunnel]{
	table.Left("TUNNEL", func(t api.Tunnel) string { return t.Name }),
	table.Right("PORT", func(t api.Tunnel) string { return strconv.Itoa(int(t.ListenPort)) }),
	table.Right("MTU", func(t api.Tunnel) string { return strconv.Itoa(t.MTU) }),
	table.Right("PEERS", func(t api.Tunnel) string { return table.Count(t.Peers) }),
	table.Left("PUBLIC-KEY", func(t api.Tunnel) string { return t.PublicKey }),
}
