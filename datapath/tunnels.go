package datapath

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/tunnel"
	"weir/internal/spec"
	"weir/internal/stats"
)

// tunnelDevice is a tunnel and its descriptors.
type tunnelDevice struct {
	*tunnel.Device
	name      string
	tun       *tun
	steered   bool
	listeners []*listener
	port      uint16
	anyPort   bool // port was our choice
	mark      uint32
}

// gateway is the node's state for tunnels. It comes with the first.
type gateway struct {
	*tunnel.Gateway
	devices  []*tunnelDevice
	tunDrops uint64 // of devices that are gone
	stop     chan struct{}
	pool     sync.WaitGroup
}

// handshakeNice lets a worker win its CPU from a storm of handshakes.
const handshakeNice = 5

func (n *Node) startGateway() {
	g := &gateway{Gateway: tunnel.NewGateway(len(n.owners), n.config.Steering), stop: make(chan struct{})}
	n.gateway = g
	refusals := make([]error, len(n.workers))
	n.all(func(w *worker) {
		w.joinGateway(g.Gateway)
		refusals[w.id] = w.engine.Register()
	})
	for _, err := range refusals {
		if err != nil && n.engine != spec.EngineMmsg {
			n.fallBack(stats.Fallback{Feature: "registered buffers", Using: "plain writes to the TUN", Cause: err.Error()})
		}
	}
	for range n.workers {
		g.pool.Go(func() {
			runtime.LockOSThread()                                    // for good: the priority is the thread's
			_ = unix.Setpriority(unix.PRIO_PROCESS, 0, handshakeNice) // refused only if we are nicer already
			g.Serve(g.stop)
		})
	}
}

// stopHandshakes comes before the workers stop, as the pool rings their bells.
func (n *Node) stopHandshakes() {
	if n.gateway != nil {
		close(n.gateway.stop)
		n.gateway.pool.Wait()
	}
}

func (n *Node) devices() []*tunnelDevice {
	if n.gateway == nil {
		return nil
	}
	return n.gateway.devices
}

func (n *Node) device(name string) (*tunnelDevice, error) {
	if n.closed {
		return nil, errClosed
	}
	for _, t := range n.devices() {
		if t.name == name {
			return t, nil
		}
	}
	return nil, fmt.Errorf("tunnel %s: %w", name, unix.ENODEV)
}

// AddTunnel creates a WireGuard interface. Its addresses, routes and MTU are
// the caller's to set; mtu here only bounds the padding.
func (n *Node) AddTunnel(name string, mtu int, initial spec.TunnelChange) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errClosed
	}
	if n.gateway == nil {
		n.startGateway()
	}
	id := 1
	for slices.ContainsFunc(n.devices(), func(t *tunnelDevice) bool { return t.ID == id }) {
		id++
	}
	if id > spec.MaxTunnels {
		return fmt.Errorf("a node has at most %d tunnels: %w", spec.MaxTunnels, unix.ENOSPC)
	}
	t := &tunnelDevice{Device: n.gateway.NewDevice(id), name: name}
	t.MTU.Store(int32(mtu))
	if err := n.openTunnel(t, &initial); err != nil {
		n.closeTunnel(t)
		return err
	}
	n.gateway.devices = append(n.gateway.devices, t)
	// With the peers in place first, no early handshake is taken for a stranger's.
	outcome := t.Change(&initial)
	n.together(func(w *worker) { w.watchTunnel(t) })
	n.complete(t, outcome)
	return nil
}

func (n *Node) openTunnel(t *tunnelDevice, c *spec.TunnelChange) (err error) {
	if err := t.Check(c); err != nil {
		return err
	}
	if t.tun, err = openTUN(t.name, len(n.workers), n.config.Steering != nil); err != nil {
		return err
	}
	if err := n.useTUN(t); err != nil {
		return err
	}
	var port uint16
	if c.ListenPort != nil {
		port = *c.ListenPort
	}
	if c.FwMark != nil {
		t.mark = *c.FwMark
	}
	return n.bindTunnel(t, port, t.mark)
}

func (n *Node) useTUN(t *tunnelDevice) error {
	if t.USO = t.tun.uso == nil; !t.USO {
		n.fallBack(stats.Fallback{Feature: "UDP segmentation on the TUN", Using: "single datagrams", Cause: "it needs Linux 6.2: " + t.tun.uso.Error()})
	}
	if n.config.Steering != nil {
		if err := n.config.Steering.AddTunnel(t.ID, t.tun.queues[0]); err != nil {
			return fmt.Errorf("steer %s: %w", t.name, err)
		}
		t.steered = true
	}
	return nil
}

// closeTunnel closes a tunnel that no worker watches.
func (n *Node) closeTunnel(t *tunnelDevice) {
	n.closeListeners(t.listeners)
	if t.steered {
		if err := n.config.Steering.RemoveTunnel(t.ID); err != nil {
			n.config.Log.Warn("stop steering a tunnel", "tunnel", t.name, "error", err)
		}
	}
	if t.tun != nil {
		n.gateway.tunDrops += t.tun.drops()
		t.tun.close()
	}
}

func (n *Node) closeListeners(listeners []*listener) {
	for _, l := range listeners {
		n.closeListener(l)
	}
}

// bindTunnel gives t new listeners, or leaves it as it is. Port 0 picks one.
func (n *Node) bindTunnel(t *tunnelDevice, port uint16, mark uint32) (err error) {
	chosen := port
	if port == 0 {
		if chosen, err = freePort(); err != nil {
			return err
		}
	}
	var listeners []*listener
	for _, wildcard := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		l, err := n.listen(netip.AddrPortFrom(wildcard, chosen), t.ID)
		if errors.Is(err, unix.EAFNOSUPPORT) {
			n.fallBack(stats.Fallback{Feature: "IPv6 endpoints", Using: "IPv4 only", Cause: err.Error()})
			continue
		}
		if err != nil {
			n.closeListeners(listeners)
			return err
		}
		listeners = append(listeners, l)
	}
	err = eachSocket(listeners, func(l *listener, fd int) error {
		return engine.SetFragments(fd, l.addr.Addr().Is4(), engine.FragmentAnywhere)
	})
	if err == nil && mark != 0 {
		err = setMark(listeners, mark)
	}
	if err != nil {
		n.closeListeners(listeners)
		return err
	}
	t.listeners, t.port, t.anyPort, t.mark = listeners, chosen, port == 0, mark
	return nil
}

// freePort asks the kernel for a port that is free in both families.
func freePort() (uint16, error) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	name := unix.Sockaddr(&unix.SockaddrInet6{})
	if err != nil {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		name = &unix.SockaddrInet4{}
	}
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		if err = unix.Bind(fd, name); err == nil {
			name, err = unix.Getsockname(fd)
		}
	}
	if err != nil {
		return 0, fmt.Errorf("pick a port: %w", err)
	}
	if v6, ok := name.(*unix.SockaddrInet6); ok {
		return uint16(v6.Port), nil
	}
	v4, _ := name.(*unix.SockaddrInet4)
	return uint16(v4.Port), nil
}

func eachSocket(listeners []*listener, do func(l *listener, fd int) error) error {
	for _, l := range listeners {
		for _, fd := range l.sockets {
			if err := do(l, fd); err != nil {
				return fmt.Errorf("set up %s: %w", l.addr, err)
			}
		}
	}
	return nil
}

func setMark(listeners []*listener, mark uint32) error {
	return eachSocket(listeners, func(_ *listener, fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(mark))
	})
}

// ChangeTunnel edits a tunnel, whole or not at all. Peers that it does not
// name are not disturbed.
func (n *Node) ChangeTunnel(name string, c spec.TunnelChange) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	t, err := n.device(name)
	if err != nil {
		return err
	}
	if err := t.Check(&c); err != nil {
		return err
	}
	mark := t.mark
	if c.FwMark != nil {
		mark = *c.FwMark
	}
	if p := c.ListenPort; p != nil && *p != t.port && (*p != 0 || !t.anyPort) {
		old := t.listeners
		if err := n.bindTunnel(t, *p, mark); err != nil {
			return err
		}
		n.together(func(w *worker) { w.watchPort(t) })
		n.all(func(w *worker) {
			for _, l := range old {
				w.unwatch(l)
			}
		})
		n.closeListeners(old)
	} else if mark != t.mark {
		if err := setMark(t.listeners, mark); err != nil {
			return err
		}
		t.mark = mark
	}
	n.complete(t, t.Change(&c))
	return nil
}

// peersPerCall is how many peers a worker deals with between two batches of packets.
const peersPerCall = 512

// complete takes a change to the peers' owners and to the kernel.
func (n *Node) complete(t *tunnelDevice, o tunnel.Outcome) {
	for edits := range slices.Chunk(o.Edits, peersPerCall) {
		n.all(func(w *worker) {
			for i := range edits {
				if w.buckets[edits[i].Peer.Bucket()] != nil {
					w.tunnels.Apply(&edits[i])
				}
			}
		})
	}
	if !t.steered {
		return
	}
	if err := errors.Join(n.config.Steering.RemoveRoutes(t.ID, o.Unrouted), n.config.Steering.AddRoutes(t.ID, o.Routed)); err != nil {
		n.fallBack(stats.Fallback{Feature: "steering of " + t.name, Using: "hand-offs for some peers", Cause: err.Error()})
	}
}

// SetTunnelMTU follows a change of the interface's MTU.
func (n *Node) SetTunnelMTU(name string, mtu int) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	t, err := n.device(name)
	if err == nil {
		t.MTU.Store(int32(mtu))
	}
	return err
}

// RemoveTunnel erases a tunnel's keys and deletes its interface.
func (n *Node) RemoveTunnel(name string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	t, err := n.device(name)
	if err != nil {
		return err
	}
	n.complete(t, tunnel.Outcome{Edits: t.Change(&spec.TunnelChange{ReplacePeers: true, PrivateKey: new(spec.Key)}).Edits})
	n.all(func(w *worker) { w.unwatchTunnel(t) })
	n.closeTunnel(t)
	n.gateway.devices = slices.DeleteFunc(n.gateway.devices, func(other *tunnelDevice) bool { return other == t })
	return nil
}
