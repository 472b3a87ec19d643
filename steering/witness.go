package steering

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"weir/bpf"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

func addrPortOf(e *bpf.Endpoint) netip.AddrPort {
	ip := inet.IP(e.Address)
	return netip.AddrPortFrom(ip.Netip(), e.Port)
}

// ClientDrops returns what the programs remember of their drops of some
// clients. Each CPU has its own entries.
func (k *Kernel) ClientDrops(filter stats.FlowFilter) (all []stats.ClientDrops, err error) {
	now := clock.Now()
	victims := k.objects.maps["victims"]
	for cell := range victims.MaxEntries() {
		var perCPU []bpf.Victim
		if err := victims.Lookup(cell, &perCPU); err != nil {
			return nil, fmt.Errorf("read the drops of the BPF programs: %w", err)
		}
		for _, v := range perCPU {
			if client := addrPortOf(&v.Client); v.Packets > 0 && filter.Matches(client) {
				why, _ := v.Outcome.Meaning()
				all = append(all, stats.ClientDrops{
					Client: client, Reason: why, Packets: v.Packets, Idle: max(0, now-clock.Instant(v.SeenNs)),
				})
			}
		}
	}
	return all, nil
}

// Trace starts a trace of what XDP and TC forward, give back and drop for the
// filter's Client. The caller runs one at a time.
func (k *Kernel) Trace(filter stats.TraceFilter) (stats.Trace, error) {
	ring, err := ringbuf.NewReader(k.objects.maps["events"])
	if err != nil {
		return nil, fmt.Errorf("read the events of the BPF programs: %w", err)
	}
	ring.SetDeadline(time.Unix(1, 0)) // never wait
	t := &trace{ring: ring, switchboard: k.objects.maps["tracing"], payload: filter.Payload}
	t.Take(nil) // what the last trace left
	t.skipped = 0
	// The filter is whole before it is on.
	want := tracingOf(&filter.FlowFilter)
	for want.On = range uint32(2) {
		if err := t.switchboard.Put(uint32(0), want); err != nil {
			_ = ring.Close()
			return nil, fmt.Errorf("start tracing the BPF programs: %w", err)
		}
	}
	return t, nil
}

func tracingOf(f *stats.FlowFilter) (t bpf.Tracing) {
	address, mask := inet.IPFrom(f.Client.Addr()), inet.Mask(f.Client.Bits(), f.Client.Addr().Is4())
	for i := range t.Mask {
		t.Mask[i] = binary.NativeEndian.Uint32(mask[4*i:])
		t.Address[i] = binary.NativeEndian.Uint32(address[4*i:]) & t.Mask[i]
	}
	if f.Port != 0 {
		t.Port, t.PortMask = f.Port, 0xffff
	}
	return t
}

type trace struct {
	ring        *ringbuf.Reader
	switchboard *ebpf.Map
	payload     bool
	skipped     uint64 // of the programs' count, what has been reported
}

func (t *trace) Take(events []stats.Event) (_ []stats.Event, skipped uint64) {
	var record ringbuf.Record
	// A ring's worth at most, however fast it fills again.
	for left := t.ring.AvailableBytes(); left > 0 && t.ring.ReadInto(&record) == nil; left -= len(record.RawSample) {
		var e bpf.Event
		if _, err := binary.Decode(record.RawSample, binary.NativeEndian, &e); err != nil {
			skipped++
			continue
		}
		events = append(events, t.convert(&e))
	}
	var state bpf.Tracing
	if t.switchboard.Lookup(uint32(0), &state) == nil {
		skipped, t.skipped = skipped+state.Skipped-t.skipped, state.Skipped
	}
	return events, skipped
}

func (t *trace) convert(e *bpf.Event) stats.Event {
	out := stats.Event{
		At: time.Duration(e.AtNs), Hook: [...]string{"xdp", "tc"}[e.Hook&1], Action: stats.Forwarded, Down: e.Down != 0,
		Client: addrPortOf(&e.Client), Listen: addrPortOf(&e.Listen), Backend: addrPortOf(&e.Backend),
		Packets: int(e.Datagrams), Bytes: int(e.Bytes), Size: int(e.Size),
	}
	if out.Drop, out.Detail = e.Outcome.Meaning(); out.Drop != drop.None {
		out.Action = stats.Dropped
	} else if out.Detail != "" {
		out.Action = stats.GivenBack
		return out // the worker's event has the packet
	}
	if t.payload {
		out.Data = slices.Clone(e.Payload[:min(int(e.Captured), len(e.Payload))])
	}
	return out
}

func (t *trace) Stop() {
	// If this fails, the programs fill the ring and then only count.
	_ = errors.Join(t.switchboard.Put(uint32(0), bpf.Tracing{}), t.ring.Close())
}
