package main

import (
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"weir/anycast"
	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/internal/spec"
)

func anycastCommand() *cli.Command {
	return &cli.Command{Name: "anycast", Usage: "list the announced prefixes", Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show each prefix's state and why, and each BGP neighbor's"}, listPrefixes),
	}}
}

func speakerCommand() *cli.Command {
	return &cli.Command{Name: "speaker", Hidden: true, Flags: logFlags(), Action: func(c *cli.Context) error {
		log, flush, err := newLogger(c)
		if err != nil {
			return err
		}
		defer flush()
		return anycast.Speak(log.With("process", "speaker"))
	}}
}

// speakerArgs has the speaker log as the daemon does, but for GoBGP's account
// of each session, which the daemon gives itself.
func speakerArgs(c *cli.Context) []string {
	level := c.String("log-level")
	if level == "info" {
		level = "warn"
	}
	return []string{"speaker", "--log-format", c.String("log-format"), "--log-level", level}
}

func sinceThen(t time.Time) string { return table.Seconds(time.Since(t).Seconds()) }

var prefixColumns = []table.Column[api.Prefix]{
	table.Left("PREFIX", func(p api.Prefix) string { return p.Prefix.String() }),
	table.Left("STATE", func(p api.Prefix) string { return p.State }),
	table.Right("FOR", func(p api.Prefix) string { return sinceThen(p.Since) }),
	table.Left("REASON", func(p api.Prefix) string { return p.Reason }),
}

var neighborColumns = []table.Column[api.Neighbor]{
	table.Left("NEIGHBOR", func(n api.Neighbor) string { return n.Address.String() }),
	table.Right("ASN", func(n api.Neighbor) string { return strconv.FormatUint(uint64(n.ASN), 10) }),
	table.Left("STATE", func(n api.Neighbor) string { return n.State }),
	table.Right("FOR", func(n api.Neighbor) string { return sinceThen(n.Since) }),
	table.Left("BFD", func(n api.Neighbor) string { return n.BFD }),
	table.Left("LAST-ERROR", func(n api.Neighbor) string { return n.LastError }),
}

func listPrefixes(c *cli.Context, daemon api.Client) error {
	var neighbors []api.Neighbor
	err := list(c, prefixColumns, func(yield func(api.Prefix, error) bool) {
		api.List[api.Prefix](c.Context, daemon, "anycast", nil)(func(p api.Prefix, err error) bool {
			for _, n := range p.Neighbors {
				if !slices.ContainsFunc(neighbors, func(seen api.Neighbor) bool { return seen.Address == n.Address }) {
					neighbors = append(neighbors, n)
				}
			}
			return yield(p, err)
		})
	})
	if err != nil || c.Bool("json") {
		return err
	}
	return show(c, neighbors, func(w io.Writer, neighbors []api.Neighbor) { section(w, neighborColumns, neighbors) })
}

// describeAnycast is the summary in `weir status`.
func describeAnycast(w io.Writer, a *api.Anycast) {
	if a == nil {
		return
	}
	announced, established := 0, 0
	for _, p := range a.Prefixes {
		if p.State == "announced" {
			announced++
		}
	}
	for _, n := range a.Neighbors {
		if n.State == "established" {
			established++
		}
	}
	field(w, "anycast", fmt.Sprintf("%d of %d prefixes announced", announced, len(a.Prefixes))+
		table.If(len(a.Neighbors) > 0, fmt.Sprintf(", %d of %d neighbors established", established, len(a.Neighbors)))+
		table.If(a.SpeakerRestarts > 0, fmt.Sprintf(", speaker restarts: %d", a.SpeakerRestarts)))
	if a.Drain.Phase != api.PhaseEnabled {
		field(w, "drain", describeNodeDrain(a.Drain))
	}
}

func summarizePrefixes(a *spec.Anycast) []api.CheckPrefix {
	prefixes := []api.CheckPrefix{}
	if a == nil {
		return prefixes
	}
	for _, p := range a.Prefixes {
		require := "all"
		if p.RequireAny {
			require = "any"
		}
		prefixes = append(prefixes, api.CheckPrefix{
			Prefix: p.Prefix, Addresses: append([]netip.Addr{}, p.Addresses...), Require: require,
			Services: append([]string{}, p.Services...), Tunnels: append([]string{}, p.Tunnels...), Checks: len(p.Checks),
		})
	}
	return prefixes
}

var checkPrefixColumns = []table.Column[api.CheckPrefix]{
	table.Left("PREFIX", func(p api.CheckPrefix) string { return p.Prefix.String() }),
	table.Left("ADDRESSES", func(p api.CheckPrefix) string { return table.Join(p.Addresses) }),
	table.Right("CHECKS", func(p api.CheckPrefix) string { return strconv.Itoa(p.Checks) }),
	table.Left("NEEDS", func(p api.CheckPrefix) string { return p.Require }),
	table.Left("OF", func(p api.CheckPrefix) string { return strings.Join(slices.Concat(p.Services, p.Tunnels), ",") }),
}
