package daemon

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"weir/anycast"
	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/state"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	nodeDrainKey = "drain"
	maxReason    = 200 // bytes
)

// announcer is the daemon's side of [anycast].
type announcer struct {
	*anycast.Node
	config   spec.Anycast // only a reload touches it
	evidence *evidence
	ordering sync.Mutex // keeps the saved drain and the running one alike
}

// savedDrain is a record of the saved state.
type savedDrain struct {
	Reason string    `json:"reason,omitempty"`
	Since  time.Time `json:"since"`
}

func (d *daemon) savedDrains() state.Records[savedDrain] {
	return state.Table[savedDrain](d.saved, "node")
}

// addAddresses comes before any listener binds. The run directory names the
// addresses' owner, as no two daemons can share it.
func (d *daemon) addAddresses(cfg *config.Config, runDir string) error {
	d.planners = append(d.planners, d.planAnycast)
	if cfg.Anycast == nil {
		if err := anycast.Sweep(runDir); err != nil {
			d.Log.Warn("could not clear old virtual addresses", "error", err)
		}
		return nil
	}
	a := &announcer{config: *cfg.Anycast, evidence: &evidence{d: d}}
	node, err := d.newAnycast(a, anycast.Options{Owner: runDir, SpeakerArgs: d.SpeakerArgs, Host: a.evidence, Log: d.Log})
	if err != nil {
		return err
	}
	a.Node, d.anycast = node, a
	d.undo = append(d.undo, node.Close)
	return nil
}

// announce comes once everything serves.
func (d *daemon) announce() error {
	a := d.anycast
	if a == nil {
		return nil
	}
	drains, err := d.savedDrains().All()
	if err != nil {
		return err
	}
	if drain, drained := drains[nodeDrainKey]; drained {
		d.Log.Warn("the node is drained, and announces nothing until `weir node enable`", "since", drain.Since, "reason", drain.Reason)
		a.Drain(drain.Reason, drain.Since)
	}
	a.evidence.watch(a.config.Prefixes)
	// Whatever ends the daemon, the routes go before the sockets do.
	d.undo = append(d.undo, a.Hush)
	return a.Resume()
}

// withdraw is the first step of an orderly stop.
func (d *daemon) withdraw() {
	if d.anycast != nil {
		d.anycast.Withdraw()
	}
}

func (d *daemon) DrainNode(r api.NodeDrainRequest) (api.NodeDrain, error) {
	a := d.anycast
	switch {
	case len(r.Reason) > maxReason || !utf8.ValidString(r.Reason):
		return api.NodeDrain{}, api.Invalid("a reason may have up to %d bytes of UTF-8", maxReason)
	case a == nil:
		return api.NodeDrain{}, errors.New("this node announces nothing, so it cannot send traffic elsewhere; it needs an [anycast] table")
	}
	a.ordering.Lock()
	defer a.ordering.Unlock()
	drains, err := d.savedDrains().All()
	if err != nil {
		return api.NodeDrain{}, err
	}
	old := drains[nodeDrainKey]
	drain := savedDrain{Reason: cmp.Or(r.Reason, old.Reason), Since: cmp.Or(old.Since, time.Now())}
	if drain != old {
		if err := d.savedDrains().Put(nodeDrainKey, drain); err != nil {
			return api.NodeDrain{}, err
		}
		d.Log.Info("draining the node", "reason", drain.Reason)
	}
	a.Drain(drain.Reason, drain.Since)
	return d.NodeDrain(), nil
}

// EnableNode works without [anycast] too, to clear a drain that was saved with it.
func (d *daemon) EnableNode() (api.NodeDrain, error) {
	a := d.anycast
	if a != nil {
		a.ordering.Lock()
		defer a.ordering.Unlock()
	}
	drains, err := d.savedDrains().All()
	if _, drained := drains[nodeDrainKey]; drained {
		if err = d.savedDrains().Delete(nodeDrainKey); err == nil {
			d.Log.Info("enabled the node")
		}
	}
	if err == nil && a != nil {
		a.Enable()
	}
	return d.NodeDrain(), err
}

func (d *daemon) NodeDrain() api.NodeDrain {
	if s := d.anycastStatus(); s != nil {
		return s.Drain
	}
	return api.NodeDrain{Phase: api.PhaseEnabled}
}

func (d *daemon) Prefixes() []api.Prefix {
	s := d.anycastStatus()
	if s == nil {
		return nil
	}
	for i := range s.Prefixes {
		p := &s.Prefixes[i]
		p.Neighbors = slices.DeleteFunc(slices.Clone(s.Neighbors), func(n api.Neighbor) bool { return n.Address.Is4() != p.Prefix.Addr().Is4() })
	}
	return s.Prefixes
}

func (d *daemon) anycastStatus() *api.Anycast {
	if d.anycast == nil {
		return nil
	}
	s := d.anycast.Stats()
	return &api.Anycast{
		Prefixes: convert(s.Prefixes, func(p stats.Prefix) api.Prefix {
			return api.Prefix{
				Prefix: p.Prefix, State: p.State, Reason: p.Reason, Since: p.Since, Withdrawals: p.Withdrawals,
				Addresses: append([]netip.Addr{}, p.Addresses...), KernelTable: s.KernelTable,
			}
		}),
		Neighbors:  convert(s.Neighbors, func(n stats.Neighbor) api.Neighbor { return api.Neighbor(n) }),
		SpeakerPID: s.SpeakerPID, SpeakerRestarts: s.SpeakerRestarts,
		Drain: api.NodeDrain{Phase: s.Drain.Phase, Reason: s.Drain.Reason, Since: s.Drain.Since, PacketsPerSecond: rate(s.Drain.PacketRate)},
	}
}
