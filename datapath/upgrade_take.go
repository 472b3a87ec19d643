package datapath

import (
	"errors"
	"fmt"
	"slices"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/relay"
	"weir/datapath/internal/tunnel"
	"weir/internal/clock"
	"weir/internal/handover"
	"weir/internal/spec"
)

// taking is a hand-over, in the new process.
type taking struct {
	streams []int
	resume  func() // the handshakes
}

// inherit follows the start of the workers, which have no buckets yet and read nothing.
func (n *Node) inherit() error {
	conn := n.config.Predecessor
	state, files, err := handover.ReceiveJSON[nodeState](conn, "node")
	if err != nil {
		return err
	}
	workers := len(n.workers)
	if state.Workers != workers || len(state.Owners) != len(n.owners) {
		return fmt.Errorf("the running node has %d workers and %d buckets, not %d and %d", state.Workers, len(state.Owners), workers, len(n.owners))
	}
	want := workers * (1 + len(state.Listeners))
	for i := range state.Tunnels {
		want += state.Tunnels[i].files(workers)
	}
	if len(files) != want || int(slices.Max(state.Owners)) >= workers {
		return handover.ErrDamaged
	}
	next := func(count int) (some []int) {
		some, files = files[:count:count], files[count:]
		return some
	}
	n.taking = &taking{streams: next(workers)}
	n.owners, n.table = state.Owners, relay.InheritTable(state.Slots)
	n.all(func(w *worker) {
		w.standby = true
		copy(w.route, n.owners)
		clear(w.buckets)
		w.relay.SetTable(n.table)
	})
	if err := n.steerAll(); err != nil {
		return err
	}
	for _, s := range state.Listeners {
		if err := n.inheritListener(s, next(workers)); err != nil {
			return err
		}
	}
	if len(state.Tunnels) > 0 || state.Indexes != nil { // it has the counts of tunnels that are gone
		n.startGateway()
		n.gateway.InheritSlots(state.Indexes)
	}
	for i := range state.Tunnels {
		s := &state.Tunnels[i]
		if err := n.inheritTunnel(s, next(s.files(workers))); err != nil {
			return fmt.Errorf("tunnel %s: %w", s.Name, err)
		}
	}
	return nil
}

func (n *Node) steerAll() error {
	if n.config.Steering == nil {
		return nil
	}
	moves := make([]spec.Move, len(n.owners))
	for b, owner := range n.owners {
		moves[b] = spec.Move{Bucket: b, To: int(owner)}
	}
	return n.config.Steering.Assign(moves)
}

func (n *Node) inheritListener(s listenerState, sockets []int) error {
	if s.ID < 0 || s.ID >= len(n.listeners) {
		return handover.ErrDamaged
	}
	l := &listener{id: s.ID, addr: s.Address, tunnel: s.Tunnel, sockets: sockets, fragments: engine.Fragments(s.Fragments)}
	n.listeners[l.id] = l
	if l.tunnel == 0 {
		n.all(func(w *worker) { w.watch(l) })
	}
	return n.steer(l)
}

func (n *Node) inheritTunnel(s *tunnelState, files []int) error {
	if s.ID < 1 || s.ID > spec.MaxTunnels {
		return handover.ErrDamaged
	}
	t := &tunnelDevice{
		Device: n.gateway.NewDevice(s.ID), name: s.Name, tun: &tun{queues: files[:len(n.workers)], writer: -1, index: s.Index},
		port: s.Port, anyPort: s.AnyPort, mark: s.Mark,
	}
	t.MTU.Store(s.MTU)
	if s.Writer {
		t.tun.writer = files[len(n.workers)]
	}
	if s.NoUSO != "" {
		t.tun.uso = errors.New(s.NoUSO)
	}
	for _, l := range n.listeners {
		if l != nil && l.tunnel == t.ID {
			t.listeners = append(t.listeners, l)
		}
	}
	body, _, err := n.config.Predecessor.Receive("peers")
	if err != nil {
		return err
	}
	defer clear(body)
	routes, err := t.ImportPeers(&s.PrivateKey, body)
	if err == nil {
		err = n.useTUN(t)
	}
	if err != nil {
		return err
	}
	n.gateway.devices = append(n.gateway.devices, t)
	n.all(func(w *worker) { w.watchTunnel(t) })
	n.complete(t, tunnel.Outcome{Routed: routes})
	return nil
}

// TakeOver receives the predecessor's flows, keys and counters, and then reads
// its sockets. The node must have its services by now. swap puts this process's
// BPF programs in place. After an error the process must end without Close,
// since the predecessor still uses what they share.
func (n *Node) TakeOver(swap func() error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	conn := n.config.Predecessor
	streamed := make(chan error, len(n.workers))
	for i, fd := range n.taking.streams {
		stream, err := handover.Open(fd)
		if err != nil {
			return err
		}
		go func() { streamed <- n.workers[i].takeStream(stream) }()
	}
	if err := conn.Send("ready", nil); err != nil {
		return err
	}
	if err := n.takeHints("hints"); err != nil {
		return err
	}
	for next := 0; next < len(n.owners); {
		var err error
		if next, err = n.takeBuckets(next); err != nil {
			return err
		}
	}
	if err := n.takeHints("tables"); err != nil {
		return err
	}
	if err := swap(); err != nil {
		return err
	}
	if err := conn.Send("swapped", nil); err != nil {
		return err
	}
	counters, _, err := handover.ReceiveJSON[counterState](conn, "switch")
	if err != nil {
		return err
	}
	for range n.workers {
		if err := <-streamed; err != nil {
			return err
		}
	}
	return n.startReading(&counters)
}

func (n *Node) takeHints(message string) error {
	body, _, err := n.config.Predecessor.Receive(message)
	if err != nil {
		return err
	}
	return n.table.ImportHints(clock.Now(), body)
}

// takeBuckets adopts the buckets from first on that the next message has.
func (n *Node) takeBuckets(first int) (end int, err error) {
	body, files, err := n.config.Predecessor.Receive("buckets")
	if err != nil {
		return 0, err
	}
	defer clear(body)
	s := handover.Sections{Rest: body}
	span := handover.Take[uint32](&s)
	if len(span) != 2 || int(span[0]) != first || span[1] < span[0] || int(span[1]) > len(n.owners) {
		return 0, handover.ErrDamaged
	}
	var devices [spec.MaxTunnels + 1]*tunnel.Device
	for _, t := range n.devices() {
		devices[t.ID] = t.Device
	}
	buckets := make([]*bucket, span[1]-span[0])
	peers := make([][]tunnel.Numbered, len(buckets))
	for i := range buckets {
		state := handover.Take[byte](&s)
		b, parts := &bucket{flows: relay.Bucket{ID: uint16(first + i)}}, handover.Sections{Rest: state, Err: s.Err}
		if files, err = b.flows.Import(&parts, files, n.table, &n.config.Key); err == nil && n.gateway != nil {
			peers[i], err = n.gateway.Import(&parts, b.flows.ID, &devices)
		}
		clear(state)
		if err != nil {
			return 0, fmt.Errorf("bucket %d: %w", b.flows.ID, err)
		}
		buckets[i] = b
	}
	n.all(func(w *worker) {
		for i, b := range buckets {
			if int(w.route[b.flows.ID]) == w.id {
				w.attach(b)
				w.relay.Inherit(&b.flows)
				if w.tunnels != nil {
					w.tunnels.Inherit(peers[i])
				}
			}
		}
	})
	return int(span[1]), n.config.Predecessor.Send("adopted", nil)
}

func (n *Node) startReading(counters *counterState) error {
	if len(counters.Workers) != len(n.workers) {
		return handover.ErrDamaged
	}
	n.moves += counters.Moves
	if n.gateway != nil {
		n.gateway.tunDrops += counters.TunDrops
		n.taking.resume = n.gateway.Pause()
	}
	n.all((*worker).takeHandoffs) // of streamed packets, which must not be overtaken
	n.all(func(w *worker) {
		w.importCounters(&counters.Workers[w.id])
		w.standby = false
		w.watchInlets()
	})
	return n.config.Predecessor.Send("reading", nil)
}

// Commit follows TakeOver, once the predecessor can no longer take anything
// back. Until then handshakes wait.
func (n *Node) Commit() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.taking != nil && n.taking.resume != nil {
		n.gateway.OwnSlots()
		n.taking.resume()
	}
	n.taking = nil
}
