package tunnel

import (
	"container/heap"
	"math/rand/v2"
	"time"

	"weir/datapath/internal/clock"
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

type peerHeap []*Peer

func (h *peerHeap) Len() int           { return len(*h) }
func (h *peerHeap) Less(i, j int) bool { return (*h)[i].due < (*h)[j].due }

func (h *peerHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].position, s[j].position = int32(i), int32(j)
}

func (h *peerHeap) Push(x any) {
	p, _ := x.(*Peer)
	p.position = int32(len(*h))
	*h = append(*h, p)
}

func (h *peerHeap) Pop() any {
	last := len(*h) - 1
	p := (*h)[last]
	(*h)[last], *h, p.due = nil, (*h)[:last], 0
	return p
}

// wake makes sure that p's timers are looked at by then.
func (w *Worker) wake(p *Peer, at clock.Instant) {
	if at == 0 || p.due != 0 && p.due <= at {
		return
	}
	h, listed := &w.Host.Bucket(p.bucket).timers, p.due != 0
	p.due = at
	if listed {
		heap.Fix(h, int(p.position))
	} else {
		heap.Push(h, p)
	}
}

func (w *Worker) arm(p *Peer, timer *clock.Instant, after time.Duration) {
	*timer = *w.Now + after
	w.wake(p, *timer)
}

func (w *Worker) stopTimers(p *Peer) {
	if p.due != 0 {
		heap.Remove(&w.Host.Bucket(p.bucket).timers, int(p.position))
	}
	p.timers = timers{}
}

// Tick runs the timers of b that are due.
func (w *Worker) Tick(b *Bucket) {
	for len(b.timers) > 0 && b.timers[0].due <= *w.Now {
		p := b.timers[0]
		heap.Pop(&b.timers)
		w.runTimers(p)
		w.schedule(p)
	}
}

func (w *Worker) schedule(p *Peer) {
	for _, at := range [...]clock.Instant{p.keepaliveAt, p.silentAt, p.retryAt, p.eraseAt, p.persistentAt()} {
		w.wake(p, at)
	}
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

// heard notes an authenticated packet from p, which may have roamed.
func (w *Worker) heard(p *Peer, from *arrival, size int) {
	p.traversed, p.silentAt = *w.Now, 0
	p.endpoint, p.local = from.remote, from.local
	p.rx.Count(1, size)
}

func (w *Worker) heardData(p *Peer) {
	if p.keepaliveAt == 0 {
		w.arm(p, &p.keepaliveAt, keepaliveTimeout)
	} else {
		p.anotherKeepalive = true
	}
}
