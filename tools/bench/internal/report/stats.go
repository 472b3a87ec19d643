package report

import (
	"math"
	"slices"
	"strconv"
)

// Spread sums up some values. With none, every field is NaN.
type Spread struct{ Median, Min, Max float64 }

// SpreadOf sums up values.
func SpreadOf(values []float64) Spread {
	n := len(values)
	if n == 0 {
		return Spread{math.NaN(), math.NaN(), math.NaN()}
	}
	sorted := slices.Sorted(slices.Values(values))
	return Spread{Median: (sorted[(n-1)/2] + sorted[n/2]) / 2, Min: sorted[0], Max: sorted[n-1]}
}

// Percentile is the least of the sorted values that permille thousandths of
// them do not exceed. There must be one.
func Percentile(sorted []float64, permille int) float64 {
	rank := (len(sorted)*permille + 999) / 1000
	return sorted[max(rank, 1)-1]
}

// Spread sums up one metric, over the samples that have it.
func (s Series) Spread(m Metric) Spread {
	var values []float64
	for _, sample := range s.Samples {
		if v, ok := sample[m]; ok {
			values = append(values, v)
		}
	}
	return SpreadOf(values)
}

// Ratio sums up the ratios of s to base, round by round. The machine's speed
// drifts, and that cancels in each pair but not in a ratio of medians.
func (s Series) Ratio(base Series, m Metric) Spread {
	var ratios []float64
	for i := range min(len(s.Samples), len(base.Samples)) {
		if under := base.Samples[i][m]; under > 0 {
			ratios = append(ratios, s.Samples[i][m]/under)
		}
	}
	return SpreadOf(ratios)
}

const absent = "–"

// Figure writes v with three significant digits, or whole if it has more.
func Figure(v float64) string {
	switch {
	case math.IsNaN(v):
		return absent
	case v == 0:
		return "0"
	case math.Abs(v) < 0.995:
		return strconv.FormatFloat(v, 'f', 1-int(math.Floor(math.Log10(math.Abs(v)))), 64)
	case math.Abs(v) < 9.995:
		return strconv.FormatFloat(v, 'f', 2, 64)
	case math.Abs(v) < 99.95:
		return strconv.FormatFloat(v, 'f', 1, 64)
	}
	return whole(v)
}

func whole(v float64) string {
	if math.IsNaN(v) {
		return absent
	}
	text := strconv.FormatFloat(v, 'f', 0, 64)
	for i := len(text) - 3; i > 0 && text[i-1] != '-'; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// withUnit writes a figure and its unit.
func withUnit(v float64, unit string) string {
	if math.IsNaN(v) {
		return absent
	}
	return Figure(v) + unit
}

func (s Spread) String() string {
	if math.IsNaN(s.Median) || s.Min == s.Max {
		return Figure(s.Median)
	}
	return Figure(s.Median) + " (" + Figure(s.Min) + "–" + Figure(s.Max) + ")"
}
