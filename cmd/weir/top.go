package main

import (
	"os"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/api"
	"weir/cmd/internal/top"
)

func topCommand() *cli.Command {
	return remote(cli.Command{Name: "top", Usage: "watch workers, services, backends, top talkers and drops", Flags: []cli.Flag{
		&cli.StringFlag{Name: "interval", Usage: "the `DURATION` between updates", Value: "1s"},
		boolFlag("once", "print one screen and exit"),
	}}, func(c *cli.Context, daemon api.Client) error {
		interval, err := time.ParseDuration(c.String("interval"))
		switch {
		case err != nil || interval < 500*time.Millisecond || interval > time.Hour:
			return usagef("--interval takes a duration from 500ms to 1h")
		case c.Bool("json"):
			talkers, err := api.Get[api.Talkers](c.Context, daemon, "talkers")
			if err != nil {
				return err
			}
			return show(c, talkers, nil)
		case c.Bool("once") || !isTerminal(os.Stdout):
			return top.Once(c.Context, daemon, interval, c.App.Writer)
		}
		return top.Run(c.Context, daemon, interval)
	})
}

func isTerminal(f *os.File) bool {
	_, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
	return err == nil
}
