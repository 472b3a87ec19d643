package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"weir/internal/spec"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/workload"
	"weir/tools/internal/swarm"
)

// options are the flags of whoever makes the load.
type options struct {
	bench                  workload.Bench
	workloads, contestants string
	engine                 string
	quick                  bool
	results                string
}

func (o *options) register(flags *flag.FlagSet, results string, window int) {
	b := &o.bench
	b.Progress, b.Peers = os.Stderr, 100_000
	flags.StringVar(&o.workloads, "workloads", "default", "workloads, with commas; or default, extra, all or none")
	flags.StringVar(&o.contestants, "contestants", "", "only these contestants, with commas")
	flags.StringVar(&o.engine, "engine", string(spec.EngineURing), "the engine of the contestant \"weir\"")
	flags.BoolVar(&o.quick, "quick", false, "one window of one contestant, which is not saved")
	flags.StringVar(&o.results, "results", results, "the `file` that results are merged into")
	flags.IntVar(&b.Pairs, "pairs", 5, "windows for each contestant")
	flags.DurationVar(&b.Duration, "duration", 1500*time.Millisecond, "the length of a window")
	flags.IntVar(&b.Window, "in-flight", window, "the most packets in flight")
	flags.IntVar(&b.LoadCPU, "load-cpu", 0, "the CPU of the load")
}

// parse reads flags, and then has check look at them.
func parse(flags *flag.FlagSet, args []string, check func() error) error {
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return err
	} else if err != nil {
		return errUsage
	}
	err := check()
	if flags.NArg() > 0 {
		err = fmt.Errorf("%q is neither a flag nor one of the roles sink, device and load", flags.Arg(0))
	}
	return usage(err)
}

func usage(err error) error {
	if err == nil {
		return nil
	}
	fmt.Fprintln(os.Stderr, "bench:", err)
	return errUsage
}

func (o *options) check() error {
	b := &o.bench
	if o.quick {
		b.Pairs = 1
	}
	switch {
	case b.Pairs < 1 || b.Window < 1:
		return errors.New("-pairs and -in-flight must be at least 1")
	case b.Duration < 10*time.Millisecond || b.Duration > time.Minute:
		return errors.New("-duration must be from 10ms to 1m")
	case b.Peers < 1 || b.Peers > min(swarm.MaxPeers, spec.MaxPeers):
		return fmt.Errorf("-peers must be from 1 to %d", min(swarm.MaxPeers, spec.MaxPeers))
	}
	return nil
}

// entry is a workload and those of its contestants that are to run.
type entry struct {
	workload.Workload
	chosen []contestant.Spec
}

// plan picks the workloads and contestants that the flags ask for.
func (o *options) plan() (plan []entry, err error) {
	all := slices.DeleteFunc(o.bench.Workloads(spec.Engine(o.engine)), func(w workload.Workload) bool {
		return o.bench.Remote != nil && !w.Remote
	})
	wanted, known := strings.Split(o.workloads, ","), []string{"default", "extra", "all", "none"}
	var contestants []string
	for _, w := range all {
		known = append(known, w.Name)
		group := "default"
		if w.Extra {
			group = "extra"
		}
		if !slices.ContainsFunc(wanted, func(name string) bool { return name == w.Name || name == group || name == "all" }) {
			continue
		}
		for _, c := range w.Contestants {
			contestants = append(contestants, c.Name)
		}
		if chosen := o.choose(w.Contestants); len(chosen) > 0 {
			plan = append(plan, entry{w, chosen})
		}
	}
	if err := among("workload", o.workloads, known); err != nil || o.contestants == "" {
		return plan, err
	}
	slices.Sort(contestants)
	return plan, among("contestant", o.contestants, slices.Compact(contestants))
}

func (o *options) choose(all []contestant.Spec) []contestant.Spec {
	chosen := slices.DeleteFunc(slices.Clone(all), func(c contestant.Spec) bool {
		return o.contestants != "" && !slices.Contains(strings.Split(o.contestants, ","), c.Name)
	})
	if o.quick {
		return chosen[max(len(chosen)-1, 0):]
	}
	return chosen
}

func among(what, list string, known []string) error {
	for name := range strings.SplitSeq(list, ",") {
		if !slices.Contains(known, name) {
			return fmt.Errorf("there is no %s %q here; choose from %s", what, name, strings.Join(known, ", "))
		}
	}
	return nil
}

// cpuList reads a flag such as 1,4-7 into cpus.
func cpuList(cpus *[]int) func(string) error {
	return func(text string) error {
		*cpus = nil
		for part := range strings.SplitSeq(text, ",") {
			from, to, ranged := strings.Cut(part, "-")
			if !ranged {
				to = from
			}
			first, err1 := strconv.ParseUint(from, 10, 10)
			last, err2 := strconv.ParseUint(to, 10, 10)
			if err1 != nil || err2 != nil || first > last {
				return errors.New("want CPUs below 1024, such as 1,4-7")
			}
			for cpu := int(first); cpu <= int(last); cpu++ {
				if !slices.Contains(*cpus, cpu) {
					*cpus = append(*cpus, cpu)
				}
			}
		}
		return nil
	}
}

// appendTo reads a flag that may repeat.
func appendTo(list *[]string) func(string) error {
	return func(value string) error {
		*list = append(*list, value)
		return nil
	}
}
