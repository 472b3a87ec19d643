package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func nodeCommand() *cli.Command {
	return &cli.Command{Name: "node", Usage: "drain and enable the whole node", Subcommands: []*cli.Command{
		remote(cli.Command{Name: "drain", Usage: "have the routers send this node's traffic elsewhere, and serve until they do", Flags: []cli.Flag{
			&cli.StringFlag{Name: "reason", Usage: "the `TEXT` that tells others why"},
			boolFlag("wait", "report progress, and return once traffic has gone"),
			&cli.StringFlag{Name: "timeout", Usage: "with --wait: fail if that takes longer than `DURATION`, such as 5m"},
		}}, drainNode),
		remote(cli.Command{Name: "enable", Usage: "end a drain and announce the healthy prefixes again"}, func(c *cli.Context, daemon api.Client) error {
			return change(c, daemon, "node/enable", noBody{}, describeNodeDrain)
		}),
	}}
}

func describeNodeDrain(d api.NodeDrain) string {
	packets := table.Count(int(d.PacketsPerSecond)) + " packets/s"
	because := table.If(d.Reason != "", " ("+d.Reason+")")
	switch d.Phase {
	case api.PhaseEnabled:
		return "the node is enabled"
	case api.PhaseTagged:
		return "the node is draining" + because + ": routes are tagged with GRACEFUL_SHUTDOWN, " + packets
	case api.PhaseWithdrawn:
		return "the node is draining" + because + ": routes are withdrawn, " + packets
	}
	return "the node is drained" + because + ": traffic has gone"
}

func drainNode(c *cli.Context, daemon api.Client) error {
	var timeout time.Duration
	if c.IsSet("timeout") {
		var err error
		if timeout, err = time.ParseDuration(c.String("timeout")); err != nil || timeout <= 0 {
			return usagef("--timeout wants a duration such as 30s or 5m, not %s", text.Quote(c.String("timeout")))
		} else if !c.Bool("wait") {
			return usagef("--timeout needs --wait")
		}
	}
	d, err := api.Post[api.NodeDrain](c.Context, daemon, "node/drain", api.NodeDrainRequest{Reason: c.String("reason")})
	if err == nil && c.Bool("wait") {
		d, err = awaitNodeDrain(c, daemon, d, timeout)
	}
	if err != nil {
		return err
	}
	return show(c, d, func(w io.Writer, d api.NodeDrain) { fmt.Fprintln(w, text.Escape(describeNodeDrain(d))) })
}

// awaitNodeDrain reports each phase, and the traffic every second while that changes.
func awaitNodeDrain(c *cli.Context, daemon api.Client, d api.NodeDrain, timeout time.Duration) (_ api.NodeDrain, err error) {
	var shown api.NodeDrain
	var shownAt time.Time
	for began := time.Now(); err == nil && d.Phase != api.PhaseDrained; {
		switch {
		case d.Phase == api.PhaseEnabled:
			return d, errors.New("the node was enabled before its drain had finished")
		case timeout > 0 && time.Since(began) >= timeout:
			return d, fmt.Errorf("after %v %s; the drain goes on", timeout, describeNodeDrain(d))
		case d.Phase != shown.Phase, d.PacketsPerSecond != shown.PacketsPerSecond && time.Since(shownAt) >= time.Second:
			fmt.Fprintln(c.App.ErrWriter, text.Escape(describeNodeDrain(d)))
			shown, shownAt = d, time.Now()
		}
		time.Sleep(100 * time.Millisecond)
		d, err = api.Get[api.NodeDrain](c.Context, daemon, "node/drain")
	}
	return d, err
}
