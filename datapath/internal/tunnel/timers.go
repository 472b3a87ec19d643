package tunnel

import (
	"math/rand/v2"
	"time"

	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
)

// The protocol's limits.
const (
	rekeyAfterMessages  = 1 << 60
	rejectAfterMessages = 1<<64 - 1<<13 - 1
	rekeyAfter          = 120 * time.Second
	rejectAfter         = 180 * time.Second
	rekeyTimeout        = 5 * time.Second
	keepaliveTimeout    = 10 * time.Second
	lastRekey           = rejectAfter - keepaliveTimeout - rekeyTimeout
	eraseAfter          = 3 * rejectAfter
	initiationGap       = 20 * time.Millisecond
	maxJitter           = 334 * time.Millisecond
	maxInitiations      = 20
)

// timers holds a peer's deadlines; zero is off. A packet only writes one of
// them. The bucket's heap is touched when a deadline comes before due, which
// happens once in seconds.
type timers struct {
	keepaliveAt clock.Instant // we have data to acknowledge
	silentAt    clock.Instant // our data has had no answer
	traversed   clock.Instant // the last authenticated packet either way
	due         clock.Instant // no deadline is earlier; zero outside the heap

	keepalive        uint16 // the persistent one, in seconds
	anotherKeepalive bool
	lastRekeyStarted bool
	initiations      uint8
	position         int32 // in the heap

	retryAt, eraseAt clock.Instant
	quietUntil       clock.Instant // no initiation before
}

func (t *timers) persistentAt() clock.Instant {
	if t.keepalive == 0 {
		return 0
	}
	return t.traversed + time.Duration(t.keepalive)*time.Second
}

func jitter() time.Duration { return rand.N(maxJitter) } //nolint:gosec // it only spreads retries

// Bucket is the tunnels' share of one bucket.
type Bucket struct {
	Load   uint64
	timers peerHeap
}

// peerHeap repeats each peer's due, so that comparing loads no peer.
type peerHeap []duePeer

type duePeer struct {
	due  clock.Instant
	peer *Peer
}

// place puts p where its due belongs, starting from the hole at i.
func (h peerHeap) place(p *Peer, i int) {
	for ; i > 0 && p.due < h[(i-1)/2].due; i = (i - 1) / 2 {
		h.put(i, h[(i-1)/2])
	}
	for child := 2*i + 1; child < len(h); i, child = child, 2*child+1 {
		if child+1 < len(h) && h[child+1].due < h[child].due {
			child++
		}
		if p.due <= h[child].due {
			break
		}
		h.put(i, h[child])
	}
	h.put(i, duePeer{p.due, p})
}

func (h peerHeap) put(i int, e duePeer) { h[i], e.peer.position = e, int32(i) }

// setDue lists p, moves it, or for zero takes it out.
func (h *peerHeap) setDue(p *Peer, due clock.Instant) {
	listed := p.due != 0
	p.due = due
	switch last := len(*h) - 1; {
	case due != 0 && listed:
		h.place(p, int(p.position))
	case due != 0:
		*h = append(*h, duePeer{})
		h.place(p, last+1)
	case listed:
		filler := (*h)[last].peer
		(*h)[last], *h = duePeer{}, (*h)[:last]
		if filler != p {
			h.place(filler, int(p.position))
		}
	}
}

// wake makes sure that p's timers are looked at by then.
func (w *Worker) wake(p *Peer, at clock.Instant) {
	if at != 0 && (p.due == 0 || at < p.due) {
		w.Host.Bucket(p.bucket).timers.setDue(p, at)
	}
}

func (w *Worker) arm(p *Peer, timer *clock.Instant, after time.Duration) {
	*timer = *w.Now + after
	w.wake(p, *timer)
}

func (w *Worker) stopTimers(p *Peer) {
	w.Host.Bucket(p.bucket).timers.setDue(p, 0)
	p.timers = timers{}
}

// Tick runs the due timers of at most limit peers of b, and says of how many.
func (w *Worker) Tick(b *Bucket, limit int) (peers int) {
	for ; peers < limit && len(b.timers) > 0 && b.timers[0].due <= *w.Now; peers++ {
		p := b.timers[0].peer
		w.runTimers(p)
		b.timers.setDue(p, p.earliest())
	}
	return peers
}

func (w *Worker) schedule(p *Peer) { w.wake(p, p.earliest()) }

// earliest is the first deadline, or zero if there is none.
func (t *timers) earliest() (first clock.Instant) {
	for _, at := range [...]clock.Instant{t.keepaliveAt, t.silentAt, t.retryAt, t.eraseAt, t.persistentAt()} {
		if at != 0 && (first == 0 || at < first) {
			first = at
		}
	}
	return first
}

func (w *Worker) runTimers(p *Peer) {
	now := *w.Now
	expired := func(timer *clock.Instant) bool {
		if *timer == 0 || now < *timer {
			return false
		}
		*timer = 0
		return true
	}
	if expired(&p.eraseAt) {
		w.forgetKeys(p)
	}
	if expired(&p.retryAt) {
		w.retry(p)
	}
	if expired(&p.silentAt) {
		p.local = inet.IP{} // our address may be what went wrong
		w.initiate(p)
	}
	if expired(&p.keepaliveAt) {
		w.sendKeepalive(p)
		if p.anotherKeepalive {
			p.anotherKeepalive, p.keepaliveAt = false, now+keepaliveTimeout
		}
	}
	if at := p.persistentAt(); expired(&at) {
		p.traversed = now
		w.sendKeepalive(p)
	}
}

func (w *Worker) retry(p *Peer) {
	if p.initiations < maxInitiations {
		p.local = inet.IP{}
		w.sendInitiation(p)
		return
	}
	p.keepaliveAt = 0
	w.retire(&p.opening)
	w.dropStaged(p, drop.HandshakeTimeout)
}

// sent notes an authenticated packet to p.
func (w *Worker) sent(p *Peer, data bool) {
	p.traversed, p.keepaliveAt = *w.Now, 0
	if data && p.silentAt == 0 {
		w.arm(p, &p.silentAt, keepaliveTimeout+rekeyTimeout+jitter())
	}
}

// heard notes an authenticated packet from p.
func (w *Worker) heard(p *Peer, size int) {
	p.traversed, p.silentAt = *w.Now, 0
	p.rx.Count(1, size)
}

func (w *Worker) heardData(p *Peer) {
	if p.keepaliveAt == 0 {
		w.arm(p, &p.keepaliveAt, keepaliveTimeout)
	} else {
		p.anotherKeepalive = true
	}
}
