package daemon

import (
	"slices"
	"testing"

	"weir/internal/stats"
)

func TestASampleOfAMillionFlowsIsSmallAndHasTheHottest(t *testing.T) {
	plan := make([]stats.PlanBucket, 1024)
	for id := range plan {
		plan[id].Flows, plan[id].Rate = 1000, float64(id)
	}
	chosen := chooseBuckets(plan, []int{7, 7})
	if len(chosen) != sampleTalkers/1000 || !slices.Equal(chosen[:2], []int{1023, 7}) || !slices.Contains(chosen, 1020) {
		t.Errorf("chose %v, want 16 buckets with 7 and the hottest", chosen)
	}
}
