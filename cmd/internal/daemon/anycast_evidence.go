package daemon

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"weir/cmd/internal/health"
	"weir/cmd/internal/probe"
	"weir/internal/spec"
)

// evidence is the anycast.Host. It takes no lock that a reload or a worker could hold.
type evidence struct {
	d *daemon

	mu      sync.Mutex
	checks  map[spec.Check]*health.Watch
	links   map[string]error // so that many prefixes cost one look at a tunnel
	linksAt time.Time
}

// watch makes the running checks those of prefixes. One that stays keeps its verdict.
func (e *evidence) watch(prefixes []spec.Prefix) {
	e.mu.Lock()
	defer e.mu.Unlock()
	next := map[spec.Check]*health.Watch{}
	for i := range prefixes {
		for _, c := range prefixes[i].Checks {
			if w, running := e.checks[c]; running {
				next[c] = w
			} else if next[c] == nil {
				next[c] = e.d.monitor.Watch(c.Probe, probe.Target{Address: c.Address}, health.State{}, func() {})
			}
		}
	}
	for c, w := range e.checks {
		if next[c] == nil {
			w.Stop()
		}
	}
	e.checks = next
}

func (e *evidence) Check(c spec.Check) (known bool, failure error) {
	e.mu.Lock()
	w := e.checks[c]
	e.mu.Unlock()
	if w == nil {
		return false, nil
	}
	s := w.State()
	if s.Status == health.Down {
		return true, errors.New(s.Failure)
	}
	return s.Status == health.Up, nil
}

func (e *evidence) Backends(service string) (healthy, unknown int) {
	all, _ := e.d.pools.Health()
	h := all[service]
	if !h.Probed {
		unknown = spec.MaxBackends // a name may yet stand for any number
	}
	return h.Healthy, unknown
}

func (e *evidence) Tunnel(name string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.linksAt) > 100*time.Millisecond {
		e.links, e.linksAt = map[string]error{}, time.Now()
	}
	if _, known := e.links[name]; !known {
		e.links[name] = linkFault(name)
	}
	return e.links[name]
}

// linkFault does not hold our own failure to ask, such as a lack of
// descriptors under load, against the tunnel.
func linkFault(name string) error {
	link, err := netlink.LinkByName(name)
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
		return errors.New("its interface is gone")
	}
	if err == nil && link.Attrs().Flags&net.FlagUp == 0 {
		return errors.New("its interface is down")
	}
	return nil
}

func (e *evidence) Packets() (packets uint64) {
	node := e.d.node.Stats()
	for i := range node.Workers {
		packets += node.Workers[i].In.Packets
	}
	if e.d.offloading() {
		kernel, _ := e.d.kernel.Stats() // a failure changes the count, which only prolongs the drain
		packets += kernel.Offload.Forwarded.Packets
	}
	return packets
}
