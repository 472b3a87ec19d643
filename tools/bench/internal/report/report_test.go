package report

import (
	"encoding/xml"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func series(name string, m Metric, values ...float64) Series {
	s := Series{Contestant: name}
	for _, v := range values {
		s.Samples = append(s.Samples, Sample{m: v, Busy: 0.99, Loss: 0, CrossingBefore: 50, CrossingAfter: 50})
	}
	return s
}

func contest() Run {
	return Run{
		Workload: Small, Unit: "kpps", Baseline: "nginx", Targets: []float64{1.6, 2.5}, Machine: "A <&> B",
		Series: []Series{series("nginx", Rate, 100, 50, 200), series(URing, Rate, 150, 150, 400)},
	}
}

func TestSpread(t *testing.T) {
	if got, want := SpreadOf([]float64{9, 1, 5}), (Spread{5, 1, 9}); got != want {
		t.Errorf("odd count: got %v, want %v", got, want)
	}
	if got, want := SpreadOf([]float64{9, 1, 5, 2}), (Spread{3.5, 1, 9}); got != want {
		t.Errorf("even count: got %v, want %v", got, want)
	}
	if got := SpreadOf(nil).String(); got != absent {
		t.Errorf("no values: got %q", got)
	}
}

func TestRatioIsTakenInPairs(t *testing.T) {
	run := contest() // the ratio of its medians is 1.5
	if got, want := run.Of(URing).Ratio(run.Of("nginx"), Rate), (Spread{2, 1.5, 3}); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := run.Of(URing).Ratio(run.Of("no one"), Rate); !math.IsNaN(got.Median) {
		t.Errorf("against no one: got %v", got)
	}
}

func TestPercentile(t *testing.T) {
	values := make([]float64, 2000)
	for i := range values {
		values[i] = float64(i + 1)
	}
	for permille, want := range map[int]float64{0: 1, 500: 1000, 990: 1980, 999: 1998, 1000: 2000} {
		if got := Percentile(values, permille); got != want {
			t.Errorf("%d‰: got %v, want %v", permille, got, want)
		}
	}
	if got := Percentile(values[:10], 999); got != 10 {
		t.Errorf("999‰ of ten values: got %v, want the highest", got)
	}
}

func TestFigure(t *testing.T) {
	for v, want := range map[float64]string{
		0: "0", 0.00042: "0.00042", 0.7: "0.70", 0.999: "1.00", 1.594: "1.59", 9.999: "10.0", 99.96: "100", 1234567.8: "1,234,568", -123456: "-123,456",
	} {
		if got := Figure(v); got != want {
			t.Errorf("Figure(%v) = %q, want %q", v, got, want)
		}
	}
}

func TestRatesTable(t *testing.T) {
	const want = `| Workload | Device | Per CPU-second | Busy | Loss | Ratio (range)    | Target                    |
|----------|--------|----------------|------|------|------------------|---------------------------|
| small    | nginx  | 100 kpps       | 99%  | 0%   |                  |                           |
| small    | weir   | 150 kpps       | 99%  | 0%   | 2.00 (1.50–3.00) | 1.6: met; 2.5: **missed** |
`
	if got := (Results{contest()}).Tables()[0].String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestPairsAreDividedByPlacement(t *testing.T) {
	run := Run{Workload: Small, Baseline: "nginx", Series: []Series{{Contestant: "nginx"}, {Contestant: URing}}}
	for _, pair := range []struct{ first, last, rate float64 }{{50, 60, 4}, {200, 210, 2}, {50, 200, 9}, {60, 50, 6}, {0, 0, 9}} {
		run.Series[0].Samples = append(run.Series[0].Samples, Sample{Rate: 1, CrossingBefore: pair.first, CrossingAfter: pair.first})
		run.Series[1].Samples = append(run.Series[1].Samples, Sample{Rate: pair.rate, CrossingBefore: pair.first, CrossingAfter: pair.last})
	}
	want := [][]string{{Small, "near", "55", "2", "5.00 (4.00–6.00)"}, {Small, "far", "200", "1", "2.00"}}
	if got := (Results{run}).placement().Rows; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRewrite(t *testing.T) {
	const doc = "before\n<!-- bench:a -->\nold\n<!-- /bench:a -->\nbetween\n<!-- bench:b -->\nkept\n<!-- /bench:b -->\n"
	tables := []Table{{Name: "a", Head: []string{"x"}, Rows: [][]string{{"|"}}}}
	want := strings.Replace(doc, "old\n", "| x  |\n|----|\n| \\| |\n\n", 1)
	for _, input := range []string{doc, want} {
		if got, err := Rewrite(input, tables); got != want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	for _, broken := range []string{"", "<!-- bench:a -->", "<!-- /bench:a --><!-- bench:a -->"} {
		if _, err := Rewrite(broken, tables); err == nil {
			t.Errorf("no error for %q", broken)
		}
	}
}

func TestTheDocsHaveMarkersForEveryTable(t *testing.T) {
	var results Results
	for _, name := range []string{Small, Latency, Syscalls, Flows, PeersMemory, PeersRate, ClaimPeers, ClaimGSO, Sweep, Upgrade} {
		run := contest()
		run.Workload = name
		results = results.With(run)
	}
	doc, err := os.ReadFile("../../../../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	tables := results.Tables()
	if markers := strings.Count(string(doc), "<!-- bench:"); markers != len(tables) {
		t.Errorf("%d markers for %d tables", markers, len(tables))
	}
	if _, err := Rewrite(string(doc), tables); err != nil {
		t.Error(err)
	}
}

func TestPartialRunsMerge(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "results.json")
	bulk := Run{Workload: Bulk, Series: []Series{series("nginx", Rate, 1)}}
	for _, run := range []Run{{Workload: Small, Command: "old"}, bulk, contest()} {
		saved, err := Load(path)
		if err == nil {
			err = saved.With(run).Save(path)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	got, err := Load(path)
	if want := (Results{bulk, contest()}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestChart(t *testing.T) {
	var svg struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal([]byte(Results{contest()}.Chart()), &svg); err != nil {
		t.Fatal(err)
	}
	if got, want := strings.Join(svg.Texts, ";"), "small;against nginx;2.00×;150 kpps;A <&> B"; !strings.HasSuffix(got, want) {
		t.Errorf("got %q, want it to end in %q", got, want)
	}
	if got := (Results{}).Chart(); got != "" {
		t.Errorf("a chart of nothing: %q", got)
	}
}
