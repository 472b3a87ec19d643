package daemon

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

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
	c := steering.Config{Workers: len(s.Workers.CPUs), Buckets: s.Workers.Buckets, Key: key, PinDir: d.PinDir, Log: d.Log}
	if len(s.Interfaces) > 0 {
		c.Offload, c.OffloadFlows = s.Offload, s.OffloadFlows
	}
	if s.CPUMap {
		c.CPUs = s.Workers.CPUs
	}
	if d.From != nil {
		return d.inheritKernel(c)
	}
	for _, name := range s.Interfaces {
		if _, err := netlink.LinkByName(name); err != nil {
			return fmt.Errorf("find interface %s: %w; `ip link` lists them", name, err)
		}
	}
	// Load replaces the pins it finds, and daemons that differ only in
	// --run-dir have the same directory for them.
	if release, err := holdDir(c.PinDir); err == nil {
		release()
	} else if errors.Is(err, unix.EWOULDBLOCK) {
		d.fallBack("pinned maps", "unpinned maps", fmt.Errorf("another daemon has its pins in %s; choose another --instance or --pin-dir", c.PinDir))
		c.PinDir = ""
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
	if release, err := holdDir(c.PinDir); err == nil {
		d.undo = append(d.undo, release)
	}
	d.undo = append(d.undo, d.closeKernel)
	return d.attach()
}

func (d *daemon) closeKernel() {
	if err := d.kernel.Close(); err != nil {
		d.Log.Warn("could not unload eBPF", "error", err)
	}
}

// holdDir locks a directory until release is called or the process ends.
func holdDir(path string) (release func(), err error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return func() { unix.Close(fd) }, nil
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
