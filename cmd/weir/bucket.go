package main

import (
	"fmt"
	"strconv"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func bucketCommand() *cli.Command {
	return &cli.Command{Name: "bucket", Usage: "list, move and rebalance buckets", Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show each bucket's worker and load", Flags: []cli.Flag{
			numberFlag("worker", "only the buckets of `WORKER`"),
			boolFlag("pinned", "only pinned buckets"),
		}}, listBuckets),
		remote(cli.Command{Name: "move", Usage: "move a bucket to a worker, losing nothing", ArgsUsage: "BUCKET", Flags: []cli.Flag{
			numberFlag("to", "the `WORKER` to move it to"),
			boolFlag("pin", "keep it there"),
		}}, moveBucket),
		remote(cli.Command{Name: "unpin", Usage: "let a bucket move again", ArgsUsage: "BUCKET"}, unpinBucket),
		remote(cli.Command{Name: "rebalance", Usage: "even out the workers' load now"}, rebalance),
	}}
}

var bucketColumns = []table.Column[api.Bucket]{
	table.Right("BUCKET", func(b api.Bucket) string { return strconv.Itoa(b.ID) }),
	table.Right("WORKER", func(b api.Bucket) string { return strconv.Itoa(b.Worker) }),
	table.Right("FLOWS", func(b api.Bucket) string { return table.Count(b.Flows) }),
	table.Right("PEERS", func(b api.Bucket) string { return table.Count(b.Peers) }),
	table.Right("LOAD/S", func(b api.Bucket) string { return table.Count(int(b.LoadPerSecond)) }),
	table.Left("PINNED", func(b api.Bucket) string { return table.If(b.Pinned, "yes") }),
}

func listBuckets(c *cli.Context, daemon api.Client) error {
	worker, pinned := optional(c, "worker"), c.Bool("pinned")
	return list(c, bucketColumns, func(yield func(api.Bucket, error) bool) {
		for b, err := range api.List[api.Bucket](c.Context, daemon, "buckets", nil) {
			wanted := (worker == nil || b.Worker == *worker) && (b.Pinned || !pinned)
			if (wanted || err != nil) && !yield(b, err) {
				return
			}
		}
	})
}

func describeBucket(b api.Bucket) string {
	if b.Pinned {
		return fmt.Sprintf("bucket %d is pinned to worker %d", b.ID, b.Worker)
	}
	return fmt.Sprintf("bucket %d is on worker %d, and free to move", b.ID, b.Worker)
}

func moveBucket(c *cli.Context, daemon api.Client) error {
	id, err := number(c, "bucket")
	if err != nil {
		return err
	}
	if !c.IsSet("to") {
		return usagef("weir bucket move needs --to WORKER")
	}
	return change(c, daemon, fmt.Sprintf("buckets/%d/move", id), api.BucketMove{Worker: optional(c, "to"), Pin: c.Bool("pin")}, describeBucket)
}

func unpinBucket(c *cli.Context, daemon api.Client) error {
	id, err := number(c, "bucket")
	if err != nil {
		return err
	}
	return change(c, daemon, fmt.Sprintf("buckets/%d/unpin", id), noBody{}, describeBucket)
}

func rebalance(c *cli.Context, daemon api.Client) error {
	return change(c, daemon, "buckets/rebalance", noBody{}, func(m api.Moved) string { return "moved " + text.Count(m.MovedBuckets, "bucket") })
}
