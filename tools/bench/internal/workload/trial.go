package workload

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"weir/internal/netlab"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/rig"
	"weir/tools/bench/internal/sink"
)

// warmUp comes before every window, for the caches and the scheduler to settle.
const warmUp = 200 * time.Millisecond

// trial is one contestant in its network, for the length of a workload.
type trial struct {
	*Bench
	spec contestant.Spec
	unit unit

	rig     *rig.Rig
	device  *contestant.Running
	cpuTime func() (time.Duration, error) // that the device has used
	shared  bool                          // the device uses the load's CPU too
	closers []func()
}

func (t *trial) onClose(f func()) { t.closers = append(t.closers, f) }

func (t *trial) close() {
	for _, f := range slices.Backward(t.closers) {
		f()
	}
}

// explain adds what the contestant has to say to an error.
func (t *trial) explain(ctx context.Context, err error) error {
	if t.device == nil || ctx.Err() != nil {
		return fmt.Errorf("%s: %w", t.spec.Name, err)
	}
	var drops string
	if t.spec.Program == contestant.Weir {
		drops = t.drops(ctx)
	}
	return fmt.Errorf("%s: %w\n%s%s", t.spec.Name, err, t.device.Log(), drops)
}

func (t *trial) drops(ctx context.Context) string {
	status, err := t.device.Status(ctx)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint("weir's drops so far: ", status.Drops)
}

// start builds the network and starts the device in it, on so many CPUs.
func (t *trial) start(cpus int, launch func(contestant.Host) (*contestant.Running, error)) (err error) {
	if t.rig, err = rig.New(); err != nil {
		return err
	}
	t.onClose(t.rig.Close)
	allowed := t.cpus(max(cpus, t.spec.Workers))
	t.shared = slices.Contains(allowed, t.LoadCPU)
	t.device, err = launch(contestant.Host{
		NS: t.rig.Device, Binaries: t.Binaries, CPUs: allowed,
		Interfaces: []string{t.rig.Uplink, rig.Link}, NodeKeys: t.NodeKeys, WeirFlags: t.WeirFlags,
	})
	if err != nil {
		return err
	}
	t.onClose(t.device.Close)
	kernel, err := t.rig.PinReceive(t.DeviceCPUs[0])
	pids := append(meter.Family(t.device.PID()), kernel...)
	t.cpuTime = func() (time.Duration, error) { return meter.CPUTime(pids...) }
	return err
}

func (t *trial) sink(ns *netlab.NS, mode sink.Mode) (*sink.Sink, error) {
	s, err := rig.Sink(ns, mode)
	if err == nil {
		t.onClose(s.Close)
	}
	return s, err
}

func (t *trial) wire(clients *netlab.NS, path load.Path) (w *load.Wire, err error) {
	err = clients.Do(func() (err error) {
		w, err = load.OpenWire(path.Interface)
		return err
	})
	if err == nil {
		t.onClose(w.Close)
	}
	return w, err
}

func (t *trial) loop(source load.Source, delivered func() uint64) load.Loop {
	l := load.Loop{Source: source, Delivered: delivered, Window: t.Window, Shared: t.shared}
	if _, ok := source.(*load.Trains); ok {
		// A veth frees the slots of its ring in batches. A packet socket is told
		// when the ring is full, but the rest of a train is lost in silence.
		const unfreed = 32
		l.Window -= unfreed
	}
	return l
}

// ownTime is the CPU time of a local contestant's first process, and else 0.
func (t *trial) ownTime() time.Duration {
	if t.device == nil {
		return 0
	}
	used, _ := meter.CPUTime(t.device.PID()) // one that has ended fails its next window
	return used
}

// driver makes traffic for a time.
type driver func(time.Duration) (load.Tally, error)

// A probe starts to observe a window. What it returns adds its findings to the
// window's sample.
type probe func() (finish func(report.Sample, window) error, err error)

// window is the raw outcome of a measurement.
type window struct {
	load.Tally
	wall, cpu time.Duration
}

// onLoadCPU runs f with this whole process on the load's CPU, so that not even
// its garbage collector takes the device's. Across machines only f is pinned,
// as it would starve the thread that follows the sink's count.
func (t *trial) onLoadCPU(f func() error) error {
	runtime.GC()
	if t.Remote != nil {
		done := make(chan error)
		go func() {
			runtime.LockOSThread() // for good: the pinned thread ends with f
			err := netlab.OnCPUs(t.LoadCPU)()
			if err == nil {
				err = f()
			}
			done <- err
		}()
		return <-done
	}
	if err := meter.Pin(os.Getpid(), t.LoadCPU); err != nil {
		return err
	}
	return errors.Join(f(), meter.Pin(os.Getpid(), t.cpus(len(t.DeviceCPUs)+1)...))
}

// measure warms the device up and measures one window.
func (t *trial) measure(drive driver, probes ...probe) (sample report.Sample, err error) {
	err = t.onLoadCPU(func() (err error) {
		if t.Profile != "" {
			profile, failure := meter.StartProfile(t.Profile, t.cpus(t.spec.Workers))
			if failure != nil {
				return failure
			}
			defer func() { err = errors.Join(err, profile.Stop()) }()
			if err := profile.Ready(); err != nil {
				return err
			}
			probes = append(probes, func() (func(report.Sample, window) error, error) {
				return func(report.Sample, window) error { return nil }, profile.Enable()
			})
		}
		if _, err := drive(warmUp); err != nil {
			return err
		}
		sample, err = t.observe(drive, probes)
		return err
	})
	return sample, err
}

func (t *trial) observe(drive driver, probes []probe) (report.Sample, error) {
	var finishers []func(report.Sample, window) error
	for _, start := range probes {
		finish, err := start()
		if err != nil {
			return nil, err
		}
		finishers = append(finishers, finish)
	}
	before, err1 := t.cpuTime()
	began := time.Now()
	tally, err2 := drive(t.Duration)
	wall := time.Since(began)
	after, err3 := t.cpuTime()
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	w := window{Tally: tally, wall: wall, cpu: after - before}
	if w.Delivered == 0 {
		return nil, fmt.Errorf("nothing arrived of the %d that were sent", w.Sent)
	}
	if w.cpu <= 0 {
		return nil, errors.New("the device's CPUs did none of the work")
	}
	done := float64(w.Delivered) * t.unit.each
	sample := report.Sample{
		report.Rate: done / w.cpu.Seconds(), report.Throughput: done / wall.Seconds(),
		report.Busy: w.cpu.Seconds() / wall.Seconds(), report.Loss: w.Loss(),
	}
	for _, finish := range finishers {
		if err := finish(sample, w); err != nil {
			return nil, err
		}
	}
	return sample, nil
}
