package main

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func reloadCommand() *cli.Command {
	return remote(cli.Command{
		Name: "reload", Usage: "apply the daemon's configuration files again, whole or not at all",
		Flags: []cli.Flag{boolFlag("dry-run", "only show what would change")},
	}, func(c *cli.Context, daemon api.Client) error {
		r, err := api.Post[api.Reload](c.Context, daemon, "reload", api.ReloadRequest{DryRun: c.Bool("dry-run")})
		if err != nil {
			return err
		}
		for _, w := range r.Warnings {
			if !c.Bool("json") {
				fmt.Fprintln(c.App.ErrWriter, text.Problem{Place: text.Place{File: w.File, Line: w.Line}, Message: "warning: " + w.Message})
			}
		}
		return show(c, r, describeReload)
	})
}

func describeReload(w io.Writer, r api.Reload) {
	for _, c := range r.Changes {
		fmt.Fprintln(w, text.Escape(fmt.Sprintf("%-6s %s %s%s", c.Action, c.Kind, c.Name, table.If(c.Detail != "", ": "+c.Detail))))
	}
	if r.MoreChanges > 0 {
		fmt.Fprintf(w, "and %s more\n", table.Count(r.MoreChanges))
	}
	changes := text.Count(len(r.Changes)+r.MoreChanges, "change")
	if r.DryRun {
		fmt.Fprintf(w, "a reload would make %s\n", changes)
	} else {
		fmt.Fprintf(w, "reloaded with %s\n", changes)
	}
}

func describeLastReload(r *api.LastReload) string {
	if r == nil {
		return ""
	}
	when := table.Seconds(time.Since(r.At).Seconds()) + " ago"
	if r.Error == "" {
		return when
	}
	first, rest, _ := strings.Cut(r.Error, "\n")
	return fmt.Sprintf("FAILED %s, and the old configuration is still running: %s%s", when, first, table.If(rest != "", " (and more)"))
}
