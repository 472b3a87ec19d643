package main

import (
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/text"
)

// commandLine is the arguments sorted into the order that urfave/cli needs,
// which lets users put flags anywhere.
type commandLine struct {
	path     []string // such as "bucket", "move"
	flags    [][]string
	operands []string
	help     bool
}

func (l *commandLine) name() string { return strings.Join(append([]string{"weir"}, l.path...), " ") }

func (l *commandLine) args() []string {
	if l.help {
		return slices.Concat([]string{"weir"}, l.path, []string{"--help"})
	}
	return slices.Concat([]string{"weir"}, l.path, slices.Concat(l.flags...), []string{"--"}, l.operands)
}

// parseLine sorts args and checks them against the command that they name.
// Even with an error, the line has as much of the path as was understood.
func parseLine(app *cli.App, args []string) (*commandLine, error) {
	l := &commandLine{}
	command := &cli.Command{Subcommands: app.Commands}
	takesValue := map[string]bool{}
	prepare(command, takesValue)
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		group := len(command.Subcommands) > 0
		if arg == "--version" && len(l.path) == 0 {
			arg = "version"
		}
		switch {
		case arg == "--":
			l.operands, args = append(l.operands, args...), nil
		case arg == "-h" || arg == "--help" || arg == "help" && group:
			l.help = true
		case len(arg) > 1 && arg[0] == '-':
			flag := []string{arg}
			if takesValue[strings.TrimLeft(arg, "-")] {
				if len(args) == 0 {
					return l, usagef("%s needs a value", arg)
				}
				flag, args = append(flag, args[0]), args[1:]
			}
			l.flags = append(l.flags, flag)
		case !group:
			l.operands = append(l.operands, arg)
		case command.Command(arg) == nil:
			return l, usagef("unknown command %s; the nearest is %q", text.Quote(arg), text.Nearest(arg, subcommands(command)))
		default:
			command, l.path = command.Command(arg), append(l.path, arg)
		}
	}
	if l.help {
		return l, nil
	}
	return l, l.check(command)
}

// prepare gives every command the same manners, and notes which flags take a value.
func prepare(c *cli.Command, takesValue map[string]bool) {
	c.HideHelpCommand = true
	c.OnUsageError = func(_ *cli.Context, err error, _ bool) error {
		return usagef("%s", strings.NewReplacer("flag -", "--", "parse error", "want a whole number").Replace(err.Error()))
	}
	for _, f := range c.Flags {
		_, isBool := f.(*cli.BoolFlag)
		for _, name := range f.Names() {
			takesValue[name] = !isBool
		}
	}
	for _, sub := range c.Subcommands {
		prepare(sub, takesValue)
	}
}

func subcommands(c *cli.Command) (names []string) {
	for _, sub := range c.VisibleCommands() {
		names = append(names, sub.Name)
	}
	return names
}

func (l *commandLine) check(c *cli.Command) error {
	if len(c.Subcommands) > 0 {
		return usagef("want a command: %s", strings.Join(subcommands(c), ", "))
	}
	var known []string
	for _, f := range c.Flags {
		known = append(known, f.Names()...)
	}
	for _, flag := range l.flags {
		written, _, _ := strings.Cut(flag[0], "=")
		name := strings.TrimLeft(written, "-")
		switch {
		case len(known) == 0:
			return usagef("%s takes no flags", l.name())
		case !slices.Contains(known, name):
			long := slices.DeleteFunc(known, func(s string) bool { return len(s) == 1 })
			return usagef("unknown flag %s; the nearest is --%s", text.Quote(written), text.Nearest(name, long))
		}
	}
	switch want := strings.Fields(c.ArgsUsage); {
	case len(l.operands) < len(want):
		return usagef("%s needs %s", l.name(), want[len(l.operands)])
	case len(l.operands) > len(want):
		return usagef("unexpected argument %s", text.Quote(l.operands[len(want)]))
	}
	return nil
}

// number reads the operand as the number of a worker or a bucket.
func number(c *cli.Context, what string) (int, error) {
	n, err := strconv.ParseUint(c.Args().First(), 10, 31)
	if err != nil {
		return 0, usagef("%s is not a %s's number", text.Quote(c.Args().First()), what)
	}
	return int(n), nil
}

// numberFlag is a decimal flag with no default.
func numberFlag(name, usage string) cli.Flag {
	return &cli.IntFlag{Name: name, Usage: usage, Base: 10, DefaultText: "none"}
}

// optional returns a number flag's value, or nil if it was not given.
func optional(c *cli.Context, flag string) *int {
	if !c.IsSet(flag) {
		return nil
	}
	return new(c.Int(flag))
}

func boolFlag(name, usage string) cli.Flag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}
