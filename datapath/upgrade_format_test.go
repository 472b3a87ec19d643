package datapath

import (
	"testing"

	"weir/internal/drop"
	"weir/internal/stats"
)

func TestHandshakesLeftInThePoolAreCountedAsDropped(t *testing.T) {
	var none drop.Counts
	c := counterState{Workers: []workerState{
		{Drops: none.Named(), Tunnels: stats.TunnelCounts{Staged: -2}},
		{Drops: none.Named(), Tunnels: stats.TunnelCounts{Staged: 5}},
	}}
	c.abandonStaged()
	if a, b := c.Workers[0], c.Workers[1]; a.Drops["handshake_queue_full"] != 3 || a.Tunnels.Staged != 0 || b.Tunnels.Staged != 0 {
		t.Errorf("got %+v, want 3 dropped and none staged", c)
	}
}
