package main

import (
	"log/slog"
	"os"
	"runtime/debug"

	"weir/cmd/internal/config"
)

// fitLimits keeps the Go heap within the cgroup's memory, and logs the sizes
// that the node takes under its cgroup's limits.
func fitLimits(cfg *config.Config, log *slog.Logger) {
	if cfg.Limits == (config.Limits{}) {
		return
	}
	w := &cfg.Node.Workers
	sizes := []any{"workers", len(w.CPUs), "max_flows", w.MaxFlows}
	if cpus := cfg.Limits.Quota; cpus > 0 {
		sizes = append(sizes, "cgroup_cpus", cpus)
	}
	if memory := cfg.Limits.Memory; memory > 0 {
		if os.Getenv("GOMEMLIMIT") == "" {
			debug.SetMemoryLimit(cfg.Limits.GoMemory(len(w.CPUs)))
		}
		sizes = append(sizes, "cgroup_memory", memory, "gomemlimit", debug.SetMemoryLimit(-1))
	}
	log.Info("running under cgroup limits", sizes...)
}
