package noise

import (
	"sync/atomic"
	"time"

	"github.com/dchest/siphash"

	"weir/internal/inet"
)

// An allowance under which 2,000 peers behind one address can all connect at
// once, twice over. Their rekeys then take 17 a second.
const (
	DefaultRate  = 100 // per second
	DefaultBurst = 4096
)

const limiterSlots = 1 << 15

// Limiter bounds the handshakes of each source: an IPv4 address or an IPv6
// /64. Ask it only about sources that a cookie has proved, or a forger could
// spend another's allowance.
//
// It takes 256 KiB however many sources there are: those that a keyed hash
// puts in the same slot share an allowance. Any number of goroutines may use it.
type Limiter struct {
	key      inet.Key
	interval int64 // what one handshake costs, in nanoseconds
	credit   int64 // how far a slot may run ahead of now
	// Each slot holds the time at which its allowance is whole again.
	slots [limiterSlots]atomic.Int64
}

// NewLimiter allows each source burst handshakes at once and perSecond after
// that. Both are positive, and key is secret.
func NewLimiter(key inet.Key, perSecond, burst int) *Limiter {
	interval := int64(time.Second) / int64(perSecond)
	return &Limiter{key: key, interval: interval, credit: interval * int64(burst)}
}

// Allow reports whether source may have one more handshake, and charges it.
func (l *Limiter) Allow(now time.Duration, source *inet.IP) bool {
	slot := l.slot(source)
	for {
		old := slot.Load()
		next := max(old, int64(now)) + l.interval
		if next-int64(now) > l.credit {
			return false
		}
		if slot.CompareAndSwap(old, next) {
			return true
		}
	}
}

// Refund takes back the charge of one Allow that returned true. Refunding the
// handshakes that prove genuine and fresh lets any number of peers share an
// address.
func (l *Limiter) Refund(source *inet.IP) { l.slot(source).Add(-l.interval) }

func (l *Limiter) slot(source *inet.IP) *atomic.Int64 {
	prefix := source[:8]
	if source.Is4() {
		prefix = source[12:]
	}
	return &l.slots[siphash.Hash(l.key[0], l.key[1], prefix)%limiterSlots]
}
