package datapath

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/journal"
	"weir/datapath/internal/queue"
	"weir/datapath/internal/relay"
	"weir/datapath/internal/tunnel"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/spec"
	"weir/internal/stats"
)

// bucket is the unit of ownership: what moves from one worker to another.
type bucket struct {
	load uint64
	// A bucket that is leaving takes only what is left on its own sockets.
	leaving bool
	flows   relay.Bucket
	peers   tunnel.Bucket
}

// worker is one pinned thread. Other goroutines use only node, id, bell, mail,
// done, inbox, handshakes and beat; all else is touched by the worker alone.
type worker struct {
	node  *Node
	id    int
	bell  *engine.Bell
	mail  chan func(*worker)
	done  chan struct{}
	inbox []atomic.Pointer[queue.Queue] // by sender

	handshakes tunnel.Inbox
	beat       atomic.Int64 // the time of its last chores

	engine    engine.Engine
	out       *engine.Outbox
	relay     *relay.Relay
	tunnels   *tunnel.Worker // nil until the node has a tunnel
	now       clock.Instant
	stopping  bool
	hasMail   bool
	standby   bool    // a predecessor still reads the listeners and TUNs
	successor *stream // during an upgrade to another process

	buckets []*bucket // nil where another worker is the owner
	// route names the worker that takes each bucket's packets. During a move it
	// names the new owner, which holds them until the bucket arrives.
	route     []uint8
	listeners [spec.MaxListeners]*inlet
	tuns      [spec.MaxTunnels + 1]*inlet
	batch     batch
	handoffs
	chores

	in      stats.Traffic
	drops   drop.Counts
	latency stats.Latency
	journal *journal.Journal

	busyBefore time.Duration // in earlier processes
}

func startWorker(n *Node, id int) (*worker, error) {
	bell, err := engine.NewBell()
	if err != nil {
		return nil, err
	}
	w := &worker{
		node: n, id: id, bell: bell, mail: make(chan func(*worker), 1), done: make(chan struct{}),
		inbox: make([]atomic.Pointer[queue.Queue], len(n.config.Workers.CPUs)),
	}
	ready := make(chan error)
	go func() {
		defer close(w.done)
		runtime.LockOSThread() // never unlocked: the thread is pinned, and ends with us
		err := w.setUp()
		ready <- err
		if err == nil {
			w.run()
		}
	}()
	if err := <-ready; err != nil {
		w.free()
		return nil, err
	}
	return w, nil
}

// setUp allocates after pinning, so that memory is on the worker's NUMA node.
func (w *worker) setUp() (err error) {
	c := &w.node.config
	var cpus unix.CPUSet
	cpus.Set(c.Workers.CPUs[w.id])
	if err := unix.SchedSetaffinity(0, &cpus); err != nil {
		return fmt.Errorf("pin worker %d to CPU %d: %w", w.id, c.Workers.CPUs[w.id], err)
	}
	if err := w.handoffs.setUp(len(w.inbox)); err != nil {
		return err
	}
	if w.engine, err = engine.New(w.engineConfig()); err != nil {
		return err
	}
	w.out = w.engine.Outbox()
	w.out.OnLoss, w.journal = w.sendFailed, journal.New(w.id, &w.now)
	w.relay = relay.New(relay.Config{
		Engine: w.engine, Now: &w.now, Drops: &w.drops, Key: c.Key, Budget: w.node.budget, Socket: w.node.socketOptions(),
		Offloader: c.Offloader, Journal: w.journal,
	})
	w.route = append(w.route, w.node.owners...)
	w.buckets = make([]*bucket, len(w.route))
	for id, owner := range w.route {
		if int(owner) == w.id {
			w.buckets[id] = &bucket{flows: relay.Bucket{ID: uint16(id)}}
		}
	}
	w.now = clock.Now()
	return nil
}

func (w *worker) engineConfig() engine.Config {
	want := &w.node.config.Workers
	_, ports := w.node.budget.Ports()
	c := engine.Config{
		Engine: w.node.engine, Sockets: min(fileLimit(), ports+2*spec.MaxListeners),
		Bell: w.bell, Drops: &w.drops, NoGSO: want.NoGSO, NoZeroCopy: want.NoZeroCopy, PollerCPU: -1,
	}
	switch pollers := len(want.PollerCPUs); {
	case w.id < pollers:
		c.PollerCPU = want.PollerCPUs[w.id]
	case pollers > 0: // workers start in order
		c.SharePoller = w.node.workers[w.id%pollers].engine
	}
	return c
}

func (w *worker) run() {
	for !w.stopping {
		timeout := w.nextChore - w.now
		if w.hasMail { // the bell rang while it dealt with the last message
			timeout = 0
		}
		w.turn(timeout)
		if w.hasMail {
			w.readMail()
		}
		if w.now >= w.nextChore {
			w.doChores()
			w.Settle()
		}
	}
	w.engine.Close()
	w.relay.Reap()
	for _, b := range w.buckets {
		if b != nil {
			w.relay.Discard(&b.flows)
		}
	}
}

// free releases what other workers could reach, once all have stopped.
func (w *worker) free() {
	w.bell.Close()
	w.handoffs.free()
}

// turn waits for packets for at most timeout, and sends them on their way.
func (w *worker) turn(timeout time.Duration) {
	if err := w.engine.Wait(timeout); err != nil {
		w.node.fail(fmt.Errorf("worker %d: %w", w.id, err))
		w.stopping = true
	}
	w.now = clock.Now()
	before := w.in.Packets
	w.engine.Deliver(w)
	if w.bell.Answer() {
		w.hasMail = true
		w.takeHandoffs()
		w.takeHandshakes()
	}
	w.Settle()
	if packets := w.in.Packets - before; packets > 0 {
		w.latency.Observe(clock.Now()-w.now, packets)
	}
}

// until keeps packets moving until done holds.
func (w *worker) until(done func() bool) {
	for !done() && !w.stopping {
		w.turn(time.Millisecond)
	}
}

// call runs do on the worker, between two batches of packets, and waits.
// It does nothing on a worker that has stopped.
func (w *worker) call(do func(*worker)) {
	finished := make(chan struct{})
	select {
	case w.mail <- func(w *worker) { do(w); w.Settle(); close(finished) }:
	case <-w.done:
		return
	}
	w.bell.Ring()
	select {
	case <-finished:
	case <-w.done:
	}
}

// readMail takes one message. A sender that was kept waiting rings again.
func (w *worker) readMail() {
	w.hasMail = false
	select {
	case do := <-w.mail:
		do(w)
	default:
	}
}

// Receive implements engine.Handler.
func (w *worker) Receive(s *engine.Socket, p *engine.Packet) {
	if s.Kind == engine.TUN {
		w.tuns[s.ID].consumed++
		w.in.Count(w.tunnels.FromTUN(w.tunnels.Ports[s.ID].Device, p), len(p.Data))
		return
	}
	w.in.Count(p.Count(), len(p.Data))
	if s.Kind == engine.Upstream {
		w.fromBackend(s, p)
		return
	}
	w.listeners[s.ID].consumed += len(p.Data) + leastOverhead
	// A service looks at the blocks only when a flow starts.
	if w.relay.Blocks != nil && w.relay.Listeners[s.ID] == nil && w.relay.Blocks.Find(&p.Remote.IP) {
		w.refuse(p, s.Kind, drop.Blocked)
		return
	}
	w.dispatch(queue.Origin{Kind: s.Kind, Socket: s.ID}, p)
}

// dispatch takes a packet from a listener or a TUN, at first or second hand, to its owner.
func (w *worker) dispatch(from queue.Origin, p *engine.Packet) {
	l := w.relay.Listeners[from.Socket]
	if l == nil || from.Kind == engine.TUN {
		w.dispatchToTunnel(from, p)
		return
	}
	w.fromClient(l, p)
}

// cost weighs a packet or train for the balancer: 4 KiB take about as long to
// move as a small packet does.
func cost(p *engine.Packet) uint64 { return 1 + uint64(len(p.Data))>>12 }

// Settle implements engine.Handler.
func (w *worker) Settle() {
	w.relayBatch()
	if w.tunnels != nil {
		w.tunnels.Flush()
	}
	w.out.Settle()
	w.publishHandoffs()
}
