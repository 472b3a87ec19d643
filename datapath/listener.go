package datapath

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/tunnel"
	"weir/internal/drop"
	"weir/internal/spec"
	"weir/internal/stats"
)

// listener is one bound address, with a socket for each worker.
type listener struct {
	id        int
	addr      netip.AddrPort
	tunnel    int // 0 for a service
	sockets   []int
	steered   bool
	fragments engine.Fragments
}

// inlet is a worker's socket of a listener, or its queue of a TUN.
type inlet struct {
	engine.Socket
	tunnel   *tunnel.Device // of a tunnel's listener
	consumed int            // at least this much of the queue has been read: bytes of memory, or a TUN's packets
	drops    uint32         // the kernel's count, as far as it has been added to ours
}

// bindPatience covers the time for which a killed process's ring keeps its
// sockets bound.
const bindPatience = 2 * time.Second

// listen binds addr for every worker. No worker knows of it yet.
func (n *Node) listen(addr netip.AddrPort, tunnel int) (*listener, error) {
	l := &listener{id: slices.Index(n.listeners[:], nil), addr: addr, tunnel: tunnel}
	if l.id < 0 {
		return nil, fmt.Errorf("listen on %s: a node has at most %d listeners", addr, spec.MaxListeners)
	}
	n.listeners[l.id] = l
	if err := n.bind(l); err != nil {
		n.closeListener(l)
		return nil, fmt.Errorf("listen on %s: %w", addr, err)
	}
	return l, nil
}

func (n *Node) bind(l *listener) error {
	options := n.socketOptions()
	options.Shared, options.Local = true, l.addr.Addr().IsUnspecified()
	if err := n.checkFree(l); err != nil {
		return err
	}
	for range n.workers {
		fd, err := engine.Bind(l.addr, options)
		if err != nil {
			return err
		}
		l.sockets = append(l.sockets, fd)
	}
	if got := engine.MemoryOf(l.sockets[0]).ReceiveBuffer; got < options.Buffer {
		n.fallBack(stats.Fallback{
			Feature: "socket_buffer", Using: fmt.Sprintf("buffers of %d KiB", got>>10),
			Cause: "net.core.rmem_max is the limit without CAP_NET_ADMIN",
		})
	}
	return n.steer(l)
}

func (n *Node) steer(l *listener) error {
	if n.config.Steering == nil {
		return nil
	}
	err := n.config.Steering.AddListener(l.addr, l.tunnel, l.sockets)
	l.steered = err == nil
	return err
}

// checkFree binds without SO_REUSEPORT, which would let us join another
// program's sockets and take a share of its packets. That cannot tell anything
// where a listener of our own overlaps.
func (n *Node) checkFree(l *listener) error {
	for _, other := range n.listeners {
		if other == nil || other == l || !overlap(l.addr, other.addr) {
			continue
		}
		if other.addr == l.addr {
			return unix.EADDRINUSE
		}
		return nil
	}
	for deadline := time.Now().Add(bindPatience); ; time.Sleep(20 * time.Millisecond) {
		fd, err := engine.Bind(l.addr, engine.SocketOptions{})
		if err == nil {
			return unix.Close(fd)
		}
		if !errors.Is(err, unix.EADDRINUSE) || time.Now().After(deadline) {
			return err
		}
	}
}

func overlap(a, b netip.AddrPort) bool {
	return a.Port() == b.Port() && a.Addr().Is4() == b.Addr().Is4() &&
		(a.Addr() == b.Addr() || a.Addr().IsUnspecified() || b.Addr().IsUnspecified())
}

// closeListener closes a listener that no worker watches.
func (n *Node) closeListener(l *listener) {
	if l.steered {
		if err := n.config.Steering.RemoveListener(l.addr); err != nil {
			n.config.Log.Warn("stop steering a listener", "address", l.addr, "error", err)
		}
	}
	for _, fd := range l.sockets {
		_ = unix.Close(fd)
	}
	n.listeners[l.id] = nil
}

func (w *worker) watch(l *listener) {
	s := &inlet{Socket: engine.Socket{FD: l.sockets[w.id], ID: uint32(l.id), Kind: engine.Listener}}
	w.read(&s.Socket)
	w.listeners[l.id] = s
}

// read starts receiving from an inlet. Each has one reader at a time.
func (w *worker) read(s *engine.Socket) {
	if w.standby {
		return
	}
	if err := w.engine.Watch(s); err != nil {
		w.node.fail(fmt.Errorf("worker %d: %w", w.id, err))
	}
}

func (w *worker) unwatch(l *listener) {
	s := w.listeners[l.id]
	w.engine.Unwatch(&s.Socket)
	w.until(func() bool { return !s.Watched() })
	w.countDrops(s)
	w.listeners[l.id] = nil
}

func (w *worker) countDrops(s *inlet) {
	total := engine.MemoryOf(s.FD).Drops
	w.drops[drop.SocketFull] += uint64(total - s.drops)
	s.drops = total
}
