package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/meter"
)

const buildDir = "build/bench"

// runLocal measures in namespaces. It builds the contestants and then runs
// itself again in isolation, so that it meets no other daemon's sockets or pins.
func runLocal(ctx context.Context, args []string) error {
	var (
		o           options
		b           = &o.bench
		flags       = flag.NewFlagSet("bench [sink|device|load]", flag.ContinueOnError)
		weir, pprof string
		docs        bool
		plan        []entry
	)
	o.register(flags, buildDir+"/results.json", 256) // the size of a veth's ring
	b.DeviceCPUs = []int{1}
	flags.Func("device-cpus", "the device's `CPUs`, of which one worker takes the first (default 1)", cpuList(&b.DeviceCPUs))
	flags.IntVar(&b.Peers, "peers", b.Peers, "peers in the largest workloads; tunnel-small has a tenth")
	flags.StringVar(&weir, "weir", "", "measure this `binary`, and do not build weir")
	flags.Func("node", "a further `line` for weir's [node]; may repeat", appendTo(&b.NodeKeys))
	flags.StringVar(&b.Profile, "perf", "", "record the device's CPU during the window into this `file`; implies -quick")
	flags.StringVar(&pprof, "pprof", "", "have weir write a CPU profile of its whole life to this `file`; implies -quick")
	flags.BoolVar(&docs, "write-docs", false, "rewrite the tables of "+docsFile+" and its chart from the results file")
	err := parse(flags, args, func() (err error) {
		profiling := b.Profile != "" || pprof != ""
		o.quick = o.quick || profiling
		if plan, err = o.plan(); err == nil && profiling && len(plan) != 1 {
			return errors.New("-perf and -pprof take exactly one workload")
		}
		return errors.Join(err, o.check())
	})
	if err != nil {
		return err
	}
	if pprof != "" {
		b.WeirFlags = []string{"--cpu-profile", pprof}
	}
	if netlab.Isolated() {
		if b.Binaries, err = binaries(ctx, plan, weir, false); err != nil {
			return err
		}
		if err := furnish(); err != nil {
			return err
		}
		return o.measure(ctx, plan, meter.Machine())
	}
	if len(plan) > 0 {
		if os.Geteuid() != 0 {
			return errors.New("measuring takes root, for eBPF and to pin kernel threads")
		}
		if _, err := binaries(ctx, plan, weir, true); err != nil {
			return err
		}
		err = isolated(ctx, args)
	}
	if docs && ctx.Err() == nil {
		if err := writeDocs(o.results); err != nil {
			return err
		}
	}
	return err
}

func furnish() error {
	if err := netlab.Furnish(); err != nil {
		return err
	}
	// Only the workloads that count system calls need this, and they say so.
	_ = unix.Mount("tracefs", "/sys/kernel/tracing", "tracefs", 0, "")
	return nil
}

func isolated(ctx context.Context, args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	p, err := netlab.StartIsolated(func() *exec.Cmd {
		cmd := exec.Command(self, args...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		return cmd
	})
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { p.Signal(syscall.SIGTERM) })()
	if p.Wait() != nil {
		return errReported
	}
	return nil
}

// binaries finds the programs of a plan, and with build, builds ours. Debian's
// wireguard-go has no offloads, so that one is built too.
func binaries(ctx context.Context, plan []entry, weir string, build bool) (map[contestant.Program]string, error) {
	found := map[contestant.Program]string{contestant.Nginx: findNginx()}
	packages := map[contestant.Program]string{contestant.Weir: "./cmd/weir", contestant.WireGuardGo: "golang.zx2c4.com/wireguard"}
	if weir != "" {
		found[contestant.Weir] = weir
	}
	for _, e := range plan {
		for _, c := range e.chosen {
			programs := []contestant.Program{c.Program}
			if c.Peers > 0 {
				programs = append(programs, contestant.WireGuardGo) // which is also a client
			}
			for _, program := range programs {
				if found[program] != "" {
					continue
				}
				found[program] = filepath.Join(buildDir, string(program))
				if !build {
					continue
				}
				cmd := exec.CommandContext(ctx, "go", "build", "-o", found[program], packages[program])
				cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0")
				if output, err := cmd.CombinedOutput(); err != nil {
					return nil, fmt.Errorf("build %s: %w\n%s", program, err, output)
				}
			}
		}
	}
	return found, nil
}

func findNginx() string {
	if path, err := exec.LookPath("nginx"); err == nil {
		return path
	}
	return "/usr/sbin/nginx"
}
