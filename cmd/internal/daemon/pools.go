package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/pool"
	"weir/internal/stats"
)

const maxDrainTimeout = 365 * 24 * time.Hour

func (d *daemon) startServices(ctx context.Context, cfg *config.Config) (err error) {
	o := pool.Options{Datapath: d.node, Monitor: d.monitor, Saved: d.saved, Log: d.Log}
	if d.From != nil {
		o.From = d.From.Pools
	}
	d.pools, err = pool.Start(ctx, cfg.Services, o)
	if err != nil {
		return adviseOnListener(err)
	}
	d.undo = append(d.undo, d.pools.Close)
	return nil
}

func adviseOnListener(err error) error {
	if _, isFile := errors.AsType[*fs.PathError](err); isFile {
		return err
	}
	switch {
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("%w; a port below 1024 needs root or CAP_NET_BIND_SERVICE", err)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return fmt.Errorf("%w; give the host that address, as in `ip address add ADDRESS dev lo`", err)
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("%w; `ss -ulpn` shows who has the port", err)
	}
	return err
}

// checkService accepts the empty name, which selects all.
func (d *daemon) checkService(name string) error { return d.pools.Check(name) }

func (d *daemon) Backends(service string) (iter.Seq[api.Backend], error) {
	return slices.Values(d.pools.Backends(service)), d.checkService(service)
}

func (d *daemon) DrainBackend(r api.DrainRequest) (api.Drain, error) {
	ref, err := pool.ParseRef(r.Backend)
	switch {
	case err != nil:
		return api.Drain{}, err
	case r.TimeoutSeconds == nil:
		return d.pools.Drain(ref, nil)
	case *r.TimeoutSeconds < 0 || *r.TimeoutSeconds > maxDrainTimeout.Seconds():
		return api.Drain{}, api.Invalid("the timeout must be between 0 and a year")
	}
	return d.pools.Drain(ref, new(time.Duration(*r.TimeoutSeconds*float64(time.Second))))
}

func (d *daemon) EnableBackend(s api.BackendSelector) (api.Drain, error) {
	ref, err := pool.ParseRef(s.Backend)
	if err != nil {
		return api.Drain{}, err
	}
	return d.pools.Enable(ref)
}

func (d *daemon) DrainProgress(s api.BackendSelector) (api.Drain, error) {
	ref, err := pool.ParseRef(s.Backend)
	if err != nil {
		return api.Drain{}, err
	}
	return d.pools.Progress(ref), nil
}

func (d *daemon) BackendPins(service string) iter.Seq[api.BackendPin] {
	return slices.Values(d.pools.Pins(service))
}

func (d *daemon) PinClients(r api.PinRequest) (api.BackendPin, error) {
	clients, badClients := r.Prefix()
	ref, badRef := pool.ParseRef(r.Backend)
	if err := cmp.Or(badClients, badRef); err != nil {
		return api.BackendPin{}, err
	}
	return d.pools.Pin(clients, ref)
}

func (d *daemon) UnpinClients(r api.PinRequest) (p api.Pinned, err error) {
	clients, badClients := r.Prefix()
	ref, badRef := pool.ParseRef(r.Backend)
	if err := cmp.Or(badClients, badRef); err != nil {
		return p, err
	}
	p.Buckets = []int{}
	p.BackendPins, err = d.pools.Unpin(clients, ref)
	return p, err
}

// UnpinFlows removes the pins of both kinds: to backends and to workers.
func (d *daemon) UnpinFlows(filter stats.FlowFilter) (p api.Pinned, err error) {
	removed := 0
	if filter.Port == 0 {
		if removed, err = d.pools.Unpin(filter.Client, pool.Ref{Service: filter.Service}); err != nil {
			return p, err
		}
	}
	p, err = d.changeBucketsOf(filter, d.balancer.Unpin)
	if errors.Is(err, errNoFlow) || removed > 0 && p.Flows == 0 {
		p.Buckets, err = []int{}, nil
	}
	p.BackendPins = removed
	return p, err
}
