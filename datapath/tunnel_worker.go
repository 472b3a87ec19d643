package datapath

import (
	"weir/datapath/internal/engine"
	"weir/datapath/internal/queue"
	"weir/datapath/internal/tunnel"
	"weir/internal/drop"
)

// tunnelHost is a worker as a tunnel.Host.
type tunnelHost worker

func (h *tunnelHost) Bucket(id uint16) *tunnel.Bucket {
	if b := h.buckets[id]; b != nil && !b.leaving {
		return &b.peers
	}
	return nil
}

func (h *tunnelHost) Pass(bucket uint16, kind engine.Kind, socket uint32, p *engine.Packet) {
	(*worker)(h).pass(int(bucket), queue.Origin{Kind: kind, Socket: socket}, p)
}

func (h *tunnelHost) InboxOf(bucket uint16) *tunnel.Inbox {
	return &h.node.workers[h.route[bucket]].handshakes
}

func (w *worker) joinGateway(g *tunnel.Gateway) {
	w.handshakes.Ring = w.bell.Ring
	w.tunnels = g.NewWorker(tunnel.Config{
		ID: w.id, Host: (*tunnelHost)(w), Wire: w.out, Inbox: &w.handshakes, Now: &w.now, Drops: &w.drops, Journal: w.journal,
	})
}

func (w *worker) watchTunnel(t *tunnelDevice) {
	q := &inlet{Socket: engine.Socket{FD: t.tun.queues[w.id], ID: uint32(t.ID), Kind: engine.TUN}}
	w.read(&q.Socket)
	w.tuns[t.ID] = q
	w.tunnels.Ports[t.ID] = tunnel.Port{Device: t.Device, TUN: &q.Socket}
	if t.tun.writer >= 0 {
		w.tunnels.Ports[t.ID].TUN = &engine.Socket{FD: t.tun.writer, ID: q.ID, Kind: engine.TUN}
	}
	w.watchPort(t)
}

// watchPort makes the tunnel's listeners the ones that it sends from.
func (w *worker) watchPort(t *tunnelDevice) {
	port := &w.tunnels.Ports[t.ID]
	port.V4, port.V6 = nil, nil
	for _, l := range t.listeners {
		w.watch(l)
		s := w.listeners[l.id]
		s.tunnel = t.Device
		if l.addr.Addr().Is4() {
			port.V4 = &s.Socket
		} else {
			port.V6 = &s.Socket
		}
	}
}

func (w *worker) unwatchTunnel(t *tunnelDevice) {
	for _, l := range t.listeners {
		w.unwatch(l)
	}
	q := w.tuns[t.ID]
	w.engine.Unwatch(&q.Socket)
	w.until(func() bool { return !q.Watched() })
	w.tuns[t.ID], w.tunnels.Ports[t.ID] = nil, tunnel.Port{}
}

func (w *worker) dispatchToTunnel(from queue.Origin, p *engine.Packet) {
	switch l := w.listeners[from.Socket]; {
	case from.Kind == engine.TUN && w.tuns[from.Socket] != nil:
		w.tunnels.FromTUN(w.tunnels.Ports[from.Socket].Device, p)
	case from.Kind == engine.Listener && l != nil && l.tunnel != nil:
		w.tunnels.FromPeer(l.tunnel, from.Socket, p)
	default: // it closed while the packet was between workers
		w.refuse(p, from.Kind, drop.ListenerClosed)
	}
}

func (w *worker) takeHandshakes() {
	if w.tunnels != nil {
		w.tunnels.TakeHandshakes()
	}
}

// runPeerTimers goes back to the packets now and then, as peers that connected
// together are all due together.
func (w *worker) runPeerTimers() {
	if w.tunnels == nil {
		return
	}
	const peersPerTurn = 64
	room := peersPerTurn
	for _, b := range w.buckets {
		for b != nil && !w.stopping {
			if room -= w.tunnels.Tick(&b.peers, room); room > 0 {
				break
			}
			w.Settle()
			w.turn(0)
			room = peersPerTurn
		}
	}
}
