// Package logging keeps a flood of events from becoming a flood of log lines.
package logging

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// A message is written burst times in a period, and then only counted.
	burst  = 20
	period = 10 * time.Second

	// maxMessages bounds the table. Further messages share one allowance.
	maxMessages = 1024
)

// message is what makes records repeats of each other, whatever their attributes.
type message struct {
	level slog.Level
	text  string
}

// window counts the records of one message until its timer ends it.
type window struct {
	seen  int
	timer *time.Timer
}

type limiter struct {
	out     slog.Handler
	mu      sync.Mutex
	windows map[message]*window
}

type handler struct {
	slog.Handler
	limiter *limiter
}

// Limit returns a handler that passes records to out, bounds the repeats of
// each message, and says how many it suppressed. flush says so at once.
func Limit(out slog.Handler) (limited slog.Handler, flush func()) {
	l := &limiter{out: out, windows: map[message]*window{}}
	return handler{out, l}, l.flush
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	if !h.limiter.allow(message{r.Level, r.Message}) {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), h.limiter}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.limiter}
}

func (l *limiter) allow(m message) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.windows[m] == nil && len(l.windows) >= maxMessages {
		m.text = "(various)"
	}
	w := l.windows[m]
	if w == nil {
		w = &window{timer: time.AfterFunc(period, func() { l.end(m) })}
		l.windows[m] = w
	}
	w.seen++
	return w.seen <= burst
}

func (l *limiter) end(m message) {
	l.mu.Lock()
	w := l.windows[m]
	delete(l.windows, m)
	l.mu.Unlock()
	if w != nil {
		l.report(m, w)
	}
}

func (l *limiter) flush() {
	l.mu.Lock()
	windows := l.windows
	l.windows = map[message]*window{}
	l.mu.Unlock()
	for m, w := range windows {
		w.timer.Stop()
		l.report(m, w)
	}
}

func (l *limiter) report(m message, w *window) {
	if w.seen > burst {
		slog.New(l.out).Log(context.Background(), m.level, "suppressed repeats", "message", m.text, "count", w.seen-burst)
	}
}
