package anycast

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"weir/anycast/internal/gate"
	"weir/anycast/internal/speaker"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	tick = 200 * time.Millisecond
	// addressCheck is how often addresses that someone removed are put back.
	addressCheck = 2 * time.Second
)

func (n *Node) loop(quit <-chan struct{}) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-quit:
			return
		case <-ticker.C:
			n.mu.Lock()
			n.step()
			n.mu.Unlock()
		}
	}
}

func (n *Node) stepUnlessPaused() {
	if !n.paused {
		n.step()
	}
}

// step looks at the host, tells the speaker what follows, and publishes the result.
func (n *Node) step() {
	now := time.Now()
	if now.Sub(n.addresses.checked) >= addressCheck {
		err := n.keepAddresses(now)
		if err != nil && n.addresses.failure == nil {
			n.options.Log.Error("cannot keep the virtual addresses", "error", err)
		}
		n.addresses.failure = err
	}
	// Routes are tagged or withdrawn before Packets gets a chance to wait.
	n.order(now)
	if phase := n.drain.Phase; phase == gate.Tagged || phase == gate.Leaving {
		n.drain.Step(now, n.options.Host.Packets(), n.config.DrainDelay, n.config.DrainQuiet)
		if n.drain.Phase != phase {
			n.options.Log.Info("draining the node", "phase", n.drain.Phase)
			n.order(now)
		}
	}
	n.publish(now)
}

func (n *Node) order(now time.Time) {
	var routes []speaker.Route
	for i := range n.config.Prefixes {
		c := &n.config.Prefixes[i]
		p := n.prefixes[c.Prefix]
		if p == nil {
			p = new(prefix)
			n.prefixes[c.Prefix] = p
		}
		// During a reload the host's services are not those that c names.
		if n.incoming == nil {
			p.Gate.Step(now, c, n.evidence(c))
		}
		tagged := n.drain.Phase == gate.Tagged
		if p.Out = p.Gate.State == gate.Open && (n.drain.Phase == gate.Enabled || tagged && p.Out); p.Out {
			routes = append(routes, speaker.Route{Path: c.Path, Draining: tagged})
		}
	}
	n.link.tell(now, speaker.Order{Speaker: n.config.Speaker, Routes: routes, Lease: lease}, &n.options)
}

func (n *Node) evidence(c *spec.Prefix) (e gate.Evidence) {
	host := n.options.Host
	for _, name := range c.Services {
		healthy, unknown := host.Backends(name)
		e.Services = append(e.Services, gate.Service{Name: name, Healthy: healthy, Unknown: unknown})
	}
	for _, name := range c.Tunnels {
		fact := gate.Fact{Verdict: gate.Up}
		if err := host.Tunnel(name); err != nil {
			fact = gate.Fact{Verdict: gate.Down, Why: fmt.Sprintf("tunnel %s: %v", name, err)}
		}
		e.Tunnels = append(e.Tunnels, fact)
	}
	for _, check := range c.Checks {
		if known, failure := host.Check(check); !known {
			e.Required = append(e.Required, gate.Fact{Verdict: gate.Unknown, Why: fmt.Sprintf("%v has no result yet", check)})
		} else if failure != nil {
			e.Required = append(e.Required, gate.Fact{Verdict: gate.Down, Why: fmt.Sprintf("%v fails: %v", check, failure)})
		}
	}
	for _, a := range c.Addresses {
		if slices.Contains(n.addresses.missing, a) {
			e.Required = append(e.Required, gate.Fact{Verdict: gate.Down, Why: fmt.Sprintf("%v cannot be added to the host", a)})
		}
	}
	return e
}

func (n *Node) publish(now time.Time) {
	s := &stats.Anycast{
		Neighbors: n.link.neighbors, KernelTable: n.config.Speaker.KernelTable, SpeakerRestarts: n.link.restarts,
		Drain: stats.NodeDrain{Phase: string(n.drain.Phase), Reason: n.drain.Reason, Since: n.drain.Since, PacketRate: n.drain.Rate},
	}
	if n.link.process != nil {
		s.SpeakerPID = n.link.process.PID
	}
	for i := range n.config.Prefixes {
		c := &n.config.Prefixes[i]
		p := n.prefixes[c.Prefix]
		state, reason := n.describe(c.Prefix, p)
		if state != p.Shown {
			p.Shown, p.Since = state, now
			n.options.Log.Info("a prefix changed state", "prefix", c.Prefix, "state", state, "reason", reason)
		}
		if p.Out && n.unheard(c.Prefix) == "" {
			n.lastOut = now
		}
		s.Prefixes = append(s.Prefixes, stats.Prefix{
			Prefix: c.Prefix, State: state, Reason: reason, Since: p.Since, Withdrawals: p.Gate.Withdrawals, Addresses: c.Addresses,
		})
	}
	n.snapshot.Store(s)
}

// describe adds to a gate's state what the drain and the speaker make of it.
func (n *Node) describe(prefix netip.Prefix, p *prefix) (state, reason string) {
	if n.drain.Phase != gate.Enabled {
		state, reason = "drained", "the node is drained"
		if p.Out {
			state, reason = "draining", "tagged with GRACEFUL_SHUTDOWN"
		}
		if n.drain.Reason != "" {
			reason += ": " + n.drain.Reason
		}
		return state, reason
	}
	if why := n.unheard(prefix); p.Out && why != "" {
		return "pending", why
	}
	return string(p.Gate.State), p.Gate.Reason
}

// unheard says why announcing a prefix would reach no one.
func (n *Node) unheard(prefix netip.Prefix) string {
	is4 := prefix.Addr().Is4()
	switch {
	case slices.ContainsFunc(n.link.neighbors, func(o stats.Neighbor) bool { return o.Established() && o.Address.Is4() == is4 }):
		return ""
	case n.link.failure != nil:
		return n.link.failure.Error()
	case n.config.Speaker.KernelTable != 0:
		return ""
	case is4:
		return "no session with an IPv4 neighbor is established"
	}
	return "no session with an IPv6 neighbor is established"
}
