package daemon

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/pcap"
	"weir/cmd/internal/wgconf"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	// A trace takes what waits for it this often, which bounds its rate.
	tracePoll = 100 * time.Millisecond
	// maxTraceEvents ends a trace, and so bounds its file.
	maxTraceEvents = 1_000_000
)

func (d *daemon) Trace(ctx context.Context, r api.TraceRequest, send func([]api.Event) error) error {
	filter, err := d.traceFilter(r)
	if err != nil {
		return err
	}
	// The workers' comes first and stops last: it keeps a second trace out.
	workers, err := d.node.Trace(filter)
	if err != nil {
		return err
	}
	defer workers.Stop()
	t := tracer{sources: []stats.Trace{workers}, origin: time.Now().Add(-clock.Now())}
	if d.kernel != nil && filter.Client.IsValid() {
		kernel, err := d.kernel.Trace(filter)
		if err != nil {
			return err
		}
		defer kernel.Stop()
		t.sources = append(t.sources, kernel)
	}
	d.Log.Info("tracing", "client", r.Client, "for", r.For, "packets", r.Payload)
	ctx, cancel := context.WithTimeout(ctx, r.For)
	defer cancel()
	return t.run(ctx, send)
}

func (d *daemon) traceFilter(r api.TraceRequest) (f stats.TraceFilter, err error) {
	var peers []api.Peer
	if f.FlowFilter, peers, err = d.findClient(r.Client); err != nil {
		return f, err
	}
	f.Payload = r.Payload
	for _, p := range peers {
		if p.PublicKey != peers[0].PublicKey {
			return f, fmt.Errorf("%d peers have that name; give a public key", len(peers))
		}
		if f.Peer, err = wgconf.ParseKey(p.PublicKey); p.Endpoint.IsValid() {
			f.FlowFilter = filterOf(p.Endpoint)
		}
	}
	return f, err
}

// tracer merges the events of the workers and of the kernel.
type tracer struct {
	sources []stats.Trace
	origin  time.Time // when the clock of the events read zero
	batch   []stats.Event
	total   int
}

func (t *tracer) run(ctx context.Context, send func([]api.Event) error) error {
	if err := send(nil); err != nil {
		return err
	}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-time.After(tracePoll):
		}
		events := t.take()
		if t.total >= maxTraceEvents {
			return send(append(events, api.Event{At: time.Now(), Action: api.TraceLimit, Detail: fmt.Sprintf("a trace ends after %d events", maxTraceEvents)}))
		}
		if err := send(events); err != nil {
			return err
		}
	}
	return nil
}

func (t *tracer) take() []api.Event {
	t.batch = t.batch[:0]
	var skipped uint64
	for _, s := range t.sources {
		var n uint64
		t.batch, n = s.Take(t.batch)
		skipped += n
	}
	t.total += len(t.batch)
	slices.SortStableFunc(t.batch, func(a, b stats.Event) int { return cmp.Compare(a.At, b.At) })
	events := convert(t.batch, t.describe)
	if skipped > 0 {
		events = append(events, api.Event{At: time.Now(), Action: api.TraceSkipped, Skipped: skipped})
	}
	return events
}

func (t *tracer) describe(e stats.Event) api.Event {
	out := api.Event{
		At: t.origin.Add(e.At), Action: string(e.Action), Where: e.Hook, Detail: e.Detail,
		Client: known(e.Client), Listen: known(e.Listen), Backend: known(e.Backend),
		Source: e.Source, Target: e.Destination, Packets: e.Packets, Bytes: e.Bytes,
	}
	if e.Hook == "" {
		out.Where, out.Worker = "worker", &e.Worker
	}
	if e.Drop != drop.None {
		out.Reason = e.Drop.String()
	}
	if e.Peer != (spec.Key{}) {
		out.Peer = wgconf.FormatKey(e.Peer)
	}
	from, to, direction := e.Client, e.Listen, "up"
	if e.Down {
		from, to, direction = to, from, "down"
	}
	if e.Packets > 0 {
		out.Direction = direction
	}
	if e.Inner && e.Data != nil {
		out.Packet, out.PacketLength = e.Data, e.Size
	} else if e.Data != nil {
		out.Packet, out.PacketLength = pcap.Datagram(from, to, e.Data, e.Size)
	}
	return out
}

func known(a netip.AddrPort) netip.AddrPort {
	if !a.Addr().IsValid() || a.Addr().IsUnspecified() {
		return netip.AddrPort{}
	}
	return a
}
