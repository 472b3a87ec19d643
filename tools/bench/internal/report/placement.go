package report

import (
	"fmt"
	"slices"
)

// nearNanoseconds lies between the crossing of cores that share their last
// cache, 30 to 90 ns, and that of cores that do not.
const nearNanoseconds = 120

// placement divides the pairs of each contest by how far apart the load's and
// the device's CPUs were. A pair during which they moved is in neither half.
func (r Results) placement() Table {
	t := Table{Name: "placement", Head: []string{"Workload", "CPUs", "Crossing, ns", "Pairs", "Ratio (range)"}}
	for _, workload := range contests {
		run := r.Find(workload)
		base, weir := run.Of(run.Baseline).Samples, run.Of(URing).Samples
		var near, far [2]Series
		for i := range min(len(base), len(weir)) {
			crossings := []float64{base[i][CrossingBefore], base[i][CrossingAfter], weir[i][CrossingBefore], weir[i][CrossingAfter]}
			half := &far
			switch least, most := slices.Min(crossings), slices.Max(crossings); {
			case least == 0, least < nearNanoseconds && most >= nearNanoseconds:
				continue
			case most < nearNanoseconds:
				half = &near
			}
			half[0].Samples, half[1].Samples = append(half[0].Samples, base[i]), append(half[1].Samples, weir[i])
		}
		t.addPlacement(workload, "near", near[0], near[1])
		t.addPlacement(workload, "far", far[0], far[1])
	}
	return t
}

func (t *Table) addPlacement(workload, where string, base, weir Series) {
	if pairs := len(weir.Samples); pairs > 0 {
		t.add(workload, where, whole(weir.median(CrossingBefore)), fmt.Sprint(pairs), weir.Ratio(base, Rate).String())
	}
}
