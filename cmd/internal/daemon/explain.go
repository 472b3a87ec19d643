package daemon

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
	"weir/internal/drop"
	"weir/internal/spec"
	"weir/internal/stats"
)

// maxExplained is how many flows, ended flows or peers an explanation lists.
const maxExplained = 20

// findClient reads what a user called a client: addresses, or else some peers.
func (d *daemon) findClient(client string) (filter stats.FlowFilter, peers []api.Peer, err error) {
	if client == "" {
		return filter, nil, api.Invalid("the request needs a client")
	}
	if filter, err = (api.FlowSelector{Client: client}).Filter(); err == nil {
		return filter, nil, nil
	}
	if named, err := d.tunnels.Peers(api.PeerSelector{Peer: client}); err == nil {
		peers = slices.Collect(named)
	}
	if len(peers) == 0 {
		return filter, nil, api.NotFound("%s is not an address, and no peer has that key or name; `weir peer list` shows them", text.Quote(client))
	}
	return stats.FlowFilter{}, peers, nil
}

func filterOf(client netip.AddrPort) stats.FlowFilter {
	return stats.FlowFilter{Client: netip.PrefixFrom(client.Addr(), client.Addr().BitLen()), Port: client.Port()}
}

// explanation is an api.Explanation in the making.
type explanation struct {
	api.Explanation
	d     *daemon
	now   time.Time
	drops map[string]api.ExplainedDrop
}

func (d *daemon) Explain(client string) (api.Explanation, error) {
	filter, peers, err := d.findClient(client)
	if err != nil {
		return api.Explanation{}, err
	}
	e := &explanation{d: d, now: time.Now(), drops: map[string]api.ExplainedDrop{}, Explanation: api.Explanation{
		Client: client, Flows: []api.ExplainedFlow{}, Peers: []api.ExplainedPeer{}, Ended: []api.EndedFlow{},
		Forecasts: []api.Forecast{}, Drops: []api.ExplainedDrop{}, NodeDrops: []api.ExplainedDrop{},
	}}
	var sources []stats.FlowFilter
	if peers == nil {
		sources = append(sources, filter)
		e.addFlows(filter)
		e.addPeersAt(filter)
		if len(e.Flows)+len(e.Peers) == 0 && filter.Client.IsSingleIP() {
			e.addForecasts(netip.AddrPortFrom(filter.Client.Addr(), filter.Port))
		}
	}
	for _, p := range peers {
		by := "key"
		if p.Name == client {
			by = "name"
		}
		e.addPeer(p, by)
	}
	for _, p := range e.Peers { // for what came from its endpoint, and was dropped before it was known whose it was
		if p.Endpoint.IsValid() && !slices.ContainsFunc(sources, func(f stats.FlowFilter) bool { return f.Matches(p.Endpoint) }) {
			sources = append(sources, filterOf(p.Endpoint))
		}
	}
	for _, f := range sources {
		if err := e.addHistory(f); err != nil {
			return api.Explanation{}, err
		}
	}
	e.finish()
	return e.Explanation, nil
}

// addFlows keeps those that were last active.
func (e *explanation) addFlows(filter stats.FlowFilter) {
	var kept []stats.Flow
	for f := range e.d.node.Flows(filter) {
		at, _ := slices.BinarySearchFunc(kept, f, func(a, b stats.Flow) int { return cmp.Compare(a.Idle, b.Idle) })
		if kept = slices.Insert(kept, at, f); len(kept) > maxExplained {
			kept, e.MoreFlows = kept[:maxExplained], e.MoreFlows+1
		}
	}
	if len(kept) == 0 {
		return
	}
	backends, services := e.d.pools.Backends(""), e.d.pools.Services()
	for _, f := range kept {
		x := api.ExplainedFlow{
			Flow: describeFlow(f), ChosenBy: f.Choice.String(),
			GSOUp: e.gso(f.Bucket, f.Backend.Addr()), GSODown: e.gso(f.Bucket, f.Client.Addr()),
		}
		if i := slices.IndexFunc(services, func(s spec.Service) bool { return s.Name == f.Service }); i >= 0 {
			x.Why, x.OffloadReason = whyChosen(f.Choice, &services[i]), e.whyNotOffloaded(&f, &services[i])
		}
		if b, ok := backendOf(&f, backends); ok {
			x.BackendHealth, x.BackendState = b.Health, b.State
		}
		e.Flows = append(e.Flows, x)
	}
}

// backendOf allows for IPsec, whose flows may use another port of their backend.
func backendOf(f *stats.Flow, backends []api.Backend) (found api.Backend, ok bool) {
	for _, b := range backends {
		switch a, _ := netip.ParseAddrPort(b.Address); {
		case b.Service != f.Service:
		case a == f.Backend:
			return b, true
		case a.Addr() == f.Backend.Addr():
			found, ok = b, true
		}
	}
	return found, ok
}

func whyChosen(c stats.Choice, s *spec.Service) string {
	switch {
	case c == stats.ByPin:
		return "a pin of the client's prefix"
	case c == stats.ByHint && s.Protocol == spec.QUIC:
		return "the QUIC connection ID in its first packet"
	case c == stats.ByHint && s.Protocol == spec.WireGuard:
		return "the WireGuard index in its first packet"
	case c == stats.ByHint:
		return "an IKE SA that the client has there"
	case s.HashIP:
		return "the hash of the client's address"
	}
	return "the hash of the client's address and port"
}

func (e *explanation) whyNotOffloaded(f *stats.Flow, s *spec.Service) string {
	switch {
	case f.Offloaded:
		return ""
	case !e.d.offloading():
		return "offload is off on this node"
	case s.Protocol == spec.DNS || s.Proxy != spec.ProxyOff:
		return "DNS and PROXY flows never are"
	case f.Client.Addr().Is4() != f.Backend.Addr().Is4():
		return "it mixes IPv4 and IPv6"
	case !f.Client.Addr().IsGlobalUnicast() || !f.Backend.Addr().IsGlobalUnicast():
		return "it has a loopback or link-local end"
	case !f.Proven:
		return "it has not yet carried enough, for long enough"
	}
	return "it has been idle, the kernel's table is full, or its backend is down, on this host or without a route"
}

func (e *explanation) gso(bucket int, to netip.Addr) string {
	switch largest, limited := e.d.node.SegmentLimit(bucket, to); {
	case !limited:
		return "on"
	case largest == 0:
		return "off"
	default:
		return fmt.Sprintf("up to %d bytes", largest)
	}
}

// addPeersAt adds the peers that call from an address, and in each tunnel the
// one that has it inside.
func (e *explanation) addPeersAt(filter stats.FlowFilter) {
	peers, err := e.d.tunnels.Peers(api.PeerSelector{})
	if err != nil {
		return
	}
	type holder struct {
		api.Peer
		length int // of its prefix, plus one
	}
	var holders []holder
	for p := range peers {
		if p.Endpoint.IsValid() && filter.Matches(p.Endpoint) {
			e.addPeer(p, "endpoint")
			continue
		}
		if len(holders) == 0 || holders[len(holders)-1].Tunnel != p.Tunnel {
			holders = append(holders, holder{Peer: p})
		}
		best := &holders[len(holders)-1]
		for _, allowed := range p.AllowedIPs {
			if allowed.Bits() >= best.length && allowed.Bits() <= filter.Client.Bits() && allowed.Contains(filter.Client.Addr()) {
				*best = holder{p, allowed.Bits() + 1}
			}
		}
	}
	known := len(e.Flows)+len(e.Peers) > 0
	for _, h := range holders {
		if h.length > 1 || h.length == 1 && !known { // a default route holds every address
			e.addPeer(h.Peer, "allowed_ips")
		}
	}
}

func (e *explanation) addPeer(p api.Peer, foundBy string) {
	for why := range drop.All() {
		e.addDrops(why, p.Drops[why.String()], time.Time{})
	}
	if len(e.Peers) == maxExplained {
		e.MorePeers++
		return
	}
	x := api.ExplainedPeer{Peer: p, FoundBy: foundBy}
	if p.Endpoint.IsValid() {
		x.GSO = e.gso(p.Bucket, p.Endpoint.Addr())
	}
	e.Peers = append(e.Peers, x)
}

func (e *explanation) addForecasts(client netip.AddrPort) {
	for _, f := range e.d.node.Forecast(client) {
		x := api.Forecast{Service: f.Service, Listen: f.Listen}
		if f.Bucket >= 0 {
			x.Bucket, x.Worker = &f.Bucket, &f.Worker
		}
		if f.Drop != drop.None {
			x.Drop = f.Drop.String()
		} else if x.ChosenBy = f.Choice.String(); !f.Varies {
			x.Backend = f.Backend
		}
		e.Forecasts = append(e.Forecasts, x)
	}
}

func (e *explanation) addHistory(filter stats.FlowFilter) error {
	h := e.d.node.History(filter)
	if e.d.kernel != nil && len(e.d.settings.Interfaces) > 0 {
		drops, err := e.d.kernel.ClientDrops(filter)
		if err != nil {
			return err
		}
		h.Drops = append(h.Drops, drops...)
	}
	for _, c := range h.Drops {
		e.addDrops(c.Reason, c.Packets, e.now.Add(-c.Idle))
	}
	for _, f := range h.Ended {
		e.Ended = append(e.Ended, api.EndedFlow{
			Service: f.Service, Client: f.Client, Listen: f.Listen, Backend: f.Backend, ChosenBy: f.Choice.String(),
			EndedAt: e.now.Add(-f.Idle), DurationSeconds: seconds(f.Age), Up: api.Traffic(f.Up), Down: api.Traffic(f.Down), Cause: f.Cause.String(),
		})
	}
	return nil
}

func explainDrop(why drop.Reason, packets uint64, last time.Time) api.ExplainedDrop {
	return api.ExplainedDrop{Reason: why.String(), Packets: packets, LastAt: last, Cause: why.Cause(), Advice: why.Advice()}
}

func (e *explanation) addDrops(why drop.Reason, packets uint64, last time.Time) {
	if packets == 0 {
		return
	}
	old := e.drops[why.String()]
	if old.LastAt.After(last) {
		last = old.LastAt
	}
	e.drops[why.String()] = explainDrop(why, old.Packets+packets, last)
}

func (e *explanation) finish() {
	node := e.d.node.Stats()
	for why := range drop.All() {
		if x, ok := e.drops[why.String()]; ok {
			e.Drops = append(e.Drops, x)
		}
		if why.Anonymous() && node.Drops[why] > 0 {
			e.NodeDrops = append(e.NodeDrops, explainDrop(why, node.Drops[why], time.Time{}))
		}
	}
	slices.SortStableFunc(e.Drops, func(a, b api.ExplainedDrop) int { return cmp.Compare(b.Packets, a.Packets) })
	slices.SortFunc(e.Ended, func(a, b api.EndedFlow) int { return b.EndedAt.Compare(a.EndedAt) })
	e.MoreEnded = max(0, len(e.Ended)-maxExplained)
	e.Ended = e.Ended[:len(e.Ended)-e.MoreEnded]
}
