package main

import (
	"fmt"
	"io"
	"net/netip"
	"strconv"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/datapath"
)

func checkCommand() *cli.Command {
	return &cli.Command{
		Name:      "check",
		Usage:     "validate a configuration or a wg-quick file",
		ArgsUsage: "FILE",
		Flags:     append([]cli.Flag{jsonFlag()}, ignoredInstanceFlags()...),
		Action: func(c *cli.Context) error {
			host, err := config.ProbeHost()
			if err != nil {
				return err
			}
			cfg, err := config.LoadAny(c.Args().First(), host)
			if err != nil {
				return err
			}
			if !c.Bool("json") {
				for _, w := range cfg.Warnings() {
					w.Message = "warning: " + w.Message
					fmt.Fprintln(c.App.ErrWriter, w)
				}
			}
			return show(c, summarize(c.Args().First(), cfg), describeCheck)
		},
	}
}

func summarize(path string, cfg *config.Config) api.Check {
	check := api.Check{
		File: path, Workers: len(cfg.Node.Workers.CPUs),
		Services: []api.CheckService{}, Tunnels: []api.CheckTunnel{}, Warnings: []api.Warning{},
		Prefixes: summarizePrefixes(cfg.Anycast),
	}
	for _, s := range cfg.Services {
		flows, limit := datapath.Capacity(cfg.Node.Workers, s)
		check.Services = append(check.Services, api.CheckService{
			Name: s.Name, Protocol: string(s.Protocol), Listen: s.Listen, Backends: len(s.Backends),
			IdleTimeoutSeconds: s.IdleTimeout.Seconds(), FlowCapacity: flows, LimitedBy: limit,
		})
	}
	for _, t := range cfg.Tunnels {
		check.Tunnels = append(check.Tunnels, api.CheckTunnel{
			Name: t.Name, ConfigFile: t.File.Path, PublicKey: wgconf.FormatKey(t.File.PublicKey()),
			ListenPort: t.File.ListenPort, Addresses: append([]netip.Prefix{}, t.File.Addresses...), Peers: t.File.Peers,
		})
	}
	for _, w := range cfg.Warnings() {
		check.Warnings = append(check.Warnings, api.Warning{File: w.File, Line: w.Line, Message: w.Message})
	}
	return check
}

func describeCheck(w io.Writer, check api.Check) {
	fmt.Fprintf(w, "%s is valid%s\n", text.Escape(check.File), table.If(len(check.Warnings) > 0, ", with "+text.Count(len(check.Warnings), "warning")))
	type service = api.CheckService
	section(w, []table.Column[service]{
		table.Left("SERVICE", func(s service) string { return s.Name }),
		table.Left("PROTOCOL", func(s service) string { return s.Protocol }),
		table.Left("LISTEN", func(s service) string { return table.Join(s.Listen) }),
		table.Right("BACKENDS", func(s service) string { return table.Count(s.Backends) }),
		table.Right("IDLE", func(s service) string { return table.Seconds(s.IdleTimeoutSeconds) }),
		table.Right("MAX-FLOWS", func(s service) string { return table.Count(s.FlowCapacity) }),
		table.Left("LIMITED-BY", func(s service) string { return s.LimitedBy }),
	}, check.Services)
	type tunnel = api.CheckTunnel
	section(w, []table.Column[tunnel]{
		table.Left("TUNNEL", func(t tunnel) string { return t.Name }),
		table.Right("PORT", func(t tunnel) string {
			if t.ListenPort == 0 {
				return "any"
			}
			return strconv.Itoa(int(t.ListenPort))
		}),
		table.Right("PEERS", func(t tunnel) string { return table.Count(t.Peers) }),
		table.Left("ADDRESSES", func(t tunnel) string { return table.Join(t.Addresses) }),
		table.Left("PUBLIC-KEY", func(t tunnel) string { return t.PublicKey }),
	}, check.Tunnels)
	section(w, checkPrefixColumns, check.Prefixes)
}
