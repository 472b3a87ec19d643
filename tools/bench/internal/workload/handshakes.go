package workload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/report"
	"weir/tools/internal/swarm"
)

// checked is how many of the last responses of a window are verified.
// Verifying takes two curve operations, so it waits until the window is over.
const checked = 16

// handshakes rekeys peers round robin. Each has shaken hands before, so no
// contestant has a static secret left to compute.
func handshakes(ctx context.Context, t *trial) (sampler, error) {
	g, err := t.connectedGateway(ctx, 1)
	if err != nil {
		return nil, err
	}
	r := rekeyer{gateway: g}
	return func(context.Context) (report.Sample, error) {
		sample, err := t.measure(r.drive)
		if err != nil {
			return nil, err
		}
		for _, response := range r.last {
			if _, err := g.swarm.Receive(response); err != nil {
				return nil, fmt.Errorf("verify a response: %w", err)
			}
		}
		return sample, nil
	}, nil
}

type rekeyer struct {
	*gateway
	next int
	last [][]byte // responses
}

// drive keeps initiations under way. Making one takes a few microseconds.
func (r *rekeyer) drive(d time.Duration) (tally load.Tally, err error) {
	buf := make([]byte, 2048)
	r.last = nil
	for began, waiting := time.Now(), 0; ; {
		for ; waiting < swarm.Window && time.Since(began) < d; waiting++ {
			r.next = (r.next + 1) % r.swarm.Len()
			if _, err := r.conn.Write(r.swarm.Initiation(buf[:0], r.next, time.Now())); err != nil {
				return tally, err
			}
			tally.Sent++
		}
		if waiting == 0 {
			return tally, nil
		}
		_ = r.conn.SetReadDeadline(time.Now().Add(time.Second)) // Read fails if this does
		n, err := r.conn.Read(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			waiting = 0
			continue
		}
		if err != nil {
			return tally, err
		}
		if m, err := r.swarm.Peek(buf[:n]); err == nil && m.Kind != swarm.Data {
			waiting = max(waiting-1, 0)
			if m.Kind == swarm.Response {
				tally.Delivered++
				r.last = append(r.last[max(0, len(r.last)-checked+1):], bytes.Clone(buf[:n]))
			}
		}
	}
}
