package daemon

import (
	"iter"
	"maps"
	"net/netip"
	"slices"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
	"weir/internal/stats"
)

// checkService accepts the empty name, which selects all.
func (d *daemon) checkService(name string) error {
	if name != "" && !slices.ContainsFunc(d.services, func(s service) bool { return s.Name == name }) {
		return api.NotFound("no service is named %s; `weir status` shows them", text.Quote(name))
	}
	return nil
}

func backendStats(node *stats.Node, service string) []stats.Backend {
	if i := slices.IndexFunc(node.Services, func(s stats.Service) bool { return s.Name == service }); i >= 0 {
		return node.Services[i].Backends
	}
	return nil
}

func describeService(s service, node *stats.Node) api.Service {
	var sum stats.Backend
	for _, b := range backendStats(node, s.Name) {
		sum.Flows += b.Flows
		sum.Up.Add(b.Up)
		sum.Down.Add(b.Down)
	}
	return api.Service{
		Name: s.Name, Protocol: string(s.Protocol), Listen: s.Listen, Backends: len(s.Backends),
		Flows: sum.Flows, Up: api.Traffic(sum.Up), Down: api.Traffic(sum.Down),
	}
}

func (d *daemon) Backends(name string) (iter.Seq[api.Backend], error) {
	node := d.node.Stats()
	var backends []api.Backend
	for _, s := range d.services {
		if name != "" && s.Name != name {
			continue
		}
		counted := map[netip.AddrPort]stats.Backend{}
		for _, b := range backendStats(&node, s.Name) {
			counted[b.Address] = b
		}
		for i, b := range s.Backends {
			c := counted[b.Address]
			backends = append(backends, api.Backend{
				Service: s.Name, Address: b.Address.String(), Weight: b.Weight, Share: s.pool.Share(i),
				Flows: c.Flows, Up: api.Traffic(c.Up), Down: api.Traffic(c.Down),
			})
		}
	}
	return slices.Values(backends), d.checkService(name)
}

func (d *daemon) Flows(filter stats.FlowFilter) (iter.Seq[api.Flow], error) {
	return func(yield func(api.Flow) bool) {
		d.node.Flows(filter)(func(f stats.Flow) bool {
			return yield(api.Flow{
				Service: f.Service, Client: f.Client, Listen: f.Listen, Upstream: f.Upstream, Backend: f.Backend,
				Bucket: f.Bucket, Worker: f.Worker, AgeSeconds: seconds(f.Age), IdleSeconds: seconds(f.Idle),
				Up: api.Traffic(f.Up), Down: api.Traffic(f.Down), Offloaded: f.Offloaded,
			})
		})
	}, d.checkService(filter.Service)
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

func (d *daemon) UnpinFlows(filter stats.FlowFilter) (api.Pinned, error) {
	return d.changeBucketsOf(filter, d.balancer.Unpin)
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
		return p, api.NotFound("that client has no flow now; `weir flow list` shows the flows, and `weir bucket list --pinned` the pins")
	}
	p.Buckets = slices.Sorted(maps.Keys(buckets))
	for _, bucket := range p.Buckets {
		if err := change(bucket); err != nil {
			return p, err
		}
	}
	return p, nil
}
