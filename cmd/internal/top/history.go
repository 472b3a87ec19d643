// Package top is the live view of a node. It only reads.
package top

import (
	"context"
	"fmt"
	"net/url"
	"strconv"

	"weir/cmd/internal/api"
)

// sample is what the daemon said at one moment.
type sample struct {
	api.Status
	backends []api.Backend
	talkers  api.Talkers
}

// fetch asks again about the buckets of the last talkers, so that they stay in view.
func fetch(ctx context.Context, daemon api.Client, last []api.Talker) (s sample, err error) {
	buckets := url.Values{}
	for _, t := range last {
		buckets.Add("bucket", strconv.Itoa(t.Bucket))
	}
	if s.talkers, err = api.Get[api.Talkers](ctx, daemon, "talkers?"+buckets.Encode()); err != nil {
		return s, err
	}
	if s.Status, err = api.Get[api.Status](ctx, daemon, "status"); err != nil {
		return s, err
	}
	for b, err := range api.List[api.Backend](ctx, daemon, "backends", nil) {
		if err != nil {
			return s, err
		}
		s.backends = append(s.backends, b)
	}
	return s, nil
}

const remembered = 60 // samples

// series is a counter, and its latest rates.
type series struct {
	total float64
	rates []float64 // oldest first
}

func (s series) now() float64 {
	if len(s.rates) == 0 {
		return 0
	}
	return s.rates[len(s.rates)-1]
}

// key names a counter: what it counts, and whose it is.
type key struct{ what, whose string }

// history is the latest sample, and the rates that led up to it.
type history struct {
	sample
	series map[key]series
}

func (h *history) of(what, whose string) series { return h.series[key{what, whose}] }

func backendName(b api.Backend) string { return b.Service + "/" + b.Address }

// add forgets the counters that s no longer has, and all of them after a restart.
func (h *history) add(s sample) {
	elapsed := s.UptimeSeconds - h.UptimeSeconds
	continues := h.series != nil && s.PID == h.PID && elapsed > 0
	next := map[key]series{}
	count := func(what, whose string, total float64) {
		old, known := h.series[key{what, whose}]
		now := series{total: total}
		if continues && (known || what == "drops") { // a reason is absent until its first drop
			now.rates = old.rates[max(0, len(old.rates)+1-remembered):]
			now.rates = append(now.rates, max(0, total-old.total)/elapsed)
		}
		next[key{what, whose}] = now
	}
	traffic := func(whose string, a, b api.Traffic) {
		count("packets", whose, float64(a.Packets+b.Packets))
		count("bytes", whose, float64(a.Bytes+b.Bytes))
	}
	var none, offloaded api.Traffic
	if s.Offload != nil {
		offloaded = s.Offload.Forwarded
	}
	traffic("node in", s.In, none)
	traffic("node out", s.Out, none)
	traffic("node offloaded", offloaded, none)
	count("drops", "", float64(s.Drops.Total()))
	for _, w := range s.Workers {
		traffic(workerName(w), w.In, none)
		count("cpu", workerName(w), w.CPUSeconds)
	}
	for _, service := range s.Services {
		traffic(service.Name, service.Up, service.Down)
	}
	for _, b := range s.backends {
		traffic(backendName(b), b.Up, b.Down)
	}
	for reason, n := range s.Drops {
		count("drops", reason, float64(n))
	}
	h.sample, h.series = s, next
}

func workerName(w api.Worker) string { return fmt.Sprint("worker ", w.ID) }
