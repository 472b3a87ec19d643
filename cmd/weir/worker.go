package main

import (
	"fmt"
	"strconv"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func workerCommand() *cli.Command {
	return &cli.Command{Name: "worker", Usage: "list, drain and enable workers", Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show each worker's load and counters"}, listWorkers),
		remote(cli.Command{Name: "drain", Usage: "move a worker's buckets away and give it no more", ArgsUsage: "WORKER"}, drainWorker),
		remote(cli.Command{Name: "enable", Usage: "end a drain and give the worker its share back", ArgsUsage: "WORKER"}, enableWorker),
	}}
}

var workerColumns = []table.Column[api.Worker]{
	table.Right("WORKER", func(w api.Worker) string { return strconv.Itoa(w.ID) }),
	table.Right("CPU", func(w api.Worker) string { return strconv.Itoa(w.CPU) }),
	table.Left("STATE", func(w api.Worker) string {
		if w.Drained {
			return "drained"
		}
		return "enabled"
	}),
	table.Right("BUCKETS", func(w api.Worker) string { return table.Count(w.Buckets) }),
	table.Right("FLOWS", func(w api.Worker) string { return table.Count(w.Flows) }),
	table.Right("PEERS", func(w api.Worker) string { return table.Count(w.Peers) }),
	table.Right("LOAD/S", func(w api.Worker) string { return table.Count(int(w.LoadPerSecond)) }),
	table.Right("IN", func(w api.Worker) string { return table.Count(w.In.Packets) }),
	table.Right("OUT", func(w api.Worker) string { return table.Count(w.Out.Packets) }),
	table.Right("HANDOFFS", func(w api.Worker) string { return table.Count(w.Handoffs) }),
	table.Right("DROPS", func(w api.Worker) string { return table.Count(w.Drops.Total()) }),
}

func listWorkers(c *cli.Context, daemon api.Client) error {
	return list(c, workerColumns, api.List[api.Worker](c.Context, daemon, "workers", nil))
}

func drainWorker(c *cli.Context, daemon api.Client) error {
	id, err := number(c, "worker")
	if err != nil {
		return err
	}
	return change(c, daemon, fmt.Sprintf("workers/%d/drain", id), noBody{}, func(m api.Moved) string {
		return fmt.Sprintf("worker %d is drained: moved %s%s", id, text.Count(m.MovedBuckets, "bucket"),
			table.If(m.PinnedBuckets > 0, ", left "+text.Count(m.PinnedBuckets, "pinned bucket")))
	})
}

func enableWorker(c *cli.Context, daemon api.Client) error {
	id, err := number(c, "worker")
	if err != nil {
		return err
	}
	return change(c, daemon, fmt.Sprintf("workers/%d/enable", id), noBody{}, func(m api.Moved) string {
		return fmt.Sprintf("worker %d is enabled: moved %s", id, text.Count(m.MovedBuckets, "bucket"))
	})
}
