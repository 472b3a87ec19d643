package top

import (
	"cmp"
	"fmt"
	"slices"

	"weir/cmd/internal/api"
)

const (
	lightLoad = 500 // below it, no imbalance matters
	uneven    = 1.4 // times the mean
)

// verdict says whether the load is even, and if not, whether moving buckets can help.
func verdict(workers []api.Worker, talkers []api.Talker) (words string, trouble bool) {
	var hottest api.Worker
	var sum, enabled float64
	for _, w := range workers {
		if sum += w.LoadPerSecond; !w.Drained {
			enabled++
		}
		if w.LoadPerSecond > hottest.LoadPerSecond {
			hottest = w
		}
	}
	load, mean := hottest.LoadPerSecond, sum/max(enabled, 1)
	switch {
	case load < lightLoad:
		return "The load is light.", false
	case len(workers) == 1:
		return "One worker has all the load.", false
	case load < uneven*mean:
		return "The load is evenly spread.", false
	}
	own := slices.DeleteFunc(slices.Clone(talkers), func(t api.Talker) bool { return t.Worker != hottest.ID })
	if len(own) > 0 {
		t := slices.MaxFunc(own, func(a, b api.Talker) int { return cmp.Compare(a.LoadPerSecond, b.LoadPerSecond) })
		// Alone on its worker, it would still leave the load uneven.
		if share := min(1, t.LoadPerSecond/load); share > 0.75 || t.LoadPerSecond >= uneven*mean {
			return fmt.Sprintf("One huge flow: %s is %.0f%% of worker %d; no move can split it.", talkerName(t), 100*share, hottest.ID), true
		}
	}
	return fmt.Sprintf("Poor spread: worker %d has %.1fx the mean. Try 'weir bucket rebalance'.", hottest.ID, load/mean), true
}

func talkerName(t api.Talker) string {
	if t.PublicKey != "" {
		return cmp.Or(t.Name, t.PublicKey)
	}
	return t.Client.String()
}
