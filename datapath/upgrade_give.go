package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/tunnel"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/handover"
)

// Successor is the process that takes a node over.
type Successor struct {
	// Confirm is called once it reads every socket. Its success is the point of
	// no return.
	Confirm func() error
	// Stop returns once the process is gone.
	Stop func()
}

// One step hands over buckets until it has this many flows, a peer counting as
// peerWeight of them. Their packets wait for about 10 ms.
const (
	flowsPerStep   = 4096
	peerWeight     = 4
	bucketsPerStep = 64
	// handshakePatience is how long all packets wait for the last handshakes.
	handshakePatience = 20 * time.Millisecond
)

// giving is a hand-over, in the old process.
type giving struct {
	*Node
	conn    *handover.Conn
	streams []*stream
	open    bool // the streams are
	peers   [][]tunnel.Numbered
	given   []*bucket // whole, in case they come back
}

// HandOver gives the node to a process that Starts with the other end of conn.
// If it succeeds, the node does nothing more. If it fails, the node has taken
// everything back and serves.
func (n *Node) HandOver(conn *handover.Conn, next Successor) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errClosed
	}
	g := &giving{Node: n, conn: conn, peers: make([][]tunnel.Numbered, len(n.owners))}
	defer func(timeout time.Duration) { conn.Timeout = timeout }(conn.Timeout)
	for _, step := range []func() error{g.introduce, g.giveBuckets, g.stopReading, next.Confirm} {
		if err := step(); err != nil {
			next.Stop()
			g.takeBack()
			return err
		}
	}
	n.closed = true
	n.stopHandshakes()
	n.haltWorkers() // and no more: Stalled may be reading them, and the process is about to end
	return nil
}

func (g *giving) await(name string) error {
	_, _, err := g.conn.Receive(name)
	return err
}

// introduce sends what does not change while the buckets go.
func (g *giving) introduce() error {
	var files []int
	g.open = true
	for _, w := range g.workers {
		s, other, err := openStream(w, len(g.owners))
		if err != nil {
			handover.CloseAll(files)
			return err
		}
		g.streams, files = append(g.streams, s), append(files, other)
	}
	state := nodeState{Workers: len(g.workers), Owners: g.owners, Slots: g.table.Slots()}
	for _, l := range g.listeners {
		if l != nil {
			state.Listeners = append(state.Listeners, listenerState{l.id, l.addr, l.tunnel, uint8(l.fragments)})
			files = append(files, l.sockets...)
		}
	}
	for _, t := range g.devices() {
		state.Tunnels, files = append(state.Tunnels, t.state()), append(files, t.tun.files()...)
	}
	if g.gateway != nil {
		state.Indexes = g.gateway.ShareSlots()
	}
	err := handover.SendJSON(g.conn, "node", state, files...)
	handover.CloseAll(files[:len(g.workers)])
	for _, t := range g.devices() {
		if err == nil {
			body := t.ExportPeers(g.peers)
			err = g.conn.Send("peers", body)
			clear(body)
		}
	}
	if err == nil {
		err = g.await("ready")
	}
	if err != nil {
		return err
	}
	return g.conn.Send("hints", g.table.ExportHints(clock.Now()))
}

func (t *tunnelDevice) state() tunnelState {
	s := tunnelState{ID: t.ID, Name: t.name, Index: t.tun.index, MTU: t.MTU.Load(), Port: t.port, AnyPort: t.anyPort, Mark: t.mark, Writer: t.tun.writer >= 0}
	s.PrivateKey, _ = t.Keys()
	if t.tun.uso != nil {
		s.NoUSO = t.tun.uso.Error()
	}
	return s
}

func (g *giving) giveBuckets() error {
	// An empty step first, so that no packet waits while the hints are read.
	if err := g.give(0, 0); err != nil {
		return err
	}
	g.conn.Timeout = min(stepTimeout, max(g.conn.Timeout, time.Second))
	weights := make([]int, len(g.owners))
	g.all(func(w *worker) {
		w.setSuccessor(g.streams[w.id])
		for id, b := range w.buckets {
			if b != nil {
				weights[id] = b.flows.Size() + peerWeight*len(g.peers[id])
			}
		}
	})
	for first := 0; first < len(weights); {
		end, weight := first+1, weights[first]
		for ; end < min(len(weights), first+bucketsPerStep) && weight+weights[end] <= flowsPerStep; end++ {
			weight += weights[end]
		}
		if err := g.give(first, end); err != nil {
			return fmt.Errorf("hand over bucket %d: %w", first, err)
		}
		first = end
	}
	// The hints again, with what was learned meanwhile.
	if err := g.conn.Send("tables", g.table.ExportHints(clock.Now())); err != nil {
		return err
	}
	return g.await("swapped")
}

// give hands over the buckets from first up to end. Their owners hold their
// packets until the successor has them, and stream them over from then on.
func (g *giving) give(first, end int) error {
	buckets := make([]*bucket, end-first)
	g.all(func(w *worker) {
		var leaving []*bucket
		for i, b := range w.buckets[first:end] {
			if b != nil {
				w.relay.Collect(&b.flows)
				buckets[i], leaving = b, append(leaving, b)
			}
		}
		w.letGo(leaving)
	})
	if slices.Contains(buckets, nil) {
		return errClosed // a worker has failed
	}
	g.given = append(g.given, buckets...)

	body, files := handover.Append(nil, []uint32{uint32(first), uint32(end)}), []int(nil)
	for i, b := range buckets {
		var state []byte
		state, files = b.flows.Export(nil, files)
		state = tunnel.Export(state, g.peers[first+i])
		body = handover.Append(body, state)
		clear(state)
	}
	defer clear(body)
	if err := g.conn.Send("buckets", body, files...); err != nil {
		return err
	}
	if err := g.await("adopted"); err != nil {
		return err
	}
	g.all(func(w *worker) {
		for id := first; id < end; id++ {
			if int(w.route[id]) == w.id {
				w.successor.gone[id] = true
				if w.tunnels != nil {
					w.tunnels.ForwardStaged(g.peers[id])
				}
			}
		}
		w.replay()
	})
	return nil
}

func (w *worker) setSuccessor(s *stream) {
	w.successor = s
	if w.tunnels == nil {
		return
	}
	if w.tunnels.Successor = s; s == nil {
		w.tunnels.Successor = nil
	}
}

// inlets are the sockets of w that belong to no bucket.
func (w *worker) inlets() (all []*engine.Socket) {
	for _, in := range slices.Concat(w.listeners[:], w.tuns[:]) {
		if in != nil {
			all = append(all, &in.Socket)
		}
	}
	return all
}

// stopReading leaves the listeners and TUNs to the successor. Packets wait in
// the kernel until it has handled those that were streamed.
func (g *giving) stopReading() error {
	for some := range slices.Chunk(g.given, bucketsPerStep) {
		g.all(func(w *worker) {
			for _, b := range some {
				if int(w.route[b.flows.ID]) == w.id {
					w.relay.Collect(&b.flows) // what our programs forwarded until the swap
				}
			}
		})
	}
	g.all(func(w *worker) {
		inlets := w.inlets()
		for _, s := range inlets {
			w.engine.Unwatch(s)
		}
		w.until(func() bool { return !slices.ContainsFunc(inlets, (*engine.Socket).Watched) })
	})
	g.all((*worker).takeHandoffs)
	counters := counterState{Moves: g.moves, Workers: make([]workerState, len(g.workers))}
	if g.gateway != nil {
		counters.TunDrops = g.gateway.tunDrops
		for deadline := time.Now().Add(handshakePatience); !g.gateway.Idle() && time.Now().Before(deadline); {
			time.Sleep(100 * time.Microsecond)
		}
	}
	if err := g.closeStreams(); err != nil { // first, so that nothing goes over once it is counted
		return err
	}
	g.all(func(w *worker) { counters.Workers[w.id] = w.exportCounters() })
	counters.abandonStaged()
	if err := handover.SendJSON(g.conn, "switch", counters); err != nil {
		return err
	}
	return g.await("reading")
}

func (g *giving) closeStreams() (err error) {
	if g.open {
		g.open = false
		g.all(func(w *worker) { w.setSuccessor(nil) })
		for _, s := range g.streams {
			err = errors.Join(err, s.finish())
		}
	}
	return err
}

// takeBack undoes a hand-over, once the successor is gone. Flows go on where
// they were; peers whose keys it may have had get new ones.
func (g *giving) takeBack() {
	_ = g.closeStreams() // nobody reads them
	if g.gateway != nil {
		g.gateway.OwnSlots()
	}
	// The packets of buckets that are not back yet are held.
	for some := range slices.Chunk(g.given, bucketsPerStep) {
		g.all(func(w *worker) {
			for _, b := range some {
				if int(w.route[b.flows.ID]) == w.id {
					w.attach(b)
					if w.tunnels != nil {
						w.tunnels.Rekey(g.peers[b.flows.ID])
					}
				}
			}
		})
	}
	g.all(func(w *worker) {
		w.replay()
		w.watchInlets()
		if w.id < len(g.streams) {
			w.drops[drop.UpgradeFailed] += g.streams[w.id].packets
		}
	})
}

// watchInlets starts reading the listeners and TUNs that w does not read.
func (w *worker) watchInlets() {
	for _, s := range w.inlets() {
		if !s.Watched() {
			w.read(s)
		}
	}
}
