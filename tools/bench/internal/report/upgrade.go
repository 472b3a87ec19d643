package report

// Upgrade names the workload that replaces a crowded node's process.
const Upgrade = "upgrade"

// Its own metrics. Startup is the length of the upgrade, and Held the flows after it.
const (
	Longest   Metric = "longest_us"
	HeldPeers Metric = "held_peers"
)

func (r Results) upgrade() Table {
	t := Table{Name: Upgrade, Head: []string{"Peers", "Flows", "Upgrade, s", "Loss", "p50, ms", "p99.9, ms", "Longest wait, ms", "Target"}}
	for _, s := range r.Find(Upgrade).Series {
		longest := s.Spread(Longest).Max / 1e3
		t.add(whole(s.median(HeldPeers)), whole(s.median(Held)), Figure(s.median(Startup)), s.loss(),
			Figure(s.median(P50)/1e3), Figure(s.median(P999)/1e3), Figure(longest), verdict("100 ms", longest <= 100))
	}
	return t
}
