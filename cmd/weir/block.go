package main

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func blockCommand() *cli.Command {
	const about = "PREFIX may be a single address. A block holds for every service and tunnel, and outlasts a restart."
	return &cli.Command{Name: "block", Usage: "list, add and remove blocked sources", Description: about, Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show the blocks"}, listBlocks),
		remote(cli.Command{Name: "add", Usage: "drop what comes from a prefix, and end its flows", ArgsUsage: "PREFIX", Description: about, Flags: []cli.Flag{
			&cli.StringFlag{Name: "ttl", Usage: "lift the block after this `DURATION`, such as 10m", DefaultText: "never"},
		}}, addBlock),
		remote(cli.Command{Name: "remove", Usage: "lift a block", ArgsUsage: "PREFIX", Description: about}, removeBlock),
	}}
}

var blockColumns = []table.Column[api.Block]{
	table.Left("PREFIX", func(b api.Block) string { return b.Prefix.String() }),
	table.Right("AGE", func(b api.Block) string { return table.Seconds(time.Since(b.Since).Seconds()) }),
	table.Right("LAPSES-IN", func(b api.Block) string {
		return table.If(!b.Until.IsZero(), table.Seconds(time.Until(b.Until).Seconds()))
	}),
}

func listBlocks(c *cli.Context, daemon api.Client) error {
	return list(c, blockColumns, api.List[api.Block](c.Context, daemon, "blocks", nil))
}

func addBlock(c *cli.Context, daemon api.Client) error {
	request := api.BlockRequest{Prefix: c.Args().First()}
	if c.IsSet("ttl") {
		ttl, err := time.ParseDuration(c.String("ttl"))
		if err != nil || ttl <= 0 {
			return usagef("--ttl wants a duration such as 90s or 10m, not %s", text.Quote(c.String("ttl")))
		}
		request.TTLSeconds = ttl.Seconds()
	}
	if _, _, err := request.Parse(); err != nil {
		return err
	}
	return change(c, daemon, "blocks/add", request, func(b api.Blocked) string {
		return fmt.Sprintf("blocked %v%s; killed %s", b.Prefix,
			table.If(c.IsSet("ttl"), " for "+table.Seconds(request.TTLSeconds)), text.Count(b.KilledFlows, "flow"))
	})
}

func removeBlock(c *cli.Context, daemon api.Client) error {
	request := api.BlockRequest{Prefix: c.Args().First()}
	if _, _, err := request.Parse(); err != nil {
		return err
	}
	return change(c, daemon, "blocks/remove", request, func(u api.Unblocked) string {
		sentence := fmt.Sprintf("there is no block of %v", u.Prefix)
		if u.Removed {
			sentence = fmt.Sprintf("removed the block of %v", u.Prefix)
		}
		return sentence + table.If(u.CoveredBy.IsValid(), fmt.Sprintf("; that of %v still covers it", u.CoveredBy))
	})
}
