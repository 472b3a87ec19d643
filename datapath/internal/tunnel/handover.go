package tunnel

import (
	"sync"
	"sync/atomic"

	"weir/datapath/internal/engine"
	"weir/internal/drop"
	"weir/internal/spec"
)

// During an upgrade two processes serve the same tunnels, each with its own
// buckets. These are the rules that keep them apart.

// Successor takes the packets that are no longer this process's to handle.
type Successor interface {
	Has(bucket uint16) bool
	Forward(kind engine.Kind, socket uint32, p *engine.Packet)
}

// slotRule limits the indexes that a process draws: the old one takes even
// slots, and the new one odd slots that the old one did not hold.
type slotRule struct {
	parity uint32
	taken  []byte // a bit for each slot
}

// upgrading is a Gateway's state for upgrades.
type upgrading struct {
	rule   atomic.Pointer[slotRule]
	paused sync.RWMutex // the pool holds it to read
}

func (u *upgrading) mayDraw(index uint32) bool {
	r, slot := u.rule.Load(), index%spec.IndexSlots
	return r == nil || slot%2 == r.parity && (int(slot/8) >= len(r.taken) || r.taken[slot/8]&(1<<(slot%8)) == 0)
}

// ShareSlots starts an upgrade in the old process. The result is for InheritSlots.
func (g *Gateway) ShareSlots() (taken []byte) {
	g.paused.Lock() // no index is being drawn
	g.rule.Store(&slotRule{parity: 0})
	g.paused.Unlock()
	taken = make([]byte, spec.IndexSlots/8)
	for slot := range g.sessions {
		if g.sessions[slot].Load() != nil {
			taken[slot/8] |= 1 << (slot % 8)
		}
	}
	return taken
}

// InheritSlots starts an upgrade in the new process.
func (g *Gateway) InheritSlots(taken []byte) { g.rule.Store(&slotRule{parity: 1, taken: taken}) }

// OwnSlots ends an upgrade, in the process that remains.
func (g *Gateway) OwnSlots() { g.rule.Store(nil) }

// Pause stops the pool until resume is called. While the old process may still
// take the peers back, the new one must accept no initiation that the old one
// has not seen: that would leave the old one open to its replay.
func (g *Gateway) Pause() (resume func()) {
	g.paused.Lock()
	return g.paused.Unlock
}

// Idle reports whether no handshake is in the pool or on its way to an owner.
func (g *Gateway) Idle() bool { return g.inFlight.Load() == 0 }

// forwardHandshake gives the successor the message that h began with, as the
// peer has gone there meanwhile.
func (w *Worker) forwardHandshake(h *handshake) {
	socket := w.Ports[h.device.ID].V6
	if h.from.remote.IP.Is4() {
		socket = w.Ports[h.device.ID].V4
	}
	switch {
	case h.step == stepInitiate: // its retry timer has gone along
	case h.failed != drop.None:
		w.Counts.Staged--
		w.dropHandshake(h, h.failed)
	case h.step == stepRespond:
		w.Counts.Staged--
		w.forward(socket.ID, h.initiation[:], &h.from)
	default:
		w.Counts.Staged--
		w.forward(socket.ID, h.response[:], &h.from)
	}
	if h.step != stepFinish {
		w.gateway.retire(h.session)
	}
	*h = handshake{}
	w.gateway.inFlight.Add(-1)
}

func (w *Worker) forward(listener uint32, msg []byte, from *arrival) {
	w.segment = engine.Packet{Data: msg, Segment: len(msg), Remote: from.remote, Local: from.local, TOS: from.tos}
	w.Successor.Forward(engine.Listener, listener, &w.segment)
}

// ForwardStaged sends what waits for the keys of peers that have gone after them.
func (w *Worker) ForwardStaged(peers []Numbered) {
	for _, n := range peers {
		for _, r := range n.peer.staged {
			w.unstage(r)
			w.Successor.Forward(engine.TUN, uint32(n.peer.device.ID), &engine.Packet{Data: r.data, Segment: len(r.data)})
		}
		n.peer.staged = nil
	}
}

// Rekey takes back peers whose keys another process has held. Nobody knows how
// far it counted, so the keys are erased and never used again.
func (w *Worker) Rekey(peers []Numbered) {
	for _, n := range peers {
		p := n.peer
		active := p.current != nil && *w.Now-p.traversed < rejectAfter || p.next != nil || p.opening != nil
		w.forgetKeys(p)
		if p.quietUntil = 0; active {
			w.initiate(p)
		}
	}
}

// Inherit starts the timers of imported peers, on their owner.
func (w *Worker) Inherit(peers []Numbered) {
	for _, n := range peers {
		w.schedule(n.peer)
	}
}
