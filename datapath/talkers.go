package datapath

import (
	"slices"

	"weir/datapath/internal/tunnel"
	"weir/internal/stats"
)

// Talkers returns the counters of every flow and peer in some buckets.
func (n *Node) Talkers(buckets []int) (all []stats.Talker) {
	var flows []stats.Flow
	chosen := make([]bool, n.config.Workers.Buckets)
	for _, id := range buckets {
		chosen[id], flows = true, flows[:0]
		n.onBucket(id, func(w *worker, b *bucket) { flows = w.relay.List(&b.flows, &stats.FlowFilter{}, w.id, flows) })
		for _, f := range flows {
			f.Up.Add(f.Down)
			all = append(all, stats.Talker{
				TalkerID: stats.TalkerID{Name: f.Service, Client: f.Client, Listen: f.Listen},
				Endpoint: f.Client, Bucket: id, Worker: f.Worker, Offloaded: f.Offloaded, Traffic: f.Up,
			})
		}
	}
	for _, t := range n.Tunnels() {
		peers := slices.DeleteFunc(n.findPeers(t.Name, (*tunnel.Device).Peers), func(p *tunnel.Peer) bool { return !chosen[p.Bucket()] })
		for some := range slices.Chunk(peers, peersPerCall) {
			for _, p := range n.describe(some) {
				if p != nil {
					p.Rx.Add(p.Tx)
					all = append(all, stats.Talker{
						TalkerID: stats.TalkerID{Name: t.Name, Peer: p.PublicKey},
						Endpoint: p.Endpoint, Bucket: p.Bucket, Worker: p.Worker, Traffic: p.Rx,
					})
				}
			}
		}
	}
	return all
}
