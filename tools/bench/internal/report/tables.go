package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// The workloads.
const (
	Small          = "small"
	Bulk           = "bulk"
	SmallXDP       = "small-xdp"
	BulkTC         = "bulk-tc"
	TunnelSmall    = "tunnel-small"
	TunnelUp       = "tunnel-up"
	TunnelDown     = "tunnel-down"
	Handshakes     = "handshakes"
	Latency        = "latency"
	Syscalls       = "syscalls"
	TunnelSyscalls = "tunnel-syscalls"
	Flows          = "flows"
	PeersMemory    = "peers-memory"
	PeersRate      = "peers-rate"
	ClaimPeers     = "claim-peers"
	ClaimLatency   = "claim-latency"
	ClaimGSO       = "claim-gso"
	ClaimJitter    = "claim-jitter"
	Sweep          = "sweep"
)

// The contestants that a table looks for by name.
const (
	URing  = "weir"
	Mmsg   = "weir-mmsg"
	SQPoll = "weir-sqpoll"
	NoGSO  = "weir-nogso"
)

// contests are the workloads that set weir beside another program.
var contests = []string{Small, Bulk, SmallXDP, BulkTC, TunnelSmall, TunnelUp, TunnelDown, Handshakes}

// Tables makes every table for which r has results.
func (r Results) Tables() []Table {
	return slices.DeleteFunc([]Table{
		r.rates("rates", contests...), r.placement(), r.latency(), r.syscalls(), r.flows(), r.peers(), r.upgrade(),
		r.rates("peers-rate", PeersRate), r.engineClaims(), r.gsoClaims(), r.sweep(), r.provenance(),
	}, func(t Table) bool { return len(t.Rows) == 0 })
}

func (s Series) median(m Metric) float64 { return s.Spread(m).Median }

func (s Series) busy() string { return fmt.Sprintf("%.0f%%", 100*s.median(Busy)) }

// loss is that of the worst round.
func (s Series) loss() string { return withUnit(100*s.Spread(Loss).Max, "%") }

func verdict(target string, met bool) string {
	if met {
		return target + ": met"
	}
	return target + ": **missed**"
}

func (r Results) rates(name string, workloads ...string) Table {
	t := Table{Name: name, Head: []string{"Workload", "Device", "Per CPU-second", "Busy", "Loss", "Ratio (range)", "Target"}}
	for _, workload := range workloads {
		run := r.Find(workload)
		for _, s := range run.Series {
			var ratio string
			var verdicts []string
			if spread := s.Ratio(run.Of(run.Baseline), Rate); s.Contestant != run.Baseline && !math.IsNaN(spread.Median) {
				ratio = spread.String()
				for _, target := range run.Targets {
					verdicts = append(verdicts, verdict(fmt.Sprint(target), spread.Median >= target))
				}
			}
			t.add(workload, s.Contestant, withUnit(s.median(Rate), " "+run.Unit), s.busy(), s.loss(), ratio, strings.Join(verdicts, "; "))
		}
	}
	return t
}

func (r Results) latency() Table {
	t := Table{Name: "latency", Head: []string{"Device", "Round trips a second", "Loss", "p50, µs", "p99, µs", "p99.9, µs (range)", "Target"}}
	run := r.Find(Latency)
	for _, s := range run.Series {
		var target string
		if rival := min(run.Of(run.Baseline).median(P999), run.Of(Mmsg).median(P999)); s.Contestant == URing && !math.IsNaN(rival) {
			target = verdict("lowest p99.9", s.median(P999) < rival)
		}
		t.add(s.Contestant, whole(s.median(Throughput)), s.loss(), Figure(s.median(P50)), Figure(s.median(P99)), s.Spread(P999).String(), target)
	}
	return t
}

func (r Results) syscalls() Table {
	t := Table{Name: "syscalls", Head: []string{"Workload", "Device", "kpps", "I/O calls, packet threads", "I/O calls, all threads", "All calls", "Target"}}
	for _, run := range []Run{r.Find(Syscalls), r.Find(TunnelSyscalls)} {
		for _, s := range run.Series {
			var target string
			if s.Contestant == SQPoll {
				target = verdict("0 on packet threads", s.median(DatapathCalls) == 0)
			}
			t.add(run.Workload, s.Contestant, Figure(s.median(Throughput)), s.Spread(DatapathCalls).String(),
				Figure(s.median(IOCalls)), Figure(s.median(AllCalls)), target)
		}
	}
	return t
}

func (r Results) flows() Table {
	t := Table{Name: "flows", Head: []string{"Figure", "Measured", "Target"}}
	for _, s := range r.Find(Flows).Series {
		t.add("Flows held", whole(s.median(Held)), verdict("1,000,000", s.median(Held) >= 1_000_000))
		t.addMemory(s, 400)
		t.add("Open descriptors", whole(s.median(Descriptors)), verdict("20,000", s.median(Descriptors) <= 20_000))
		t.add("UDP sockets", whole(s.median(Sockets)), "")
		t.add("Kernel memory, objects", withUnit(s.median(KernelSlab), " MiB"), "")
		t.add("Kernel memory, socket buffers", withUnit(s.median(KernelQueued), " MiB"), "")
	}
	return t
}

func (r Results) peers() Table {
	t := Table{Name: "peers", Head: []string{"Figure", "Measured", "Target"}}
	for _, s := range r.Find(PeersMemory).Series {
		t.add("Peers with live keys", whole(s.median(Held)), "")
		t.add("From start to serving", withUnit(s.median(Startup), " s"), verdict("2 s", s.median(Startup) <= 2))
		t.addMemory(s, 512)
		t.add("Loss", s.loss(), "")
	}
	const rekeySeconds = 120
	for _, s := range r.Find(PeersRate).Series {
		cpu := s.median(HandshakeCPU)
		t.add("CPU to shake hands with "+whole(s.median(Held))+" peers",
			fmt.Sprintf("%s s, or %s%% of a core at a rekey every %d s", Figure(cpu), Figure(100*cpu/rekeySeconds), rekeySeconds), "")
	}
	return t
}

func (t *Table) addMemory(s Series, limit float64) {
	t.add("Process memory", withUnit(s.median(Resident), " MiB"), "")
	t.add("Process memory, peak", withUnit(s.median(PeakResident), " MiB"), verdict(fmt.Sprint(limit, " MiB"), s.median(PeakResident) <= limit))
}

func (r Results) sweep() Table {
	t := Table{Name: "sweep", Head: []string{"Device", "kpps (range)", "Per CPU-second", "Busy", "Loss"}}
	for _, s := range r.Find(Sweep).Series {
		t.add(s.Contestant, s.Spread(Throughput).String(), Figure(s.median(Rate)), s.busy(), s.loss())
	}
	return t
}

func (r Results) provenance() Table {
	t := Table{Name: "runs", Head: []string{"Workloads", "Command", "Machine", "Date"}}
	for _, run := range r {
		origin := []string{"`" + run.Command + "`", run.Machine, run.Date}
		if i := slices.IndexFunc(t.Rows, func(row []string) bool { return slices.Equal(row[1:], origin) }); i >= 0 {
			t.Rows[i][0] += ", " + run.Workload
		} else {
			t.add(append([]string{run.Workload}, origin...)...)
		}
	}
	return t
}
