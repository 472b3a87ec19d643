package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/pcap"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

func traceCommand() *cli.Command {
	return remote(cli.Command{
		Name: "trace", Usage: "follow every decision about one client's packets", ArgsUsage: "CLIENT", Description: anyClient,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "for", Value: "30s", Usage: "stop after `DURATION`, at most 1h"},
			&cli.StringFlag{Name: "pcap", Usage: "also write the packets to `FILE`, for tcpdump or Wireshark"},
		},
	}, trace)
}

func trace(c *cli.Context, daemon api.Client) (err error) {
	r := api.TraceRequest{Client: c.Args().First(), Payload: c.IsSet("pcap")}
	if r.For, err = time.ParseDuration(c.String("for")); err != nil || r.For <= 0 || r.For > api.MaxTrace {
		return usagef("--for wants a duration such as 30s, up to 1h, not %s", text.Quote(c.String("for")))
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	defer stop()
	events, err := api.Trace(ctx, daemon, r)
	if err != nil {
		return err
	}
	out := traceOutput{lines: c.App.Writer, json: c.Bool("json"), capture: io.Discard}
	switch path := c.String("pcap"); {
	case path == "-":
		out.lines, out.capture = io.Discard, c.App.Writer
	case r.Payload: // only now, so that a refused trace leaves an old file alone
		file, openErr := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if openErr != nil {
			return openErr
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		out.capture = file
	}
	fmt.Fprintf(c.App.ErrWriter, "tracing %s for %s\n", text.Escape(r.Client), table.Seconds(r.For.Seconds()))
	err = out.write(events)
	fmt.Fprintf(c.App.ErrWriter, "%s, %s skipped%s\n", text.Count(out.events, "event"), table.Count(out.skipped),
		table.If(r.Payload, ", "+text.Count(out.packets, "packet")+" written"))
	return err
}

type traceOutput struct {
	lines, capture  io.Writer
	json            bool
	events, packets int
	skipped         uint64
}

func (o *traceOutput) write(events iter.Seq2[api.Event, error]) error {
	if err := pcap.Begin(o.capture); err != nil {
		return err
	}
	for e, err := range events {
		if err != nil {
			return err
		}
		if o.skipped += e.Skipped; e.Where != "" {
			o.events++
		}
		line := describeEvent(&e)
		if e.Packet != nil {
			o.packets++
			if err := pcap.Write(o.capture, e.At, e.Packet, e.PacketLength, line); err != nil {
				return err
			}
		}
		if o.json {
			e.Packet, e.PacketLength = nil, 0
			err = json.NewEncoder(o.lines).Encode(e)
		} else {
			_, err = fmt.Fprintln(o.lines, e.At.Local().Format("15:04:05.000000"), line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func describeEvent(e *api.Event) string {
	switch e.Action {
	case api.TraceSkipped:
		return fmt.Sprintf("skipped %s events that came too fast", table.Count(e.Skipped))
	case api.TraceLimit:
		return text.Escape(e.Detail)
	}
	arrow := map[string]string{"up": ">", "down": "<", "": "-"}[e.Direction]
	var other string
	switch {
	case e.Backend.IsValid():
		other = e.Backend.String()
	case e.Peer != "":
		other = "as " + e.Peer[:min(8, len(e.Peer))]
	case e.Listen.IsValid():
		other = e.Listen.String()
	}
	words := []string{
		fmt.Sprintf("%-8s %-9s", strings.TrimSpace(e.Where+" "+optionalNumber(e.Worker)), e.Action),
		table.If(e.Client.IsValid(), e.Client.String()), arrow, other,
		table.If(e.Source.IsValid(), fmt.Sprintf("[%s > %s]", e.Source, e.Target)),
		table.If(e.Packets > 1, text.Count(e.Packets, "packet")), table.If(e.Bytes > 0, text.Count(e.Bytes, "byte")),
		e.Reason, e.Detail,
	}
	return text.Escape(strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), " "))
}
