package tunnel

import (
	"sync"
	"time"

	"weir/datapath/internal/noise"
	"weir/internal/clock"
	"weir/internal/drop"
)

type step uint8

const (
	stepInitiate step = iota // write our initiation
	stepRespond              // answer the peer's initiation
	stepFinish               // read the peer's response
)

// handshake is one step of Diffie-Hellman work. It goes from a worker to the
// pool, back, and on to its peer's owner; whoever has it may change it.
type handshake struct {
	step     step
	device   *Device
	identity *noise.Identity
	inbox    *Inbox
	now      clock.Instant
	queued   time.Time
	from     arrival
	charged  bool // to its source's allowance

	peer       *Peer
	session    *session
	initiation noise.Initiation
	response   noise.Response
	pending    noise.Pending
	timestamp  noise.Timestamp
	keys       noise.Keys
	failed     drop.Reason
}

// Inbox takes finished handshake work to a worker.
type Inbox struct {
	Ring func() // wakes the worker

	mu   sync.Mutex
	work []*handshake
}

// put adds h, which waits for the next Ring.
func (in *Inbox) put(h *handshake) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.work = append(in.work, h)
}

func (in *Inbox) take(into []*handshake) []*handshake {
	in.mu.Lock()
	defer in.mu.Unlock()
	into = append(into, in.work...)
	clear(in.work)
	in.work = in.work[:0]
	return into
}

// submit queues h for the pool, unless too much is queued.
func (w *Worker) submit(h *handshake) bool {
	g := w.gateway
	h.inbox, h.now, h.queued = w.Inbox, *w.Now, g.wall()
	queue, limit := g.received, int32(2*handshakeQueue)
	if h.step == stepInitiate {
		queue, limit = g.own, 3*handshakeQueue
	}
	if g.inFlight.Add(1) <= limit {
		select {
		case queue <- h:
			return true
		default:
		}
	}
	g.inFlight.Add(-1)
	return false
}

// resultsPerRing is how many results of a backlog a worker is woken for. They
// take about 2 ms, and a wake-up for each would cost a quarter more.
const resultsPerRing = 8

// Serve does handshake work until stop is closed.
func (g *Gateway) Serve(stop <-chan struct{}) {
	unrung := make([]*Inbox, 0, resultsPerRing)
	for h := g.next(stop); h != nil; h = g.next(stop) {
		for ; h != nil; h = g.poll() {
			unrung = append(unrung, h.inbox)
			if g.work(h); len(unrung) == resultsPerRing {
				break
			}
		}
		for _, in := range unrung {
			in.Ring()
		}
		unrung = unrung[:0]
	}
}

// next waits for work, and returns nil once stop is closed.
func (g *Gateway) next(stop <-chan struct{}) (h *handshake) {
	select {
	case <-stop:
	case h = <-g.received:
	case h = <-g.own:
	}
	return h
}

// poll returns nil if no work is queued.
func (g *Gateway) poll() (h *handshake) {
	select {
	case h = <-g.received:
	case h = <-g.own:
	default:
	}
	return h
}

// maxWait is how long a message may queue. Soon after it the sender tries again
// and ignores the answer, so a pool that fell behind would never get anyone in.
const maxWait = rekeyTimeout - time.Second

func (g *Gateway) work(h *handshake) {
	g.paused.RLock()
	defer g.paused.RUnlock()
	late := h.step != stepInitiate && g.wall().Sub(h.queued) > maxWait
	switch {
	case late:
		h.failed = drop.HandshakeQueueFull
	case h.step == stepInitiate:
		h.failed = g.initiate(h)
	case h.step == stepRespond:
		h.failed = g.respond(h)
	default:
		psk := h.peer.presharedKey()
		var ok bool
		if h.keys, ok = h.pending.Finish(h.identity, &h.response, &psk); !ok {
			h.failed = drop.BadHandshake
		}
		h.pending.Wipe()
	}
	// Only failures use up an allowance, so any number of peers can share an address.
	if h.charged && (h.failed == drop.None || late) {
		g.limiter.Refund(&h.from.remote.IP)
	}
	h.inbox.put(h)
}

func (g *Gateway) initiate(h *handshake) drop.Reason {
	secret, ok := h.peer.staticSecret(h.identity)
	if !ok {
		return drop.BadHandshake
	}
	if h.session = g.newSession(h.peer); h.session == nil {
		return drop.HandshakeQueueFull
	}
	var ephemeral noise.Key
	random(ephemeral[:])
	if h.pending, ok = h.identity.Initiate(&h.initiation, h.session.index, &h.peer.key, &secret, noise.TimestampAt(g.wall()), &ephemeral); !ok {
		return drop.BadHandshake
	}
	return drop.None
}

func (g *Gateway) respond(h *handshake) drop.Reason {
	var in noise.Incoming
	defer in.Wipe()
	if !in.OpenStatic(h.identity, &h.initiation) {
		return drop.BadHandshake
	}
	if h.peer = h.device.Peer(in.Peer); h.peer == nil {
		return drop.UnknownPeer
	}
	secret, ok := h.peer.staticSecret(h.identity)
	if ok {
		h.timestamp, ok = in.OpenTimestamp(&secret)
	}
	if !ok {
		return drop.BadHandshake
	}
	if why := h.peer.acceptInitiation(h.now, h.timestamp); why != drop.None {
		return why
	}
	if h.session = g.newSession(h.peer); h.session == nil {
		return drop.HandshakeQueueFull
	}
	var ephemeral noise.Key
	random(ephemeral[:])
	psk := h.peer.presharedKey()
	if h.keys, ok = in.Respond(&h.response, h.session.index, &psk, &ephemeral); !ok {
		return drop.BadHandshake
	}
	return drop.None
}
