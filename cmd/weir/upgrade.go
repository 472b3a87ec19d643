package main

import (
	"fmt"
	"io"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/daemon"
)

func upgradeCommand() *cli.Command {
	return remote(cli.Command{
		Name: "upgrade", Usage: "hand everything over to the binary now on disk, or keep serving if that fails",
		Flags: []cli.Flag{&cli.DurationFlag{Name: "timeout", Value: daemon.UpgradeTimeout, Usage: "give the new process this `DURATION` to start"}},
	}, func(c *cli.Context, daemon api.Client) error {
		if c.Duration("timeout") <= 0 {
			return usagef("--timeout must be more than 0")
		}
		u, err := api.Post[api.Upgrade](c.Context, daemon, "upgrade", api.UpgradeRequest{TimeoutSeconds: c.Duration("timeout").Seconds()})
		if err != nil {
			return err
		}
		return show(c, u, describeUpgrade)
	})
}

func describeUpgrade(w io.Writer, u api.Upgrade) {
	field(w, "binary", u.Binary)
	field(w, "from", fmt.Sprintf("process %d, %s", u.From.PID, describeBuild(u.From.Build)))
	field(w, "to", fmt.Sprintf("process %d, %s", u.To.PID, describeBuild(u.To.Build)))
	fmt.Fprintf(w, "upgraded in %.2f s\n", u.Seconds)
}
