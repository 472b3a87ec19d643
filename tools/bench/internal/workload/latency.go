package workload

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/sink"
)

// timed is traffic whose packets, or trains, can be numbered and timed.
type timed struct {
	loop load.Loop // the same traffic, as fast as it goes
	far  *sink.Sink
	send func(number uint32) error
	each int // packets for each send
}

func roundTrips(ctx context.Context, t *trial) (timed, error) {
	path, err := t.startRelay(ctx, 1)
	if err != nil {
		return timed{}, err
	}
	far, err1 := t.echoes()
	wire, err2 := t.wire(t.rig.Clients, path)
	var frame []byte
	payload := make([]byte, smallSize)
	return timed{
		loop: t.loop(load.NewCycle(wire, path, smallFlows, smallSize), far.Packets),
		far:  far, each: 1,
		send: func(number uint32) error {
			binary.NativeEndian.PutUint32(payload, number)
			frame = path.Frame(frame[:0], int(number%smallFlows), payload)
			return wire.Send(frame, len(frame))
		},
	}, errors.Join(err1, err2)
}

func oneWayTrains(ctx context.Context, t *trial) (timed, error) {
	path, err := t.startRelay(ctx, 1)
	if err != nil {
		return timed{}, err
	}
	far, err1 := t.sink(t.rig.Backends, sink.CountTC)
	trains, err2 := t.trains(t.rig.Clients, path)
	return timed{
		loop: t.loop(trains, far.Packets),
		far:  far, send: trains.SendNumbered, each: bulkTrain,
	}, errors.Join(err1, err2)
}

// delays times traffic that is paced at half the top rate of pacemaker, which
// is measured once, before the first contestant starts.
func delays(open func(context.Context, *trial) (timed, error), pacemaker contestant.Spec) func(context.Context, *trial) (sampler, error) {
	var rate float64
	return func(ctx context.Context, t *trial) (sampler, error) {
		if rate == 0 {
			top, err := topRate(ctx, &trial{Bench: t.Bench, spec: pacemaker}, open)
			if err != nil {
				return nil, fmt.Errorf("find the top rate of %s: %w", pacemaker.Name, err)
			}
			rate = top / 2
		}
		traffic, err := open(ctx, t)
		if err != nil {
			return nil, err
		}
		return func(context.Context) (report.Sample, error) { return t.measureDelays(traffic, rate) }, t.settle(traffic.loop)
	}
}

// topRate is in sends a second, and is the median of three short windows.
func topRate(ctx context.Context, t *trial, open func(context.Context, *trial) (timed, error)) (float64, error) {
	defer t.close()
	traffic, err := open(ctx, t)
	if err != nil {
		return 0, err
	}
	var rates []float64
	err = errors.Join(t.settle(traffic.loop), t.onLoadCPU(func() error {
		for range 3 {
			began := time.Now()
			tally, err := traffic.loop.For(t.Duration / 3)
			if err != nil {
				return err
			}
			if tally.Delivered == 0 {
				return errors.New("nothing arrived")
			}
			rates = append(rates, float64(tally.Delivered)/float64(traffic.each)/time.Since(began).Seconds())
		}
		return nil
	}))
	return report.SpreadOf(rates).Median, err
}

func (t *trial) measureDelays(traffic timed, rate float64) (report.Sample, error) {
	var sent []time.Duration
	sample, err := t.measure(func(d time.Duration) (tally load.Tally, err error) {
		before := traffic.far.Packets()
		sent, err = load.Pace(rate, d, sink.MaxNumber, traffic.send)
		tally.Sent = uint64(len(sent) * traffic.each)
		for began := time.Now(); tally.Delivered < tally.Sent && time.Since(began) < warmUp; {
			tally.Delivered = traffic.far.Packets() - before
		}
		return tally, err
	})
	if err != nil {
		return nil, err
	}
	micros := make([]float64, len(sent))
	for i, at := range sent {
		delay := traffic.far.Arrival(i+1) - at
		if delay < 0 {
			delay = t.Duration // lost, which must not flatter the percentiles
		}
		micros[i] = float64(delay) / float64(time.Microsecond)
	}
	slices.Sort(micros)
	sample[report.P50], sample[report.P99], sample[report.P999] = report.Percentile(micros, 500), report.Percentile(micros, 990), report.Percentile(micros, 999)
	sample[report.Jitter] = sample[report.P99] - micros[0]
	return sample, nil
}
