package main

import (
	"fmt"
	"io"
	"net/url"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/pool"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

const (
	drainPoll     = 200 * time.Millisecond
	progressEvery = time.Second // at most
)

func backendDrainCommand() *cli.Command {
	return remote(cli.Command{
		Name: "drain", Usage: "give a backend no new clients, even after a restart", ArgsUsage: "SERVICE/ADDRESS",
		Flags: []cli.Flag{
			boolFlag("wait", "show the progress, and return when the backend has no flows"),
			&cli.StringFlag{Name: "timeout", Usage: "move the flows that are left after this `DURATION`, such as 10m", DefaultText: "never"},
		},
	}, drainBackend)
}

func backendEnableCommand() *cli.Command {
	return remote(cli.Command{Name: "enable", Usage: "end a backend's drain", ArgsUsage: "SERVICE/ADDRESS"}, func(c *cli.Context, daemon api.Client) error {
		s, err := selectBackend(c.Args().First())
		if err != nil {
			return err
		}
		return change(c, daemon, "backends/enable", s, func(d api.Drain) string { return d.Backend + " is enabled" })
	})
}

// selectBackend checks the spelling here, so that a typo is bad usage with or without a daemon.
func selectBackend(backend string) (api.BackendSelector, error) {
	_, err := pool.ParseRef(backend)
	return api.BackendSelector{Backend: backend}, err
}

func drainBackend(c *cli.Context, daemon api.Client) error {
	s, err := selectBackend(c.Args().First())
	if err != nil {
		return err
	}
	request := api.DrainRequest{BackendSelector: s}
	if c.IsSet("timeout") {
		timeout, err := time.ParseDuration(c.String("timeout"))
		if err != nil || timeout < 0 {
			return usagef("--timeout wants a duration such as 90s or 10m, not %s", text.Quote(c.String("timeout")))
		}
		request.TimeoutSeconds = new(timeout.Seconds())
	}
	d, err := api.Post[api.Drain](c.Context, daemon, "backends/drain", request)
	if err != nil {
		return err
	}
	if d.HealthyBackends == 0 {
		fmt.Fprintln(c.App.ErrWriter, "weir: warning: the service has no healthy backend left")
	}
	if c.Bool("wait") {
		if d, err = awaitDrain(c, daemon, d); err != nil {
			return err
		}
	}
	return show(c, d, describeDrain)
}

func awaitDrain(c *cli.Context, daemon api.Client, d api.Drain) (_ api.Drain, err error) {
	route := "backends/drain?" + url.Values{"backend": {d.Backend}}.Encode()
	var shownFlows int
	var shownAt time.Time
	for d.Flows > 0 {
		if d.Flows != shownFlows && time.Since(shownAt) >= progressEvery {
			describeDrain(c.App.ErrWriter, d)
			shownFlows, shownAt = d.Flows, time.Now()
		}
		time.Sleep(drainPoll)
		if d, err = api.Get[api.Drain](c.Context, daemon, route); err != nil {
			return d, err
		} else if !d.Drained {
			return d, fmt.Errorf("%s was enabled again before it had drained", d.Backend)
		}
	}
	return d, nil
}

func describeDrain(w io.Writer, d api.Drain) {
	state := "draining: " + text.Count(d.Flows, "flow") + " left"
	switch left := time.Until(d.Deadline); {
	case d.Flows == 0:
		state = "drained"
	case d.Deadline.IsZero():
	case left > 0:
		state += ", to be moved in " + table.Seconds(left.Seconds())
	default:
		state += ", being moved"
	}
	fmt.Fprintf(w, "%s is %s\n", text.Escape(d.Backend), state)
}
