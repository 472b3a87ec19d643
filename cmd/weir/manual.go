package main

import (
	"io"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/manual"
	"weir/cmd/internal/text"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name: "completion", Usage: "print a shell's completion script", ArgsUsage: "bash|zsh|fish", Flags: ignoredInstanceFlags(),
		Action: func(c *cli.Context) error {
			script := map[string]func(*cli.App) string{"bash": manual.Bash, "zsh": manual.Zsh, "fish": manual.Fish}[c.Args().First()]
			if script == nil {
				return usagef("no completion for %s; want bash, zsh or fish", text.Quote(c.Args().First()))
			}
			_, err := io.WriteString(c.App.Writer, script(newApp()))
			return err
		},
	}
}

func manCommand() *cli.Command {
	return &cli.Command{
		Name: "man", Usage: "print the manual page, in roff", UsageText: "weir man | man -l -", Flags: ignoredInstanceFlags(),
		Action: func(c *cli.Context) error {
			_, err := io.WriteString(c.App.Writer, manual.Man(newApp(), build().Version))
			return err
		},
	}
}
