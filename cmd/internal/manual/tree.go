// Package manual turns the command tree into a man page and shell completions,
// so that neither can fall behind the commands.
package manual

import (
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// command is a visible command, or the program itself.
type command struct {
	*cli.Command
	path  string // such as "weir bucket move"
	flags []flag
}

type flag struct {
	names    []string // with their dashes
	value    string   // such as "FILE"; empty for a switch
	usage    string
	fallback string
	env      []string
}

// commands lists the program and all its commands, parents first.
func commands(app *cli.App) []command {
	return walk(&cli.Command{Name: app.Name, Usage: app.Usage, Subcommands: app.Commands}, app.Name)
}

func walk(c *cli.Command, path string) []command {
	all := []command{{Command: c, path: path}}
	for _, f := range c.VisibleFlags() {
		if documented, ok := f.(cli.DocGenerationFlag); ok && f != cli.HelpFlag {
			all[0].flags = append(all[0].flags, describeFlag(documented))
		}
	}
	for _, sub := range c.VisibleCommands() {
		all = append(all, walk(sub, path+" "+sub.Name)...)
	}
	return all
}

func describeFlag(f cli.DocGenerationFlag) flag {
	d := flag{usage: strings.ReplaceAll(f.GetUsage(), "`", ""), env: f.GetEnvVars()}
	for _, name := range f.Names() {
		d.names = append(d.names, "--"[:min(len(name), 2)]+name)
	}
	if f.TakesValue() {
		d.value, d.fallback = "VALUE", strings.Trim(f.GetDefaultText(), `"`)
		if parts := strings.Split(f.GetUsage(), "`"); len(parts) > 2 {
			d.value = parts[1]
		}
	}
	return d
}

// choices are the values that a usage lists, as in "the MODE: auto, xdp or tc".
func (f flag) choices() []string {
	_, list, _ := strings.Cut(f.usage, ": ")
	words := strings.Split(strings.Replace(list, " or ", ", ", 1), ", ")
	if len(words) < 2 || slices.ContainsFunc(words, func(w string) bool { return strings.Contains(w, " ") }) {
		return nil
	}
	return words
}

func isPath(placeholder string) bool { return placeholder == "FILE" || placeholder == "DIR" }

// choices are the values of an operand such as "bash|zsh|fish".
func (c command) choices() []string {
	if !strings.Contains(c.ArgsUsage, "|") || c.ArgsUsage != strings.ToLower(c.ArgsUsage) {
		return nil
	}
	return strings.Split(c.ArgsUsage, "|")
}
