package journal

import (
	"net/netip"
	"testing"
	"time"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

var (
	customer = inet.AddrFrom(netip.MustParseAddrPort("198.51.100.7:4000"))
	selected = stats.FlowFilter{Client: netip.MustParsePrefix("198.51.100.7/32")}
)

func TestAFloodDoesNotEraseACustomer(t *testing.T) {
	now := time.Hour
	j := New(0, &now)
	for range 20 {
		j.Drop(&customer, drop.TooBig, 1)
	}
	j.End(&Ended{Client: customer, At: now, Cause: stats.EndKilled})
	for i := range 1_000_000 {
		now += 10 * time.Microsecond
		stranger := inet.Addr{IP: inet.IPv4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}), Port: 53}
		j.Drop(&stranger, drop.FlowTableFull, 1)
		j.End(&Ended{Client: stranger, At: now, Cause: stats.EndAnswered})
	}
	var h stats.History
	j.Recall(&selected, &h)
	want := stats.ClientDrops{Client: customer.Netip(), Reason: drop.TooBig, Packets: 20, Idle: 10 * time.Second}
	if len(h.Drops) != 1 || h.Drops[0] != want || len(h.Ended) != 1 || h.Ended[0].Cause != stats.EndKilled {
		t.Errorf("recalled %+v, want %+v and one killed flow", h, want)
	}
}

func TestRememberingAllocatesNothing(t *testing.T) {
	now := time.Hour
	j := New(0, &now)
	if n := testing.AllocsPerRun(100, func() {
		j.Drop(&customer, drop.Denied, 1)
		j.End(&Ended{Service: "s", Client: customer, At: now})
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestAFullTapCountsWhatItSkips(t *testing.T) {
	j, tap := New(0, new(time.Duration)), NewTap(stats.TraceFilter{FlowFilter: selected, Payload: true})
	j.SetTap(tap)
	for range tapEvents + 5 {
		j.Emit(&stats.Event{Data: make([]byte, 9000)})
	}
	events, skipped := tap.Take(nil)
	if len(events) != tapEvents || skipped != 5 || len(events[0].Data) != stats.SnapLength {
		t.Errorf("took %d events of %d bytes and skipped %d", len(events), len(events[0].Data), skipped)
	}
}
