package main

import (
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/instance"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func jsonFlag() cli.Flag { return boolFlag("json", "print JSON") }

func instanceFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "instance", Usage: "the daemon's `NAME`", DefaultText: "default", EnvVars: []string{"WEIR_INSTANCE"}},
		&cli.StringFlag{Name: "run-dir", Usage: "the `DIR` of its control socket", DefaultText: "/run/weir/NAME", EnvVars: []string{"WEIR_RUN_DIR"}},
	}
}

func chosenInstance(c *cli.Context) (instance.Instance, error) {
	i, err := instance.New(c.String("instance"), c.String("run-dir"))
	if err != nil {
		return i, usageError{err}
	}
	return i, nil
}

// remote completes a command that talks to the daemon.
func remote(command cli.Command, action func(*cli.Context, api.Client) error) *cli.Command {
	command.Flags = slices.Concat(command.Flags, []cli.Flag{jsonFlag()}, instanceFlags())
	command.Action = func(c *cli.Context) error {
		i, err := chosenInstance(c)
		if err != nil {
			return err
		}
		return action(c, api.Client{Instance: i.Name, Sockets: i.Sockets()})
	}
	return &command
}

// show prints a value, as JSON or through describe.
func show[T any](c *cli.Context, v T, describe func(io.Writer, T)) error {
	if c.Bool("json") {
		out := json.NewEncoder(c.App.Writer)
		out.SetIndent("", "  ")
		out.SetEscapeHTML(false)
		return out.Encode(v)
	}
	var page strings.Builder
	describe(&page, v)
	_, err := io.WriteString(c.App.Writer, page.String())
	return err
}

// change asks the daemon for a change and reports it in one sentence.
func change[Out, In any](c *cli.Context, daemon api.Client, route string, request In, sentence func(Out) string) error {
	result, err := api.Post[Out](c.Context, daemon, route, request)
	if err != nil {
		return err
	}
	return show(c, result, func(w io.Writer, result Out) { fmt.Fprintln(w, text.Escape(sentence(result))) })
}

// noBody is the request of a change that its route says all about.
type noBody struct{}

// list prints rows as they come, as JSON or as a table.
func list[T any](c *cli.Context, columns []table.Column[T], rows iter.Seq2[T, error]) error {
	if c.Bool("json") {
		return api.WriteList(c.App.Writer, rows)
	}
	return table.Write(c.App.Writer, columns, rows)
}

// section prints a table after a gap, unless it has no rows.
func section[T any](w io.Writer, columns []table.Column[T], rows []T) {
	if len(rows) > 0 {
		fmt.Fprintln(w)
		_ = table.Write(w, columns, table.Rows(rows)) // show writes to memory
	}
}

// field prints a line of a description, unless it has no value.
func field(w io.Writer, name, value string) {
	if value != "" {
		fmt.Fprintf(w, "%-15s %s\n", name, text.Escape(value))
	}
}

func traffic(t api.Traffic) string {
	return fmt.Sprintf("%s packet%s, %s", table.Count(t.Packets), table.If(t.Packets != 1, "s"), table.Bytes(t.Bytes))
}

// counters lists those that are not zero.
func counters(named map[string]uint64) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if named[name] > 0 {
			parts = append(parts, name+" "+table.Count(named[name]))
		}
	}
	if len(parts) == 0 {
		return "none"
	}
	return strings.Join(parts, ", ")
}
