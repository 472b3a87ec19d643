// Package workload has the benchmark's workloads, and runs their contestants
// in turns.
package workload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/remote"
	"weir/tools/bench/internal/report"
)

// Bench is how and where workloads run.
type Bench struct {
	Pairs    int
	Duration time.Duration // of each window
	Window   int           // packets in flight
	Peers    int           // of the largest tunnel workloads

	LoadCPU    int
	DeviceCPUs []int // one worker takes the first; more take the next

	Binaries  map[contestant.Program]string
	NodeKeys  []string
	WeirFlags []string
	Profile   string // a file for perf to record each window into
	Progress  io.Writer

	// Remote, if set, replaces the namespaces with other machines.
	Remote *remote.Site
}

// Workload is traffic and the contestants that are given it.
type Workload struct {
	Name        string
	Contestants []contestant.Spec // the first of several is the baseline
	Extra       bool              // too slow for the default run
	Remote      bool              // can run across machines

	unit    unit
	targets []float64
	rounds  int // if not the number of pairs
	// open readies a contestant. It leaves what must be closed with the trial,
	// whether or not it fails.
	open func(context.Context, *trial) (sampler, error)
}

// sampler measures one window.
type sampler func(context.Context) (report.Sample, error)

// unit is what a rate is given in.
type unit struct {
	name string
	each float64 // of the things that the far end counts
}

// Run measures the chosen contestants of w. All are started first, each in a
// network of its own, and then they take turns.
func (b *Bench) Run(ctx context.Context, w Workload, chosen []contestant.Spec) (report.Run, error) {
	run := report.Run{Workload: w.Name, Unit: w.unit.name, Baseline: w.Contestants[0].Name, Targets: w.targets}
	var (
		trials   []*trial
		samplers []sampler
	)
	for _, spec := range chosen {
		t := &trial{Bench: b, spec: spec, unit: w.unit}
		defer t.close()
		sample, err := w.open(ctx, t)
		if err != nil {
			return run, t.explain(ctx, err)
		}
		trials, samplers = append(trials, t), append(samplers, sample)
		run.Series = append(run.Series, report.Series{Contestant: spec.Name})
	}
	rounds := b.Pairs
	if w.rounds > 0 {
		rounds = min(rounds, w.rounds)
	}
	for round := range rounds {
		for i, t := range trials {
			if err := ctx.Err(); err != nil {
				return run, err
			}
			check := b.watchIdle(slices.Delete(slices.Clone(trials), i, i+1))
			sample, err := b.placed(ctx, w, samplers[i])
			check()
			if err != nil {
				return run, t.explain(ctx, err)
			}
			run.Series[i].Samples = append(run.Series[i].Samples, sample)
			fmt.Fprintf(b.Progress, "%s %d/%d %-14s%s\n", w.Name, round+1, rounds, t.spec.Name, summary(sample, w.unit))
			if sample[report.Loss] > 0 && t.device != nil && t.spec.Program == contestant.Weir {
				fmt.Fprintln(b.Progress, " ", t.drops(ctx))
			}
		}
	}
	return run, nil
}

// placed takes a sample. Where there is a ratio to meet, it also notes how far
// the device's CPU was from the load's.
func (b *Bench) placed(ctx context.Context, w Workload, take sampler) (report.Sample, error) {
	if w.targets == nil || b.Remote != nil || b.LoadCPU == b.DeviceCPUs[0] {
		return take(ctx)
	}
	before, err1 := meter.Crossing(b.LoadCPU, b.DeviceCPUs[0])
	sample, err2 := take(ctx)
	after, err3 := meter.Crossing(b.LoadCPU, b.DeviceCPUs[0])
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	sample[report.CrossingBefore], sample[report.CrossingAfter] = float64(before.Nanoseconds()), float64(after.Nanoseconds())
	return sample, nil
}

// watchIdle returns a function that warns of any contestant that has used much
// CPU since, though it was not its turn. That disturbs the one whose turn it was.
func (b *Bench) watchIdle(idle []*trial) func() {
	began, before := time.Now(), make([]time.Duration, len(idle))
	for i, t := range idle {
		before[i] = t.ownTime()
	}
	return func() {
		for i, t := range idle {
			if share := (t.ownTime() - before[i]).Seconds() / time.Since(began).Seconds(); share > 0.2 {
				fmt.Fprintf(b.Progress, "warning: %s used %.0f%% of a CPU out of turn\n", t.spec.Name, 100*share)
			}
		}
	}
}

func summary(s report.Sample, u unit) (text string) {
	if rate, ok := s[report.Rate]; ok {
		text = fmt.Sprintf(" %s %s per CPU-second, %.0f%% busy,", report.Figure(rate), u.name, 100*s[report.Busy])
	}
	if tail, ok := s[report.P999]; ok {
		text = fmt.Sprintf(" p50 %s µs, p99.9 %s µs,", report.Figure(s[report.P50]), report.Figure(tail))
	}
	return fmt.Sprintf("%s %s%% lost", text, report.Figure(100*s[report.Loss]))
}

// cpus is the device's n CPUs. Where it has too few it shares the load's.
func (b *Bench) cpus(n int) []int {
	all := b.DeviceCPUs
	if !slices.Contains(all, b.LoadCPU) {
		all = append(slices.Clone(all), b.LoadCPU)
	}
	return all[:min(max(n, 1), len(all))]
}
