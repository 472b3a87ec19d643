// Package datapath moves packets: one worker for each CPU, each the only owner
// of its buckets' flows and peers.
package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/relay"
	"weir/internal/handover"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Config shapes a Node.
type Config struct {
	Workers   spec.Workers
	Key       inet.Key
	Steering  Steering  // nil: the kernel hashes, and workers hand packets to their owners
	Offloader Offloader // nil: every packet goes through a worker
	Firewall  Firewall  // nil: the workers alone filter
	// Predecessor, if set, is a process that calls HandOver. Start then inherits
	// its listeners, tunnels and peers, and TakeOver all else.
	Predecessor *handover.Conn
	Log         *slog.Logger
}

// Steering makes the kernel deliver packets to the workers that own them.
type Steering interface {
	// AddListener steers addr to sockets, one for each worker. tunnel is 0 for a service.
	AddListener(addr netip.AddrPort, tunnel int, sockets []int) error
	RemoveListener(addr netip.AddrPort) error
	// Assign returns once every packet steered to an old owner is in its queue.
	Assign(moves []spec.Move) error

	// AddTunnel steers the TUN that queue belongs to. Worker i reads queue i.
	AddTunnel(tunnel, queue int) error
	RemoveTunnel(tunnel int) error
	AddRoutes(tunnel int, routes []spec.Route) error
	RemoveRoutes(tunnel int, prefixes []netip.Prefix) error
	// SetIndex and ClearIndex are called concurrently, and must not block.
	SetIndex(index uint32, bucket int)
	ClearIndex(index uint32)
}

// Node is a running datapath. Its methods may be called concurrently.
type Node struct {
	config  Config
	engine  spec.Engine
	budget  *relay.Budget
	workers []*worker
	failed  chan error

	// mu makes changes happen one at a time, so that whoever holds it finds
	// every bucket with its owner. Workers never take it.
	mu        sync.Mutex
	closed    bool
	tracing   bool
	owners    []uint8
	moves     uint64
	table     *relay.Table
	blocks    map[netip.Prefix]bool
	listeners [spec.MaxListeners]*listener
	gateway   *gateway // nil until the first tunnel
	taking    *taking  // until an upgrade to this process is committed
	fallbacks []stats.Fallback
}

var errClosed = errors.New("the datapath has stopped")

// Start starts the workers, with no services yet.
func Start(c Config) (*Node, error) {
	w := c.Workers
	if len(w.CPUs) < 1 || len(w.CPUs) > spec.MaxWorkers || w.Buckets < 1 || w.Buckets > spec.MaxBuckets || w.Buckets&(w.Buckets-1) != 0 {
		return nil, fmt.Errorf("cannot run %d workers over %d buckets", len(w.CPUs), w.Buckets)
	}
	ports, _ := portLimit(w)
	n := &Node{
		config: c, engine: w.Engine, budget: relay.NewBudget(w.MaxFlows, w.Ports, ports),
		failed: make(chan error, 1), owners: make([]uint8, w.Buckets), table: &relay.Table{},
	}
	for b := range n.owners {
		n.owners[b] = uint8(b % len(w.CPUs))
	}
	if w.Engine == spec.EngineAuto {
		n.engine = spec.EngineURing
	}
	err := n.startWorkers()
	if err != nil && w.Engine == spec.EngineAuto {
		n.fallBack(stats.Fallback{Feature: "io_uring", Using: "the mmsg engine", Cause: err.Error()})
		n.engine = spec.EngineMmsg
		err = n.startWorkers()
	}
	if err != nil {
		return nil, fmt.Errorf("start the %s engine: %w", n.engine, err)
	}
	if c.Predecessor != nil {
		if err := n.inherit(); err != nil {
			return nil, fmt.Errorf("inherit the datapath: %w", err)
		}
	}
	return n, nil
}

func (n *Node) startWorkers() error {
	for id := range n.config.Workers.CPUs {
		w, err := startWorker(n, id)
		if err != nil {
			n.stopWorkers()
			return err
		}
		n.workers = append(n.workers, w)
	}
	return nil
}

// stopWorkers frees nothing until no worker can touch another.
func (n *Node) stopWorkers() {
	n.haltWorkers()
	for _, w := range n.workers {
		w.free()
	}
	n.workers = nil
}

func (n *Node) haltWorkers() {
	n.all(func(w *worker) { w.stopping = true })
	for _, w := range n.workers {
		<-w.done
	}
}

// fallBack records and logs a fallback, once for each feature.
func (n *Node) fallBack(f stats.Fallback) {
	for _, known := range n.fallbacks {
		if known.Feature == f.Feature {
			return
		}
	}
	n.fallbacks = append(n.fallbacks, f)
	n.logFallback(f)
}

func (n *Node) logFallback(f stats.Fallback) {
	n.config.Log.Warn("falling back", "feature", f.Feature, "using", f.Using, "cause", f.Cause)
}

// Failed delivers the error of a worker that cannot go on.
func (n *Node) Failed() <-chan error { return n.failed }

func (n *Node) fail(err error) {
	select {
	case n.failed <- err:
	default:
	}
}

// Close stops the workers and closes every socket.
func (n *Node) Close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return
	}
	n.closed = true
	n.stopHandshakes()
	n.stopWorkers()
	for _, t := range n.devices() {
		n.closeTunnel(t)
	}
	for _, l := range n.listeners {
		if l != nil {
			n.closeListener(l)
		}
	}
}

// all runs do on every worker, and waits.
func (n *Node) all(do func(*worker)) {
	var wg sync.WaitGroup
	for _, w := range n.workers {
		wg.Go(func() { w.call(do) })
	}
	wg.Wait()
}

// together is like all, but no worker goes back to its packets before all
// have run do: one may then hand another a packet that needs the change.
func (n *Node) together(do func(*worker)) {
	ready := make([]chan struct{}, len(n.workers))
	for i := range ready {
		ready[i] = make(chan struct{})
	}
	n.all(func(w *worker) {
		do(w)
		w.Settle()
		close(ready[w.id])
		for i, other := range n.workers {
			select {
			case <-ready[i]:
			case <-other.done:
			}
		}
	})
}

// eachBucket runs visit on the owner of every bucket. A worker goes back to
// its packets between small groups of buckets.
func (n *Node) eachBucket(visit func(*worker, *bucket)) {
	const groups = 64
	step := max(1, len(n.owners)/groups)
	for first := 0; first < len(n.owners); first += step {
		n.all(func(w *worker) {
			for _, b := range w.buckets[first : first+step] {
				if b != nil {
					visit(w, b)
				}
			}
		})
	}
}

func (n *Node) socketOptions() engine.SocketOptions {
	return engine.SocketOptions{Buffer: n.config.Workers.SocketBuffer, NoGRO: n.config.Workers.NoGSO}
}
