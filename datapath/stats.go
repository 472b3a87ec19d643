package datapath

import (
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/relay"
	"weir/internal/drop"
	"weir/internal/stats"
)

// Buckets returns the owner and load of every bucket.
func (n *Node) Buckets() []stats.Bucket {
	n.mu.Lock()
	defer n.mu.Unlock()
	all := make([]stats.Bucket, len(n.owners))
	n.all(func(w *worker) {
		for id, b := range w.buckets {
			if b != nil {
				all[id] = stats.Bucket{Worker: w.id, Flows: b.flows.Live, Peers: n.peersIn(id), Load: b.load + b.peers.Load}
			}
		}
	})
	return all
}

// Stats returns the node's counters.
func (n *Node) Stats() stats.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.eachBucket(func(w *worker, b *bucket) {
		w.relay.CountSocketDrops(&b.flows)
		w.relay.Collect(&b.flows)
	})
	s := stats.Node{Engine: n.engine, Moves: n.moves}
	s.Ports, s.MaxPorts = n.budget.Ports()
	backends := make([]relay.BackendCounts, len(n.table.Backends))
	limitedPaths := false
	for _, w := range n.workers {
		w.call(func(w *worker) {
			s.Workers = append(s.Workers, w.snapshot())
			for slot, c := range w.relay.Backends {
				backends[slot].Flows += c.Flows
				backends[slot].Up.Add(c.Up)
				backends[slot].Down.Add(c.Down)
			}
			if f, ok := w.out.PinFallback(); ok {
				n.fallBack(f)
			}
			if f, ok := w.out.Fallback(); ok && !limitedPaths {
				s.Fallbacks, limitedPaths = append(s.Fallbacks, f), true
			}
		})
	}
	s.Fallbacks = slices.Concat(n.fallbacks, s.Fallbacks)
	for i := range s.Workers {
		s.Drops.Add(&s.Workers[i].Drops)
		s.Flows += s.Workers[i].Flows
		s.Tunnels.Add(s.Workers[i].Tunnels)
	}
	s.Drops[drop.TunFull] += n.tunDrops()
	for _, service := range n.table.Services {
		out := stats.Service{Name: service.Name}
		for _, slot := range service.Slots {
			c := backends[slot]
			out.Backends = append(out.Backends, stats.Backend{Address: n.table.Backends[slot].Addr.Netip(), Flows: c.Flows, Up: c.Up, Down: c.Down})
		}
		s.Services = append(s.Services, out)
	}
	return s
}

func (w *worker) snapshot() stats.Worker {
	for _, l := range w.listeners {
		if l != nil {
			w.countDrops(l)
		}
	}
	s := stats.Worker{
		CPU: w.node.config.Workers.CPUs[w.id], In: w.in, Out: w.out.Sent, Handoffs: w.passed,
		Busy: w.busy(), Drops: w.drops, ZeroCopy: w.out.ZeroCopy, Latency: w.latency,
	}
	if w.tunnels != nil {
		s.Tunnels = w.tunnels.Counts
	}
	for id, b := range w.buckets {
		if b != nil {
			s.Buckets++
			s.Peers += w.node.peersIn(id)
			s.Flows += b.flows.Live
		}
	}
	return s
}

// busy is the CPU time of the worker's thread, and of its predecessors'.
func (w *worker) busy() time.Duration {
	var busy unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &busy) // this clock always exists
	return w.busyBefore + time.Duration(busy.Nano())
}

// onBucket runs do on the owner of one bucket.
func (n *Node) onBucket(id int, do func(*worker, *bucket)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.closed {
		n.workers[n.owners[id]].call(func(w *worker) { do(w, w.buckets[id]) })
	}
}

// Flows lists flows a bucket at a time, so a slow reader holds nothing up.
func (n *Node) Flows(filter stats.FlowFilter) iter.Seq[stats.Flow] {
	return func(yield func(stats.Flow) bool) {
		var flows []stats.Flow
		for id, summary := range n.Buckets() {
			if summary.Flows == 0 {
				continue
			}
			flows = flows[:0]
			n.onBucket(id, func(w *worker, b *bucket) { flows = w.relay.List(&b.flows, &filter, w.id, flows) })
			for _, f := range flows {
				if !yield(f) {
					return
				}
			}
		}
	}
}

// KillFlows ends flows and returns their number. A client's next packet starts
// a new one.
func (n *Node) KillFlows(filter stats.FlowFilter) (killed int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	counts := make([]int, len(n.workers))
	n.eachBucket(func(w *worker, b *bucket) { counts[w.id] += w.relay.Kill(&b.flows, &filter) })
	for _, c := range counts {
		killed += c
	}
	return killed
}
