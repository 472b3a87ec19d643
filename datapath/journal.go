package datapath

import (
	"errors"
	"net/netip"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/journal"
	"weir/datapath/internal/relay"
	"weir/datapath/internal/tunnel"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

// History returns the drops and ended flows that the workers remember of some clients.
func (n *Node) History(filter stats.FlowFilter) (h stats.History) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, w := range n.workers {
		w.call(func(w *worker) { w.journal.Recall(&filter, &h) })
	}
	return h
}

// Forecast says what each listener of a client's family would do with its first
// packet. The client's port may be 0.
func (n *Node) Forecast(client netip.AddrPort) (all []stats.Forecast) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil
	}
	remote := inet.AddrFrom(client)
	n.workers[0].call(func(w *worker) {
		for id, l := range w.relay.Listeners {
			if l == nil || n.listeners[id].addr.Addr().Is4() != client.Addr().Is4() {
				continue
			}
			f := w.relay.Forecast(l, client)
			f.Listen, f.Bucket, f.Worker = n.listeners[id].addr, -1, -1
			if client.Port() != 0 && !l.Addr.IP.IsZero() {
				f.Bucket = inet.Bucket(w.relay.Key.Hash(&remote, &l.Addr), len(n.owners))
				f.Worker = int(n.owners[f.Bucket])
			}
			all = append(all, f)
		}
	})
	return all
}

// SegmentLimit returns the largest datagram that a bucket's owner sends to a
// host in trains, which may be 0, if it has a limit for that host.
func (n *Node) SegmentLimit(bucketID int, to netip.Addr) (largest int, limited bool) {
	ip := inet.IPFrom(to)
	n.onBucket(bucketID, func(w *worker, _ *bucket) { largest, limited = w.out.SegmentLimit(&ip) })
	return largest, limited
}

// Stalled lists the workers that have not looked at their clock for longer than
// limit. It waits for nothing, and must not be called during or after Close.
func (n *Node) Stalled(limit time.Duration) (ids []int) {
	for _, w := range n.workers {
		if beat := clock.Instant(w.beat.Load()); beat != 0 && clock.Now()-beat > limit {
			ids = append(ids, w.id)
		}
	}
	return ids
}

// Trace starts a trace of the workers' decisions. A node runs one at a time.
func (n *Node) Trace(filter stats.TraceFilter) (stats.Trace, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.tracing {
		return nil, errors.New("another trace is running; a node runs one at a time")
	}
	t := trace{journal.NewTap(filter), n}
	n.setTap(t.Tap)
	return t, nil
}

func (n *Node) setTap(t *journal.Tap) {
	n.tracing = t != nil
	n.all(func(w *worker) { w.journal.SetTap(t) })
}

type trace struct {
	*journal.Tap
	node *Node
}

func (t trace) Stop() {
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	t.node.setTap(nil)
}

// sendFailed finds the client of datagrams that the kernel refused.
func (w *worker) sendFailed(s *engine.Socket, path *engine.Path, why drop.Reason, packets, size int) {
	client := &path.Remote
	e := stats.Event{Action: stats.Dropped, Drop: why, Down: true, Packets: packets, Bytes: size}
	if s.Kind == engine.Upstream {
		b := w.buckets[relay.BucketOf(s)]
		if b == nil {
			return
		}
		if client = b.flows.ClientOn(s, path); client == nil {
			return
		}
		e.Down, e.Backend = false, path.Remote.Netip()
	}
	w.journal.Drop(client, why, packets)
	if w.journal.Tracing() && w.journal.Follows(client) {
		e.Client = client.Netip()
		w.journal.Emit(&e)
	}
}

// refuse drops a packet that is neither the relay's nor a tunnel's yet.
func (w *worker) refuse(p *engine.Packet, from engine.Kind, why drop.Reason) {
	if from == engine.TUN {
		w.drops[why] += uint64(tunnel.PacketsIn(p))
		return
	}
	w.drops[why] += uint64(p.Count())
	w.journal.Refuse(&inet.Addr{IP: p.Local}, p, why)
}

func (w *worker) traceHandoff(p *engine.Packet, from engine.Kind) {
	if from != engine.TUN && w.journal.Follows(&p.Remote) {
		w.journal.Emit(&stats.Event{Action: stats.HandedOff, Client: p.Remote.Netip(), Packets: p.Count(), Bytes: len(p.Data)})
	}
}
