package noise

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"weir/internal/inet"
)

// drain returns how many handshakes source is allowed at once.
func drain(l *Limiter, now time.Duration, source string) (n int) {
	ip := inet.IPFrom(netip.MustParseAddr(source))
	for l.Allow(now, &ip) {
		n++
	}
	return n
}

func TestLimiterAllowances(t *testing.T) {
	l := NewLimiter(inet.Key{1, 2}, DefaultRate, DefaultBurst)
	for _, step := range []struct {
		now    time.Duration
		source string
		want   int
	}{
		{0, "192.0.2.1", DefaultBurst},
		{0, "192.0.2.2", DefaultBurst},
		{0, "2001:db8::1", DefaultBurst},
		{0, "2001:db8::ffff:0:0:2", 0},
		{0, "2001:db8:0:1::1", DefaultBurst},
		{time.Second, "192.0.2.1", DefaultRate},
		{0, "192.0.2.1", 0}, // another worker's clock reading may be older
		{time.Hour, "192.0.2.1", DefaultBurst},
	} {
		if got := drain(l, step.now, step.source); got != step.want {
			t.Errorf("%s at %v: allowed %d, want %d", step.source, step.now, got, step.want)
		}
	}
	l.Refund(&client.IP)
	if got := drain(l, time.Hour, "192.0.2.1"); got != 1 {
		t.Errorf("allowed %d after one refund", got)
	}
}

func TestLimiterIsExactAcrossGoroutines(t *testing.T) {
	const burst = 100_000
	l := NewLimiter(inet.Key{}, 1, burst)
	var total atomic.Int64
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() { total.Add(int64(drain(l, 0, "192.0.2.1"))) })
	}
	if wg.Wait(); total.Load() != burst {
		t.Errorf("allowed %d, want %d", total.Load(), burst)
	}
}
