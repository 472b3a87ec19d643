// Package report keeps the benchmark's results, and turns them into tables and
// a chart.
package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Metric names one figure of a sample.
type Metric string

// The metrics. Rate and Throughput are in the unit of their run.
const (
	Rate       Metric = "rate"       // for each CPU-second of the device
	Throughput Metric = "throughput" // for each second
	Busy       Metric = "busy"       // CPU-seconds for each second
	Loss       Metric = "loss"       // from 0 to 1

	// How long a write takes from the load's CPU to the device's, around the window.
	CrossingBefore Metric = "crossing_before_ns"
	CrossingAfter  Metric = "crossing_after_ns"

	P50    Metric = "p50_us"
	P99    Metric = "p99_us"
	P999   Metric = "p999_us"
	Jitter Metric = "jitter_us" // the 99th percentile of the delay, less the least

	DatapathCalls Metric = "datapath_io_calls" // these three for each 100,000 packets
	IOCalls       Metric = "io_calls"
	AllCalls      Metric = "calls"
	EntryShare    Metric = "entry_share" // of CPU time, on the way into the kernel and back

	CyclesPerByte Metric = "cycles_per_byte" // which is GHz·s for each gigabyte
	Trips         Metric = "trips_per_second"
	Interrupts    Metric = "interrupts_per_second"

	Held         Metric = "held" // flows or peers
	Startup      Metric = "startup_seconds"
	HandshakeCPU Metric = "handshake_cpu_seconds" // for one handshake with every peer
	Resident     Metric = "resident_mib"
	PeakResident Metric = "peak_resident_mib"
	Descriptors  Metric = "descriptors"
	Sockets      Metric = "sockets"
	KernelSlab   Metric = "kernel_slab_mib"
	KernelQueued Metric = "kernel_queued_mib"
)

// Sample is what one window measured.
type Sample map[Metric]float64

// Series is the samples of one contestant, one for each round.
type Series struct {
	Contestant string   `json:"contestant"`
	Samples    []Sample `json:"samples"`
}

// Run is one workload. Its contestants took turns, so their nth samples pair up.
type Run struct {
	Workload string    `json:"workload"`
	Unit     string    `json:"unit,omitempty"`
	Baseline string    `json:"baseline,omitempty"` // the contestant that ratios are against
	Targets  []float64 `json:"targets,omitempty"`  // for those ratios
	Series   []Series  `json:"series"`

	Command string `json:"command"`
	Machine string `json:"machine"`
	Date    string `json:"date"`
}

// Results is the latest run of each workload.
type Results []Run

// Find gives the run of a workload, which is empty if there is none.
func (r Results) Find(workload string) Run {
	if i := slices.IndexFunc(r, func(run Run) bool { return run.Workload == workload }); i >= 0 {
		return r[i]
	}
	return Run{}
}

// With is r with run in place of any earlier one of its workload. A run is
// replaced whole, as figures from different runs cannot be compared.
func (r Results) With(run Run) Results {
	rest := slices.DeleteFunc(slices.Clone(r), func(old Run) bool { return old.Workload == run.Workload })
	return append(rest, run)
}

// Of gives the series of a contestant, which is empty if it did not run.
func (r Run) Of(contestant string) Series {
	if i := slices.IndexFunc(r.Series, func(s Series) bool { return s.Contestant == contestant }); i >= 0 {
		return r.Series[i]
	}
	return Series{}
}

// Load reads a results file. One that does not exist is empty.
func Load(path string) (r Results, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		return nil, fmt.Errorf("read results from %s: %w", path, err)
	}
	return r, nil
}

// Save writes a results file.
func (r Results) Save(path string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err == nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path+".new", text, 0o644))
	}
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		return fmt.Errorf("save results to %s: %w", path, err)
	}
	return nil
}
