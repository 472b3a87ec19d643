package datapath_test

import (
	"net/netip"
	"testing"
	"time"

	"weir/datapath"
	"weir/internal/handover"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

// upgrade hands the node to another in this process.
func (r *rig) upgrade(services ...datapath.Service) {
	ours, fd, err := handover.Pair()
	r.must(err)
	defer ours.Close()
	theirs, err := handover.Open(fd)
	r.must(err)
	defer theirs.Close()
	ours.Timeout, theirs.Timeout = 20*time.Second, 20*time.Second
	old, given := r.node, make(chan error, 1)
	go func() {
		given <- old.HandOver(ours, datapath.Successor{Confirm: func() error { return nil }, Stop: ours.Close})
	}()
	r.config.Predecessor = theirs
	r.start(services...)
	r.must(r.node.TakeOver(func() error { return nil }))
	r.must(<-given)
	r.node.Commit()
}

// totals has the counters that must never fall.
func totals(s stats.Node) map[string]uint64 {
	all := map[string]uint64{"originated": uint64(s.Tunnels.Originated)}
	for _, w := range s.Workers {
		all["in"] += w.In.Packets
		all["out"] += w.Out.Packets
		all["busy"] += uint64(w.Busy)
		for _, packets := range w.Latency.Packets {
			all["timed"] += packets
		}
	}
	return all
}

func TestNoCounterFallsInAnUpgrade(t *testing.T) {
	labtest.NeedTUN(t)
	r := newRig(t, spec.EngineMmsg, false)
	// The old node closes no listener, as its process would end.
	at := netip.MustParseAddrPort("127.0.0.1:5099")
	service, f := r.service("echo", at), r.flow(0, at)
	r.start(service)
	for range 200 {
		r.exchange(1, f)
	}
	// A tunnel that has sent an initiation, and is gone again.
	r.must(r.node.AddTunnel("wg0", 1420, spec.TunnelChange{
		PrivateKey: &spec.Key{1: 1},
		Peers:      []spec.PeerChange{{PublicKey: spec.Key{9}, Endpoint: addrOf(r.listen("127.0.0.4:0")), Keepalive: new(uint16(25))}},
	}))
	labtest.Eventually(t, "an initiation", func() bool { return r.node.Stats().Tunnels.Originated > 0 })
	r.must(r.node.RemoveTunnel("wg0"))

	before := totals(r.node.Stats())
	r.upgrade(service)
	for name, now := range totals(r.node.Stats()) {
		if now < before[name] {
			t.Errorf("%s fell from %d to %d", name, before[name], now)
		}
	}
	r.exchange(8, f)
}
