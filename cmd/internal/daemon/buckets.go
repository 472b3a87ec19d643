package daemon

import (
	"math"

	"weir/cmd/internal/api"
	"weir/internal/stats"
)

func (d *daemon) Workers() []api.Worker {
	node := d.node.Stats()
	return d.workers(&node)
}

func (d *daemon) workers(node *stats.Node) []api.Worker {
	plan := d.balancer.Plan()
	workers := make([]api.Worker, len(node.Workers))
	for id := range workers {
		w := &node.Workers[id]
		workers[id] = api.Worker{
			ID: id, CPU: w.CPU, Drained: plan.Workers[id].Drained, Buckets: w.Buckets, Flows: w.Flows, Peers: w.Peers,
			LoadPerSecond: rate(plan.Workers[id].Rate), CPUSeconds: seconds(w.Busy),
			In: api.Traffic(w.In), Out: api.Traffic(w.Out), Handoffs: w.Handoffs, Drops: w.Drops.Named(),
		}
	}
	return workers
}

// rate rounds, since a smoothed rate never quite decays to zero.
func rate(perSecond float64) float64 { return math.Round(perSecond*10) / 10 }

func exists(what string, id, count int) error {
	if id < 0 || id >= count {
		return api.NotFound("no %s %d: %[1]ss are numbered 0 to %[3]d", what, id, count-1)
	}
	return nil
}

func (d *daemon) checkWorker(id int) error { return exists("worker", id, len(d.settings.Workers.CPUs)) }
func (d *daemon) checkBucket(id int) error { return exists("bucket", id, d.settings.Workers.Buckets) }

func (d *daemon) DrainWorker(id int) (m api.Moved, err error) {
	if err := d.checkWorker(id); err != nil {
		return m, err
	}
	if m.MovedBuckets, m.PinnedBuckets, err = d.balancer.Drain(id); err == nil {
		d.Log.Info("drained a worker", "worker", id, "moved", m.MovedBuckets, "pinned", m.PinnedBuckets)
	}
	return m, err
}

func (d *daemon) EnableWorker(id int) (m api.Moved, err error) {
	if err := d.checkWorker(id); err != nil {
		return m, err
	}
	if m.MovedBuckets, err = d.balancer.Enable(id); err == nil {
		d.Log.Info("enabled a worker", "worker", id, "moved", m.MovedBuckets)
	}
	return m, err
}

func (d *daemon) Buckets() []api.Bucket {
	plan := d.balancer.Plan()
	buckets := make([]api.Bucket, len(plan.Buckets))
	for id, b := range plan.Buckets {
		buckets[id] = api.Bucket{ID: id, Worker: b.Worker, Pinned: b.Pinned, Flows: b.Flows, Peers: b.Peers, LoadPerSecond: rate(b.Rate)}
	}
	return buckets
}

func (d *daemon) MoveBucket(id, worker int, pin bool) (api.Bucket, error) {
	if err := d.checkWorker(worker); err != nil {
		return api.Bucket{}, err
	}
	return d.changeBucket(id, func(id int) error { return d.balancer.Move(id, worker, pin) })
}

func (d *daemon) UnpinBucket(id int) (api.Bucket, error) { return d.changeBucket(id, d.balancer.Unpin) }

func (d *daemon) changeBucket(id int, change func(id int) error) (api.Bucket, error) {
	if err := d.checkBucket(id); err != nil {
		return api.Bucket{}, err
	}
	if err := change(id); err != nil {
		return api.Bucket{}, err
	}
	return d.Buckets()[id], nil
}

func (d *daemon) Rebalance() (m api.Moved, err error) {
	m.MovedBuckets, err = d.balancer.Rebalance()
	return m, err
}
