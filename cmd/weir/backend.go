package main

import (
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
)

func serviceFlag() cli.Flag {
	return &cli.StringFlag{Name: "service", Usage: "only in the service `NAME`"}
}

func backendCommand() *cli.Command {
	return &cli.Command{Name: "backend", Usage: "list, drain and enable backends", Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show each backend's health, share and traffic", Flags: []cli.Flag{serviceFlag()}}, listBackends),
		backendDrainCommand(), backendEnableCommand(),
	}}
}

var backendColumns = []table.Column[api.Backend]{
	table.Left("SERVICE", func(b api.Backend) string { return b.Service }),
	table.Left("BACKEND", func(b api.Backend) string { return b.Address }),
	table.Left("HEALTH", func(b api.Backend) string { return b.Health }),
	table.Left("STATE", func(b api.Backend) string { return b.State }),
	table.Right("WEIGHT", func(b api.Backend) string { return strconv.Itoa(b.Weight) }),
	table.Right("SHARE", func(b api.Backend) string { return fmt.Sprintf("%.1f%%", 100*b.Share) }),
	table.Right("FLOWS", func(b api.Backend) string { return table.Count(b.Flows) }),
	table.Right("PACKETS-UP", func(b api.Backend) string { return table.Count(b.Up.Packets) }),
	table.Right("PACKETS-DOWN", func(b api.Backend) string { return table.Count(b.Down.Packets) }),
	table.Right("BYTES-UP", func(b api.Backend) string { return table.Bytes(b.Up.Bytes) }),
	table.Right("BYTES-DOWN", func(b api.Backend) string { return table.Bytes(b.Down.Bytes) }),
	table.Left("NOTES", backendNotes),
}

func backendNotes(b api.Backend) string {
	notes := []string{
		table.If(b.Backup, "backup"),
		table.If(b.Name != b.Address, b.Name),
		table.If(b.LookupFailure != "", "lookup failed: "+b.LookupFailure),
		table.If(b.LastFailure != "", fmt.Sprintf("probe failed %s ago: %s", table.Seconds(time.Since(b.LastFailureAt).Seconds()), b.LastFailure)),
	}
	return strings.Join(slices.DeleteFunc(notes, func(note string) bool { return note == "" }), "; ")
}

func listBackends(c *cli.Context, daemon api.Client) error {
	return list(c, backendColumns, api.List[api.Backend](c.Context, daemon, "backends", url.Values{"service": {c.String("service")}}))
}
