package main

import (
	"fmt"
	"net/url"
	"strconv"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func flowCommand() *cli.Command {
	const client = "CLIENT is an address, an address and port, or a prefix."
	return &cli.Command{Name: "flow", Usage: "list, end and pin relayed flows", Description: client, Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show flows", Description: client, Flags: []cli.Flag{
			&cli.StringFlag{Name: "client", Usage: "only the flows of `CLIENT`"}, serviceFlag(),
		}}, listFlows),
		remote(cli.Command{
			Name: "kill", Usage: "forget a client's flows; its next packet starts a new one",
			ArgsUsage: "CLIENT", Description: client, Flags: []cli.Flag{serviceFlag()},
		}, killFlows),
		remote(cli.Command{
			Name: "pin", Usage: "pin a prefix to a backend, or the buckets of a client's flows to a worker",
			ArgsUsage: "CLIENT", Description: client, Flags: []cli.Flag{
				backendFlag("the `SERVICE/ADDRESS` that gets the flows"), numberFlag("worker", "the `WORKER` that gets the buckets"), serviceFlag(),
			},
		}, pinFlows),
		remote(cli.Command{
			Name: "unpin", Usage: "unpin a prefix from its backend, and the buckets of its flows",
			ArgsUsage: "CLIENT", Description: client, Flags: []cli.Flag{backendFlag("only from the backend `SERVICE/ADDRESS`"), serviceFlag()},
		}, unpinFlows),
		flowPinsCommand(),
	}}
}

var flowColumns = []table.Column[api.Flow]{
	table.Left("SERVICE", func(f api.Flow) string { return f.Service }),
	table.Left("CLIENT", func(f api.Flow) string { return f.Client.String() }),
	table.Left("LISTEN", func(f api.Flow) string { return f.Listen.String() }),
	table.Left("UPSTREAM", func(f api.Flow) string {
		if f.Upstream.Addr().IsUnspecified() {
			return fmt.Sprintf(":%d", f.Upstream.Port())
		}
		return f.Upstream.String()
	}),
	table.Left("BACKEND", func(f api.Flow) string { return f.Backend.String() }),
	table.Right("BUCKET", func(f api.Flow) string { return strconv.Itoa(f.Bucket) }),
	table.Right("WORKER", func(f api.Flow) string { return strconv.Itoa(f.Worker) }),
	table.Right("AGE", func(f api.Flow) string { return table.Seconds(f.AgeSeconds) }),
	table.Right("IDLE", func(f api.Flow) string { return table.Seconds(f.IdleSeconds) }),
	table.Right("UP", func(f api.Flow) string { return table.Count(f.Up.Packets) }),
	table.Right("DOWN", func(f api.Flow) string { return table.Count(f.Down.Packets) }),
	table.Left("OFFLOADED", func(f api.Flow) string { return table.If(f.Offloaded, "yes") }),
}

// selectFlows checks the client here, so that a typo is bad usage with or without a daemon.
func selectFlows(c *cli.Context, client string) (api.FlowSelector, error) {
	s := api.FlowSelector{Client: client, Service: c.String("service")}
	_, err := s.Filter()
	return s, err
}

func listFlows(c *cli.Context, daemon api.Client) error {
	s, err := selectFlows(c, c.String("client"))
	if err != nil {
		return err
	}
	return list(c, flowColumns, api.List[api.Flow](c.Context, daemon, "flows", url.Values{"client": {s.Client}, "service": {s.Service}}))
}

func killFlows(c *cli.Context, daemon api.Client) error {
	s, err := selectFlows(c, c.Args().First())
	if err != nil {
		return err
	}
	return change(c, daemon, "flows/kill", s, func(k api.Killed) string { return "killed " + text.Count(k.KilledFlows, "flow") })
}

func describePinned(p api.Pinned) string {
	if len(p.Buckets) == 1 {
		return fmt.Sprintf("%s in bucket %d", text.Count(p.Flows, "flow"), p.Buckets[0])
	}
	return fmt.Sprintf("%d flows in %d buckets", p.Flows, len(p.Buckets))
}

func pinFlows(c *cli.Context, daemon api.Client) error {
	if c.IsSet("backend") {
		return pinToBackend(c, daemon)
	}
	s, err := selectFlows(c, c.Args().First())
	if err != nil {
		return err
	}
	if !c.IsSet("worker") {
		return usagef("weir flow pin needs --worker WORKER or --backend SERVICE/ADDRESS")
	}
	return change(c, daemon, "flows/pin", api.FlowPin{FlowSelector: s, Worker: optional(c, "worker")}, func(p api.Pinned) string {
		return fmt.Sprintf("pinned %s to worker %d", describePinned(p), c.Int("worker"))
	})
}

func unpinFlows(c *cli.Context, daemon api.Client) error {
	if c.IsSet("backend") {
		return unpinFromBackend(c, daemon)
	}
	s, err := selectFlows(c, c.Args().First())
	if err != nil {
		return err
	}
	return change(c, daemon, "flows/unpin", s, describeUnpinned)
}
