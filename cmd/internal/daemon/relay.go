package daemon

import (
	"iter"
	"maps"
	"slices"

	"weir/cmd/internal/api"
	"weir/internal/stats"
)

var errNoFlow = api.NotFound("that client has no flow now; `weir flow list` shows the flows")

func (d *daemon) Flows(filter stats.FlowFilter) (iter.Seq[api.Flow], error) {
	return func(yield func(api.Flow) bool) {
		d.node.Flows(filter)(func(f stats.Flow) bool { return yield(describeFlow(f)) })
	}, d.checkService(filter.Service)
}

func describeFlow(f stats.Flow) api.Flow {
	return api.Flow{
		Service: f.Service, Client: f.Client, Listen: f.Listen, Upstream: f.Upstream, Backend: f.Backend,
		Bucket: f.Bucket, Worker: f.Worker, AgeSeconds: seconds(f.Age), IdleSeconds: seconds(f.Idle),
		Up: api.Traffic(f.Up), Down: api.Traffic(f.Down), Offloaded: f.Offloaded,
	}
}

func (d *daemon) KillFlows(filter stats.FlowFilter) (api.Killed, error) {
	if err := d.checkService(filter.Service); err != nil {
		return api.Killed{}, err
	}
	killed := d.node.KillFlows(filter)
	d.Log.Info("killed flows", "client", filter.Client, "flows", killed)
	return api.Killed{KilledFlows: killed}, nil
}

func (d *daemon) PinFlows(filter stats.FlowFilter, worker int) (api.Pinned, error) {
	if err := d.checkWorker(worker); err != nil {
		return api.Pinned{}, err
	}
	return d.changeBucketsOf(filter, func(bucket int) error { return d.balancer.Move(bucket, worker, true) })
}

func (d *daemon) changeBucketsOf(filter stats.FlowFilter, change func(bucket int) error) (p api.Pinned, err error) {
	if err := d.checkService(filter.Service); err != nil {
		return p, err
	}
	buckets := map[int]bool{}
	for f := range d.node.Flows(filter) {
		buckets[f.Bucket] = true
		p.Flows++
	}
	if p.Flows == 0 {
		return p, errNoFlow
	}
	p.Buckets = slices.Sorted(maps.Keys(buckets))
	for _, bucket := range p.Buckets {
		if err := change(bucket); err != nil {
			return p, err
		}
	}
	return p, nil
}
