// Package anycast puts a node's virtual addresses on the host, and has routers
// send traffic to them for as long as the node can serve it.
//
// A child process, the speaker, talks to the routers. It withdraws everything
// when the last copy of its pipe closes, so no route outlives the daemon, and
// yet the pipe can pass to a new daemon with no route lost.
package anycast

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"weir/anycast/internal/address"
	"weir/anycast/internal/gate"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Host is the rest of the daemon. It is asked several times a second, and
// must answer at once however busy the workers are.
type Host interface {
	// Backends counts a service's healthy backends, and those not yet probed.
	Backends(service string) (healthy, unknown int)
	// Tunnel returns why a tunnel cannot serve, or nil.
	Tunnel(name string) error
	// Check returns the standing result of a check, if there is one yet.
	Check(spec.Check) (known bool, failure error)
	// Packets is a running count of the node's traffic. It is asked for only
	// during a drain, and may wait for the workers.
	Packets() uint64
}

// Options is what a Node needs besides its configuration.
type Options struct {
	// Owner marks the addresses that the node adds. It must be the same after
	// a restart, and differ from that of every other daemon on the host.
	Owner string
	// SpeakerArgs are the arguments with which this program calls Speak.
	SpeakerArgs []string
	Host        Host
	Log         *slog.Logger
}

// Node is a node's presence in the network. It is safe for concurrent use,
// except that one goroutine at a time may pause, resume or end it.
type Node struct {
	options  Options
	owner    address.Owner
	snapshot atomic.Pointer[stats.Anycast]
	stopLoop func() // nil while paused

	mu        sync.Mutex
	config    spec.Anycast
	incoming  *spec.Anycast // of a reload under way
	paused    bool
	stopping  bool
	prefixes  map[netip.Prefix]*prefix
	drain     gate.Drain
	lastOut   time.Time // when a router last had a route of ours
	addresses addresses
	link      link
}

// prefix is the state of one prefix.
type prefix struct {
	Gate gate.Gate `json:"gate"`
	// Out says that the speaker was last told to announce it.
	Out   bool      `json:"out"`
	Shown string    `json:"shown"` // the state that users see
	Since time.Time `json:"since"`
}

func newNode(c spec.Anycast, o Options) *Node {
	return &Node{
		options: o, owner: address.OwnerNamed(o.Owner), config: c, paused: true,
		prefixes: map[netip.Prefix]*prefix{}, drain: gate.Drain{Phase: gate.Enabled},
		addresses: addresses{retiring: map[netip.Addr]time.Time{}},
	}
}

// New adds the addresses, so that listeners can bind, and removes any others
// that a killed daemon left. The node is paused: call Resume once the rest of
// the daemon serves.
func New(c spec.Anycast, o Options) (*Node, error) {
	n := newNode(c, o)
	if err := n.keepAddresses(time.Now()); err != nil {
		_ = Sweep(o.Owner) // it would only fail in the same way
		return nil, err
	}
	return n, nil
}

// Sweep removes the owner's addresses. A daemon with no Node calls it, in case
// a killed one had.
func Sweep(owner string) error {
	_, err := address.OwnerNamed(owner).Keep(nil)
	return err
}

// Resume starts or restarts the node's work. The first call fails if the
// speaker cannot do as configured; later, such faults are logged and retried.
func (n *Node) Resume() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.paused {
		return nil
	}
	first := n.link.started.IsZero()
	n.link.sentAt = time.Time{} // another daemon may have given orders meanwhile
	n.step()
	if first && n.link.failure != nil {
		return n.link.failure
	}
	n.paused = false
	quit := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() { n.loop(quit) })
	n.stopLoop = func() {
		close(quit)
		running.Wait()
	}
	return nil
}

// halt stops the loop, and returns with n.mu held.
func (n *Node) halt() {
	if n.stopLoop != nil {
		n.stopLoop()
		n.stopLoop = nil
	}
	n.mu.Lock()
	n.paused = true
}

// Stats is the state as of a moment ago. It never waits for the speaker.
func (n *Node) Stats() stats.Anycast {
	if s := n.snapshot.Load(); s != nil {
		return *s
	}
	return stats.Anycast{}
}

// Drain tags the routes with GRACEFUL_SHUTDOWN, and later withdraws them.
// Called again, it changes only the reason. A drain that is restored before
// the first Resume lets nothing be announced at all.
func (n *Node) Drain(reason string, since time.Time) {
	n.mu.Lock()
	defer n.mu.Unlock()
	out := false
	for _, p := range n.prefixes {
		out = out || p.Out
	}
	if n.drain.Phase == gate.Enabled {
		n.drain.Begin(time.Now(), out)
	}
	n.drain.Reason, n.drain.Since = reason, since
	n.stepUnlessPaused()
}

// Enable ends a drain. Healthy prefixes are announced at once.
func (n *Node) Enable() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.stopping {
		n.drain = gate.Drain{Phase: gate.Enabled}
		n.stepUnlessPaused()
	}
}

// Withdraw takes every route back for good, and returns when traffic has gone
// or the stop timeout has passed. The daemon serves on meanwhile.
func (n *Node) Withdraw() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.paused {
		return
	}
	began := time.Now()
	expected := began.Sub(n.lastOut) < n.config.StopTimeout
	n.stopping = true
	n.drain.Begin(began, false)
	n.drain.Reason = "the daemon is stopping"
	n.step()
	for expected && n.drain.Phase != gate.Drained {
		if time.Since(began) >= n.config.StopTimeout {
			n.options.Log.Warn("stopping although packets still arrive", "waited", n.config.StopTimeout)
			return
		}
		n.mu.Unlock()
		time.Sleep(tick / 4)
		n.mu.Lock()
	}
}

// Hush ends the speaker, and with it every route, at once. The addresses stay,
// and the Host is asked nothing more.
func (n *Node) Hush() {
	n.halt()
	defer n.mu.Unlock()
	n.link.stop()
}

// Close is Hush, and then removes the addresses that the node added. After
// Release neither does anything.
func (n *Node) Close() {
	n.Hush()
	if n.link.released {
		return
	}
	if err := Sweep(n.options.Owner); err != nil {
		n.options.Log.Warn("could not remove the virtual addresses", "error", err)
	}
}

// addresses is the state of the virtual addresses.
type addresses struct {
	checked time.Time
	missing []netip.Addr
	failure error
	// retiring have left the configuration, and stay until routers have caught up.
	retiring map[netip.Addr]time.Time
}

func addressesOf(c *spec.Anycast) (all []netip.Addr) {
	for i := range c.Prefixes {
		all = append(all, c.Prefixes[i].Addresses...)
	}
	return all
}

func (n *Node) keepAddresses(now time.Time) error {
	want := addressesOf(&n.config)
	if n.incoming != nil {
		want = append(want, addressesOf(n.incoming)...)
	}
	for a, until := range n.addresses.retiring {
		if now.Before(until) {
			want = append(want, a)
		} else {
			delete(n.addresses.retiring, a)
		}
	}
	missing, err := n.owner.Keep(want)
	if errors.Is(err, unix.EPERM) {
		err = fmt.Errorf("%w; virtual addresses need root or CAP_NET_ADMIN", err)
	}
	n.addresses.checked, n.addresses.missing = now, missing
	return err
}
