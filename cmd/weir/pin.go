package main

import (
	"fmt"
	"net/url"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func backendFlag(usage string) cli.Flag { return &cli.StringFlag{Name: "backend", Usage: usage} }

func flowPinsCommand() *cli.Command {
	return remote(cli.Command{Name: "pins", Usage: "show the prefixes that are pinned to backends", Flags: []cli.Flag{serviceFlag()}},
		func(c *cli.Context, daemon api.Client) error {
			return list(c, pinColumns, api.List[api.BackendPin](c.Context, daemon, "pins", url.Values{"service": {c.String("service")}}))
		})
}

var pinColumns = []table.Column[api.BackendPin]{
	table.Left("SERVICE", func(p api.BackendPin) string { return p.Service }),
	table.Left("CLIENTS", func(p api.BackendPin) string { return p.Clients.String() }),
	table.Left("BACKEND", func(p api.BackendPin) string { return p.Backend.String() }),
	table.Left("ACTIVE", func(p api.BackendPin) string { return table.If(p.Active, "yes") }),
}

func pinRequest(c *cli.Context) (r api.PinRequest, err error) {
	if c.IsSet("worker") || c.IsSet("service") {
		return r, usagef("--backend cannot be combined with --worker or --service")
	}
	if r.BackendSelector, err = selectBackend(c.String("backend")); err != nil {
		return r, err
	}
	r.Clients = c.Args().First()
	_, err = r.Prefix()
	return r, err
}

func pinToBackend(c *cli.Context, daemon api.Client) error {
	r, err := pinRequest(c)
	if err != nil {
		return err
	}
	return change(c, daemon, "pins/add", r, func(p api.BackendPin) string {
		return fmt.Sprintf("pinned %v to %s/%v%s", p.Clients, p.Service, p.Backend, table.If(!p.Active, ", for when that is neither down nor drained"))
	})
}

func unpinFromBackend(c *cli.Context, daemon api.Client) error {
	r, err := pinRequest(c)
	if err != nil {
		return err
	}
	return change(c, daemon, "pins/remove", r, describeUnpinned)
}

func describeUnpinned(p api.Pinned) string {
	var done []string
	if p.BackendPins > 0 {
		done = append(done, "removed "+text.Count(p.BackendPins, "backend pin"))
	}
	if p.Flows > 0 {
		done = append(done, "unpinned "+describePinned(p))
	}
	if len(done) == 0 {
		return "nothing to unpin; `weir flow pins` and `weir bucket list --pinned` show the pins"
	}
	return strings.Join(done, ", and ")
}
