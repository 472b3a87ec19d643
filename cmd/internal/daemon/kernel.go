package daemon

import (
	"fmt"

	"github.com/vishvananda/netlink"

	"weir/cmd/internal/config"
	"weir/internal/inet"
	"weir/internal/stats"
	"weir/steering"
)

// loadKernel loads the BPF programs and attaches them, as far as the settings
// ask for that and the host allows it.
func (d *daemon) loadKernel(key inet.Key) error {
	s := &d.settings
	if s.Steering == config.SteeringHash {
		return nil
	}
	for _, name := range s.Interfaces {
		if _, err := netlink.LinkByName(name); err != nil {
			return fmt.Errorf("find interface %s: %w; `ip link` lists them", name, err)
		}
	}
	c := steering.Config{Workers: len(s.Workers.CPUs), Buckets: s.Workers.Buckets, Key: key, PinDir: d.PinDir, Log: d.Log}
	if len(s.Interfaces) > 0 {
		c.Offload, c.OffloadFlows = s.Offload, s.OffloadFlows
	}
	if s.CPUMap {
		c.CPUs = s.Workers.CPUs
	}
	k, err := steering.Load(c)
	if err != nil {
		if setting := s.NeedsBPF(); setting != "" {
			return fmt.Errorf("%s needs eBPF: %w", setting, err)
		}
		d.fallBack("eBPF steering", "kernel hashing with hand-offs", err)
		for _, name := range s.Interfaces {
			d.fallBack("eBPF on "+name, "sockets alone", err)
		}
		return nil
	}
	d.kernel = k
	d.undo = append(d.undo, func() {
		if err := k.Close(); err != nil {
			d.Log.Warn("could not unload eBPF", "error", err)
		}
	})
	return d.attach()
}

func (d *daemon) attach() error {
	for _, name := range d.settings.Interfaces {
		if err := d.kernel.Attach(name); err != nil && d.settings.NeedsBPF() != "" {
			return err
		} else if err != nil {
			d.fallBack("eBPF on "+name, "sockets alone", err)
		}
	}
	state, err := d.kernel.Stats()
	for _, f := range state.Fallbacks {
		d.logFallback(f)
	}
	for _, i := range state.Interfaces {
		d.Log.Info("attached", "interface", i.Name, "xdp", i.XDP, "offload", i.Offload, "reason", i.Why)
	}
	return err
}

func (d *daemon) fallBack(feature, using string, cause error) {
	f := stats.Fallback{Feature: feature, Using: using, Cause: cause.Error()}
	d.fallbacks = append(d.fallbacks, f)
	d.logFallback(f)
}

func (d *daemon) logFallback(f stats.Fallback) {
	d.Log.Warn("falling back", "feature", f.Feature, "using", f.Using, "cause", f.Cause)
}

// steering is the mode in use.
func (d *daemon) steering() string {
	if d.kernel == nil {
		return string(config.SteeringHash)
	}
	return string(config.SteeringEBPF)
}

func (d *daemon) offloading() bool { return d.kernel != nil && d.kernel.Offloading() }

func (d *daemon) kernelStats() (stats.Kernel, error) {
	if d.kernel != nil {
		return d.kernel.Stats()
	}
	devices, _ := steering.Devices() // advice only
	return stats.Kernel{Devices: devices}, nil
}
