package tunnel

import (
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/internal/drop"
)

// handshakeTOS is AF41, as Linux sends handshakes.
const handshakeTOS = 0x88

// admit does the cheap checks on an initiation or a response, and returns the
// work that is left, or nil.
func (w *Worker) admit(d *Device, msg []byte, from *arrival) *handshake {
	g, now, id := w.gateway, *w.Now, d.identity.Load()
	if id == nil || !id.CheckMAC1(msg) {
		w.refuse(from, msg, drop.BadMAC1)
		return nil
	}
	if len(g.received) >= loadThreshold {
		g.loadedUntil.Store(int64(now + loadMemory))
	}
	loaded := int64(now) < g.loadedUntil.Load()
	if loaded && !g.issuer.CheckMAC2(now, msg, &from.remote) {
		var reply noise.CookieReply
		var nonce [24]byte
		random(nonce[:])
		g.issuer.Reply(&reply, now, id, msg, &from.remote, &nonce)
		w.sendMessage(d, &engine.Path{Remote: from.remote, Local: from.local}, reply[:])
		w.refuse(from, msg, drop.CookieRequired)
		return nil
	}
	if loaded && !g.limiter.Allow(now, &from.remote.IP) {
		w.refuse(from, msg, drop.HandshakeRate)
		return nil
	}
	return &handshake{device: d, identity: id, from: *from, charged: loaded}
}

func (w *Worker) receiveInitiation(d *Device, msg []byte, from *arrival) {
	if h := w.admit(d, msg, from); h != nil {
		h.step, h.initiation = stepRespond, noise.Initiation(msg)
		w.submitReceived(h)
	}
}

func (w *Worker) receiveResponse(s *session, msg []byte, from *arrival) {
	if s.pending == nil {
		w.drop(s.peer, drop.HandshakeReplay, 1)
	} else if h := w.admit(s.device, msg, from); h != nil {
		h.step, h.response, h.peer, h.session, h.pending = stepFinish, noise.Response(msg), s.peer, s, *s.pending
		w.submitReceived(h)
	}
}

func (w *Worker) submitReceived(h *handshake) {
	if w.submit(h) {
		w.Counts.Staged++
		return
	}
	if h.charged {
		w.gateway.limiter.Refund(&h.from.remote.IP)
	}
	h.pending.Wipe()
	w.dropHandshake(h, drop.HandshakeQueueFull)
}

// dropHandshake drops a message that passed admit.
func (w *Worker) dropHandshake(h *handshake, why drop.Reason) {
	if h.peer == nil {
		w.refuse(&h.from, h.initiation[:], why)
	} else {
		w.drop(h.peer, why, 1)
	}
}

func (w *Worker) receiveCookie(p *Peer, msg []byte) {
	if p.cookie.Accept(*w.Now, &p.key, (*noise.CookieReply)(msg)) {
		w.Counts.Absorbed++
	} else {
		w.drop(p, drop.BadHandshake, 1)
	}
}

// initiate starts a handshake, or the count of attempts anew.
func (w *Worker) initiate(p *Peer) {
	p.initiations = 0
	w.sendInitiation(p)
}

func (w *Worker) sendInitiation(p *Peer) {
	if *w.Now < p.quietUntil {
		// Try then, so that staged packets do not wait for more traffic.
		if p.retryAt == 0 {
			w.arm(p, &p.retryAt, p.quietUntil-*w.Now+jitter())
		}
		return
	}
	id := p.device.identity.Load()
	if id == nil || !p.hasEndpoint() {
		w.dropStaged(p, drop.NoEndpoint) // no timer would ever come for them
		return
	}
	pause := rekeyTimeout
	if w.submit(&handshake{step: stepInitiate, device: p.device, identity: id, peer: p}) {
		p.initiations++
	} else {
		pause = time.Second / 4
	}
	p.quietUntil = *w.Now + pause
	w.arm(p, &p.retryAt, pause+jitter())
}

// TakeHandshakes acts on the work that the pool has finished. That of a
// bucket which is on its way here waits for the next call.
func (w *Worker) TakeHandshakes() {
	all := w.Inbox.take(w.waiting)
	if len(all) == 0 {
		return
	}
	w.open() // what came before was sent under the old keys
	w.waiting = all[:0]
	for _, h := range all {
		if h.peer == nil || w.Host.Bucket(h.peer.bucket) != nil {
			w.conclude(h)
		} else if owner := w.Host.InboxOf(h.peer.bucket); owner != w.Inbox {
			owner.put(h)
			owner.Ring()
		} else if w.Successor != nil && w.Successor.Has(h.peer.bucket) {
			w.forwardHandshake(h)
		} else {
			w.waiting = append(w.waiting, h)
		}
	}
	clear(all[len(w.waiting):])
}

func (w *Worker) conclude(h *handshake) {
	p := h.peer
	switch {
	case h.failed != drop.None:
	case p.removed || h.identity != p.device.identity.Load():
		h.failed = drop.UnknownPeer
	case h.step == stepInitiate:
		w.initiated(h)
	case h.step == stepRespond && h.timestamp.After(p.answered): // the pool may finish out of order
		w.responded(h)
	case h.step == stepFinish && p.opening == h.session: // the same keys are never installed twice
		w.finished(h)
	default:
		h.failed = drop.HandshakeReplay
	}
	if h.failed != drop.None && h.step != stepFinish {
		w.gateway.retire(h.session)
	}
	if h.step != stepInitiate {
		if w.Counts.Staged--; h.failed == drop.None {
			w.Counts.Absorbed++
		} else {
			w.dropHandshake(h, h.failed)
		}
	}
	h.keys, h.pending = noise.Keys{}, noise.Pending{}
	w.gateway.inFlight.Add(-1)
}

func (w *Worker) initiated(h *handshake) {
	p, pending := h.peer, h.pending
	w.retire(&p.opening)
	p.opening, h.session.pending = h.session, &pending
	// The pause counts from now, however long the pool took.
	p.quietUntil = *w.Now + rekeyTimeout
	w.sendHandshake(p, h.initiation[:])
}

func (w *Worker) responded(h *handshake) {
	p := h.peer
	p.answered = h.timestamp
	p.follow(&h.from)
	w.heard(p, noise.InitiationSize)
	w.traceHandshake(p, h.initiation[:], false)
	w.install(h, h.initiation.Sender())
	w.retire(&p.next)
	w.retire(&p.previous)
	p.next, p.quietUntil = h.session, *w.Now+rekeyTimeout
	w.sendHandshake(p, h.response[:])
}

func (w *Worker) finished(h *handshake) {
	p, s := h.peer, h.session
	s.pending.Wipe()
	p.opening, s.pending, s.initiator = nil, nil, true
	p.follow(&h.from)
	w.heard(p, noise.ResponseSize)
	w.traceHandshake(p, h.response[:], false)
	w.install(h, h.response.Sender())
	if p.next != nil { // the peer may be about to use it
		w.retire(&p.current)
		p.current, p.next = p.next, nil
	}
	if !w.establish(p, s) {
		w.sendKeepalive(p) // the responder waits for data before it uses the keys
	}
}

func (w *Worker) install(h *handshake, remote uint32) {
	s := h.session
	s.keyed, s.keys, s.remote, s.born = true, h.keys, remote, *w.Now
	w.arm(h.peer, &h.peer.eraseAt, eraseAfter)
}

// establish makes s the session that p sends with, and reports whether any
// packets were waiting for it.
func (w *Worker) establish(p *Peer, s *session) bool {
	w.retire(&p.previous)
	w.retire(&p.opening)
	p.previous, p.current = p.current, s
	p.retryAt, p.initiations, p.lastRekeyStarted = 0, 0, false
	p.lastHandshake = w.gateway.wall().UnixNano()
	p.handshakes++
	w.Counts.Handshakes++
	return w.sendStaged(p)
}

func (w *Worker) sendHandshake(p *Peer, msg []byte) {
	p.cookie.Stamp(*w.Now, msg)
	w.traceHandshake(p, msg, true)
	w.sent(p, false)
	p.tx.Count(1, len(msg))
	w.sendMessage(p.device, &engine.Path{Remote: p.endpoint, Local: p.local, TOS: handshakeTOS}, msg)
}

// sendMessage sends a copy of a message of our own.
func (w *Worker) sendMessage(d *Device, path *engine.Path, msg []byte) {
	w.Counts.Originated++
	buf := w.reserve(len(msg))
	if buf == nil {
		w.drop(nil, drop.SendFull, 1)
		return
	}
	copy(buf, msg)
	w.outgoing = append(w.outgoing, outgoing{d, *path, buf, len(buf)})
}
