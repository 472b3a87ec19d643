package metrics

import (
	"math"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
	"weir/internal/drop"
	"weir/internal/stats"
)

// maxPeers is how many peers may have series. A scrape holds them all in memory.
const maxPeers = 20_000

// collector reads the node at each scrape, so the packet path knows nothing of it.
type collector struct {
	node  Node
	peers bool
}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, f := range families {
		out <- f.desc
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	s, err := c.node.Status()
	if err == nil {
		putNode(out, &s)
		putBalance(out, &s)
		putWorkers(out, s.Workers)
		putAnycast(out, s.Anycast)
		put(out, ready, bit(len(c.node.Unready()) == 0))
		err = c.putBackends(out)
	}
	if err == nil && c.peers && len(s.Tunnels) > 0 {
		err = c.putPeers(out, s.Tunnels)
	}
	if err != nil {
		out <- prometheus.NewInvalidMetric(buildInfo.desc, err)
	}
}

type sink = chan<- prometheus.Metric

func put[T int | int64 | uint64 | float64](out sink, f *family, value T, labels ...string) {
	for i, l := range labels {
		labels[i] = strings.ToValidUTF8(text.Escape(l), "?")
	}
	out <- prometheus.MustNewConstMetric(f.desc, f.kind, float64(value), labels...)
}

func bit(on bool) int {
	if on {
		return 1
	}
	return 0
}

func putNode(out sink, s *api.Status) {
	put(out, buildInfo, 1, s.Version, s.Commit, s.Engine, s.Steering)
	put(out, reloadOK, bit(s.LastReload == nil || s.LastReload.Error == ""))
	seen := map[string]bool{}
	for _, f := range s.Fallbacks { // the cause may name a client
		if !seen[f.Feature] {
			seen[f.Feature] = true
			put(out, fallback, 1, f.Feature)
		}
	}
	put(out, flows, s.Flows)
	put(out, maxFlows, s.MaxFlows)
	put(out, ports, s.UpstreamPorts)
	put(out, maxPorts, s.MaxUpstreamPorts)
	put(out, bucketMoves, s.BucketMoves)
	put(out, handshakes, s.Balance.Handshakes)
	for _, v := range s.Services {
		put(out, serviceBackends, v.Backends, v.Name)
		put(out, serviceHealthy, v.HealthyBackends, v.Name)
	}
	for _, t := range s.Tunnels {
		put(out, tunnelPeers, t.Peers, t.Name)
	}
	if o := s.Offload; o != nil {
		put(out, offloadFlows, o.Flows)
		put(out, maxOffloadFlows, o.MaxFlows)
		put(out, offloadPackets, o.Forwarded.Packets)
		for cause, n := range o.Returned {
			put(out, offloadReturned, n, cause)
		}
	}
}

func putBalance(out sink, s *api.Status) {
	b := &s.Balance
	put(out, received, b.Received)
	put(out, originated, b.Originated)
	put(out, sent, b.Sent)
	put(out, absorbed, b.Absorbed)
	put(out, waiting, b.Waiting)
	put(out, bytesIn, s.In.Bytes)
	put(out, bytesOut, s.Out.Bytes)
	for why := range drop.All() { // zeros too, or rate would miss the first drops
		f := dropped
		if why.Unread() {
			f = unread
		}
		put(out, f, s.Drops[why.String()], why.String())
	}
	out <- histogram(&b.Latency)
}

func histogram(l *stats.Latency) prometheus.Metric {
	var count uint64
	buckets := map[float64]uint64{}
	for i, n := range l.Packets {
		if count += n; i < len(l.Packets)-1 {
			buckets[math.Ldexp(1, i)/1e6] = count
		}
	}
	return prometheus.MustNewConstHistogram(latency.desc, count, float64(l.Micros)/1e6, buckets)
}

func putWorkers(out sink, workers []api.Worker) {
	for _, w := range workers {
		id := strconv.Itoa(w.ID)
		put(out, workerPackets, w.In.Packets, id)
		put(out, workerHandoffs, w.Handoffs, id)
		put(out, workerCPU, w.CPUSeconds, id)
		put(out, workerBuckets, w.Buckets, id)
		put(out, workerFlows, w.Flows, id)
		put(out, workerPeers, w.Peers, id)
		put(out, workerDrained, bit(w.Drained), id)
	}
}

func putAnycast(out sink, a *api.Anycast) {
	if a == nil {
		return
	}
	put(out, nodeDrained, bit(a.Drain.Phase != api.PhaseEnabled))
	put(out, speakerRestarts, a.SpeakerRestarts)
	for _, p := range a.Prefixes {
		put(out, announced, bit(p.State == "announced"), p.Prefix.String())
		put(out, withdrawals, p.Withdrawals, p.Prefix.String())
	}
	for _, n := range a.Neighbors {
		put(out, sessionUp, bit(stats.Neighbor(n).Established()), n.Address.String())
		if n.BFD != "off" {
			put(out, bfdUp, bit(n.BFD == "up"), n.Address.String())
		}
	}
}

func (c collector) putBackends(out sink) error {
	backends, err := c.node.Backends("")
	if err != nil {
		return err
	}
	for b := range backends {
		up := b.State != api.StateUnresolved && (b.Health == "up" || b.Health == api.HealthUnchecked)
		put(out, backendUp, bit(up), b.Service, b.Address)
		put(out, backendDrained, bit(b.State == api.StateDraining || b.State == api.StateDrained), b.Service, b.Address)
		put(out, backendShare, b.Share, b.Service, b.Address)
		put(out, backendFlows, b.Flows, b.Service, b.Address)
		put(out, backendPackets, b.Up.Packets, b.Service, b.Address, "up")
		put(out, backendPackets, b.Down.Packets, b.Service, b.Address, "down")
		put(out, backendBytes, b.Up.Bytes, b.Service, b.Address, "up")
		put(out, backendBytes, b.Down.Bytes, b.Service, b.Address, "down")
	}
	return nil
}

func (c collector) putPeers(out sink, tunnels []api.Tunnel) error {
	peers, err := c.node.Peers(api.PeerSelector{})
	if err != nil {
		return err
	}
	shown, total := 0, 0
	for p := range peers {
		var last int64
		if !p.LastHandshakeAt.IsZero() {
			last = p.LastHandshakeAt.Unix()
		}
		put(out, peerInfo, 1, p.Tunnel, p.PublicKey, p.Name)
		put(out, peerBytes, p.Rx.Bytes, p.Tunnel, p.PublicKey, "up")
		put(out, peerBytes, p.Tx.Bytes, p.Tunnel, p.PublicKey, "down")
		put(out, peerDrops, p.Drops.Total(), p.Tunnel, p.PublicKey)
		put(out, peerHandshake, last, p.Tunnel, p.PublicKey)
		if shown++; shown == maxPeers {
			break
		}
	}
	for _, t := range tunnels {
		total += t.Peers
	}
	put(out, peersLeftOut, max(0, total-shown))
	return nil
}
