package workload

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"weir/internal/netlab"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/rig"
	"weir/tools/bench/internal/sink"
)

const (
	smallSize, smallFlows          = 128, 1000
	bulkSize, bulkTrain, bulkFlows = 1400, 40, 64
	manyFlows, manyBackends        = 1_000_000, 200

	// offloadAfter is long enough for weir to take a flow for long-lived.
	offloadAfter = 2 * time.Second
)

// traffic opens a source in the clients' namespace.
type traffic func(t *trial, clients *netlab.NS, path load.Path) (load.Source, error)

func small(t *trial, clients *netlab.NS, path load.Path) (load.Source, error) {
	wire, err := t.wire(clients, path)
	return load.NewCycle(wire, path, smallFlows, smallSize), err
}

func bulk(t *trial, clients *netlab.NS, path load.Path) (load.Source, error) {
	return t.trains(clients, path)
}

func (t *trial) trains(clients *netlab.NS, path load.Path) (trains *load.Trains, err error) {
	err = clients.Do(func() (err error) {
		trains, err = load.OpenTrains(path.Target, bulkFlows, bulkTrain, bulkSize)
		return err
	})
	if err == nil {
		t.onClose(trains.Close)
	}
	return trains, err
}

// startRelay starts the contestant as a relay, by default to the one backend.
func (t *trial) startRelay(ctx context.Context, cpus int, backends ...netip.AddrPort) (load.Path, error) {
	if backends == nil {
		backends = []netip.AddrPort{netip.AddrPortFrom(rig.Backend, rig.Port)}
	}
	err := t.start(cpus, func(h contestant.Host) (*contestant.Running, error) {
		if err := h.NS.SetFeatures(t.rig.Uplink, t.spec.Offload == contestant.TC, netlab.UDPGROForwarding); err != nil {
			return nil, err
		}
		return contestant.StartRelay(ctx, h, t.spec, contestant.Relay{Listen: netip.AddrPortFrom(rig.Front, rig.Port), Backends: backends})
	})
	if err != nil {
		return load.Path{}, err
	}
	return t.rig.Path(rig.Port)
}

// oneWay starts a relay and a closed loop through it, and sets up the flows.
func (t *trial) oneWay(ctx context.Context, cpus int, open traffic) (driver, error) {
	path, err := t.startRelay(ctx, cpus)
	if err != nil {
		return nil, err
	}
	mode := sink.CountTC
	if t.spec.Offload == contestant.XDP {
		mode = sink.CountXDP // a veth takes redirected frames only with a program of its own
	}
	far, err := t.sink(t.rig.Backends, mode)
	if err != nil {
		return nil, err
	}
	source, err := open(t, t.rig.Clients, path)
	if err != nil {
		return nil, err
	}
	loop := t.loop(source, far.Packets)
	return loop.For, t.settle(loop)
}

// settle runs a loop until its flows are on the path that they will stay on.
func (t *trial) settle(loop load.Loop) error {
	d := warmUp
	if t.spec.Offload != "" {
		d = offloadAfter
	}
	return t.onLoadCPU(func() error {
		_, err := loop.For(d)
		return err
	})
}

func relayRate(open traffic) func(context.Context, *trial) (sampler, error) {
	return func(ctx context.Context, t *trial) (sampler, error) {
		if t.Remote != nil {
			return t.remoteRate(open)
		}
		drive, err := t.oneWay(ctx, 1, open)
		return func(context.Context) (report.Sample, error) { return t.measure(drive) }, err
	}
}

// remoteRate starts the contestant anew for each window, as the contestants
// share the device machine's address and interfaces.
func (t *trial) remoteRate(open traffic) (sampler, error) {
	here, err := netlab.Current()
	if err != nil {
		return nil, err
	}
	t.onClose(here.Close)
	source, err := open(t, here, t.Remote.Path)
	loop := t.loop(source, t.Remote.Delivered)
	return func(ctx context.Context) (report.Sample, error) {
		if err := t.Remote.Start(ctx, t.spec); err != nil {
			return nil, err
		}
		t.cpuTime = func() (time.Duration, error) { return t.Remote.BusyTime(ctx) }
		if err := t.settle(loop); err != nil {
			return nil, errors.Join(err, t.Remote.Stop(ctx))
		}
		sample, err := t.measure(loop.For)
		return sample, errors.Join(err, t.Remote.Stop(ctx))
	}, err
}

// relaySyscalls gives the device two CPUs, so that a poller has its own.
func relaySyscalls(ctx context.Context, t *trial) (sampler, error) {
	drive, err := t.oneWay(ctx, 2, small)
	return func(context.Context) (report.Sample, error) { return t.measureSyscalls(drive) }, err
}

func bulkStackWork(ctx context.Context, t *trial) (sampler, error) {
	drive, err := t.oneWay(ctx, 1, bulk)
	return func(context.Context) (report.Sample, error) { return t.measure(drive, t.stackWork) }, err
}

// echoes makes the backends return every packet, and counts at the clients.
func (t *trial) echoes() (*sink.Sink, error) {
	if _, err := t.sink(t.rig.Backends, sink.Echo); err != nil {
		return nil, err
	}
	return t.sink(t.rig.Clients, sink.CountTC)
}

// flowMemory opens very many flows, each with a packet and its answer.
func flowMemory(ctx context.Context, t *trial) (sampler, error) {
	backends := make([]netip.AddrPort, manyBackends)
	for i := range backends {
		backends[i] = netip.AddrPortFrom(load.Offset(rig.Pool.Addr(), i+1), rig.Port)
	}
	path, err := t.startRelay(ctx, 1, backends...)
	if err != nil {
		return nil, err
	}
	far, err1 := t.echoes()
	wire, err2 := t.wire(t.rig.Clients, path)
	before, err3 := meter.ReadMemory(os.Getpid())
	flow, payload := -1, make([]byte, smallSize)
	source := load.NewStock(wire, func(dst []byte) []byte {
		flow++
		return path.Frame(dst, flow, payload)
	})
	return func(ctx context.Context) (report.Sample, error) {
		var tally load.Tally
		err := t.onLoadCPU(func() (err error) {
			tally, err = t.loop(source, far.Packets).Packets(manyFlows, time.Minute)
			return err
		})
		if err != nil {
			return nil, err
		}
		if tally.Sent < manyFlows {
			return nil, fmt.Errorf("a minute was enough for only %d flows, of which %d were answered", tally.Sent, tally.Delivered)
		}
		status, err1 := t.device.Status(ctx)
		memory, err2 := meter.ReadMemory(t.device.PID())
		s := report.Sample{
			report.Held: float64(status.Flows), report.Loss: tally.Loss(),
			report.KernelSlab: max(memory.Slab-before.Slab, 0) / mebibyte, report.KernelQueued: memory.Queued / mebibyte,
		}
		addMemory(s, memory)
		return s, errors.Join(err1, err2)
	}, errors.Join(err1, err2, err3)
}
