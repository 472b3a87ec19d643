package load

import (
	"testing"
	"time"
)

// leaky is a device that takes one look at its counter to pass a packet on,
// and loses the whole of one burst.
type leaky struct {
	bursts, queued, most int
	delivered            uint64
}

func (*leaky) Burst() int { return 10 }

func (l *leaky) Send() error {
	if l.bursts++; l.bursts != 3 {
		l.queued += l.Burst()
	}
	l.most = max(l.most, l.queued)
	return nil
}

func (l *leaky) count() uint64 {
	if l.queued > 0 {
		l.queued--
		l.delivered++
	}
	return l.delivered
}

func TestLoopKeepsToItsWindowAndReportsLoss(t *testing.T) {
	var device leaky
	got, err := Loop{Source: &device, Delivered: device.count, Window: 40}.Packets(1000, time.Minute)
	if want := (Tally{Sent: 1000, Delivered: 990}); got != want || err != nil || got.Loss() != 0.01 {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	if device.most > 40 {
		t.Errorf("%d packets were in flight, over the window of 40", device.most)
	}
}
