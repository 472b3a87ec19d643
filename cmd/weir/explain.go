package main

import (
	"cmp"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

const anyClient = "CLIENT is an address, an address and port, a prefix, or a peer's public key or name."

func explainCommand() *cli.Command {
	command := cli.Command{Name: "explain", Usage: "show one client's path, counters and drops, and what to do", ArgsUsage: "CLIENT", Description: anyClient}
	return remote(command, func(c *cli.Context, daemon api.Client) error {
		e, err := api.Get[api.Explanation](c.Context, daemon, "explain?"+url.Values{"client": {c.Args().First()}}.Encode())
		if err != nil {
			return err
		}
		return show(c, e, describeExplanation)
	})
}

func describeExplanation(w io.Writer, e api.Explanation) {
	fmt.Fprintf(w, "%s has %s and matches %s.\n", text.Escape(e.Client), text.Count(len(e.Flows)+e.MoreFlows, "flow"), text.Count(len(e.Peers)+e.MorePeers, "peer"))
	for _, f := range e.Flows {
		fmt.Fprintln(w)
		describeExplainedFlow(w, f)
	}
	leftOut(w, e.MoreFlows, "flow", "; `weir flow list --client` shows all")
	for _, p := range e.Peers {
		fmt.Fprintln(w)
		describePeer(w, p.Peer)
		field(w, "GSO", p.GSO)
		field(w, "found by", p.FoundBy)
	}
	leftOut(w, e.MorePeers, "peer", "")
	if len(e.Forecasts) > 0 {
		fmt.Fprint(w, "\nIts first packet would go:")
		section(w, forecastColumns, e.Forecasts)
	}
	if len(e.Ended) > 0 {
		fmt.Fprint(w, "\nFlows that have ended:")
		section(w, endedColumns, e.Ended)
		leftOut(w, e.MoreEnded, "ended flow", "")
	}
	if len(e.Drops) == 0 {
		fmt.Fprintln(w, "\nNo drop of its packets is on record.")
	}
	describeDrops(w, "Its drops:", e.Drops)
	describeDrops(w, "Drops of the whole node, which may have hit any client:", e.NodeDrops)
}

func leftOut(w io.Writer, n int, what, hint string) {
	if n > 0 {
		fmt.Fprintf(w, "\n%s left out%s.\n", text.Count(n, what), hint)
	}
}

func describeExplainedFlow(w io.Writer, f api.ExplainedFlow) {
	field(w, "flow", fmt.Sprintf("%s to %s, service %s", f.Client, f.Listen, f.Service))
	field(w, "age", table.Seconds(f.AgeSeconds)+", idle for "+table.Seconds(f.IdleSeconds))
	field(w, "worker", fmt.Sprintf("%d, in bucket %d", f.Worker, f.Bucket))
	field(w, "backend", f.Backend.String()+table.If(f.BackendState != "", ", "+f.BackendHealth+" and "+f.BackendState))
	field(w, "chosen by", f.Why)
	upstream := f.Upstream.String()
	if f.Upstream.Addr().IsUnspecified() {
		upstream = fmt.Sprintf("port %d of the route's source address", f.Upstream.Port())
	}
	field(w, "upstream", upstream)
	field(w, "offloaded", cmp.Or(table.If(f.Offloaded, "yes"), "no: "+f.OffloadReason))
	field(w, "GSO", fmt.Sprintf("%s to the backend, %s to the client", f.GSOUp, f.GSODown))
	field(w, "to backend", traffic(f.Up))
	field(w, "from backend", traffic(f.Down)+table.If(f.Down.Packets == 0, "; it has never answered this flow"))
}

func ago(t time.Time) string { return table.Seconds(time.Since(t).Seconds()) + " ago" }

func describeDrops(w io.Writer, title string, drops []api.ExplainedDrop) {
	if len(drops) > 0 {
		fmt.Fprintf(w, "\n%s\n", title)
	}
	for _, d := range drops {
		fmt.Fprintf(w, "%s  %s%s\n    %s\n    %s\n", text.Escape(d.Reason), table.Count(d.Packets),
			table.If(!d.LastAt.IsZero(), ", the last "+ago(d.LastAt)), text.Escape(d.Cause), text.Escape(d.Advice))
	}
}

func optionalNumber(n *int) string {
	if n == nil {
		return ""
	}
	return strconv.Itoa(*n)
}

var forecastColumns = []table.Column[api.Forecast]{
	table.Left("SERVICE", func(f api.Forecast) string { return f.Service }),
	table.Left("LISTEN", func(f api.Forecast) string { return f.Listen.String() }),
	table.Right("BUCKET", func(f api.Forecast) string { return optionalNumber(f.Bucket) }),
	table.Right("WORKER", func(f api.Forecast) string { return optionalNumber(f.Worker) }),
	table.Left("TO", func(f api.Forecast) string {
		switch {
		case f.Drop != "":
			return "nowhere: dropped as " + f.Drop
		case !f.Backend.IsValid():
			return "a backend that depends on the client's port"
		}
		return fmt.Sprintf("%s, by %s", f.Backend, f.ChosenBy)
	}),
}

var endedColumns = []table.Column[api.EndedFlow]{
	table.Right("ENDED", func(f api.EndedFlow) string { return ago(f.EndedAt) }),
	table.Left("CAUSE", func(f api.EndedFlow) string { return f.Cause }),
	table.Left("SERVICE", func(f api.EndedFlow) string { return f.Service }),
	table.Left("CLIENT", func(f api.EndedFlow) string { return f.Client.String() }),
	table.Left("BACKEND", func(f api.EndedFlow) string { return f.Backend.String() }),
	table.Right("LASTED", func(f api.EndedFlow) string { return table.Seconds(f.DurationSeconds) }),
	table.Right("UP", func(f api.EndedFlow) string { return table.Count(f.Up.Packets) }),
	table.Right("DOWN", func(f api.EndedFlow) string { return table.Count(f.Down.Packets) }),
}
