package anycast

import (
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"weir/anycast/internal/bgp"
	"weir/anycast/internal/speaker"
	"weir/anycast/internal/table"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	heartbeat = 500 * time.Millisecond
	// lease is how long the routes of a frozen daemon last. No load keeps a
	// live one from its heartbeat for that long.
	lease = 15 * time.Second
	// restartPause is the least time from one start of a speaker to the next.
	restartPause = time.Second
)

// Speak is the speaker process. It returns once the daemon has gone.
func Speak(log *slog.Logger) error {
	return speaker.Serve(func(c spec.Speaker) (speaker.Voice, error) {
		if c.KernelTable != 0 {
			return table.Open(c.KernelTable)
		}
		return bgp.Open(c, log)
	}, log)
}

// link keeps a speaker running and up to date.
type link struct {
	process  *speaker.Process // nil while there is none
	started  time.Time
	restarts int
	released bool

	sent      speaker.Order
	sentAt    time.Time
	neighbors []stats.Neighbor
	failure   error
}

// tell sends an order if it is new, or a heartbeat is due.
func (l *link) tell(now time.Time, order speaker.Order, o *Options) {
	if l.process == nil && now.Sub(l.started) < restartPause ||
		l.process != nil && now.Sub(l.sentAt) < heartbeat && reflect.DeepEqual(order, l.sent) {
		return
	}
	first := l.started.IsZero()
	neighbors, err := l.exchange(now, order, o.SpeakerArgs)
	if err != nil && !first && fmt.Sprint(l.failure) != err.Error() { // Resume returns the first
		o.Log.Error("cannot announce as configured", "error", err)
	}
	for _, n := range neighbors {
		was := slices.ContainsFunc(l.neighbors, func(old stats.Neighbor) bool { return old.Address == n.Address && old.Established() })
		if n.Established() && !was {
			o.Log.Info("a BGP session is up", "neighbor", n.Address)
		} else if was && !n.Established() {
			o.Log.Warn("a BGP session is down", "neighbor", n.Address, "cause", n.LastError)
		}
	}
	l.sent, l.sentAt, l.neighbors, l.failure = order, now, neighbors, err
}

func (l *link) exchange(now time.Time, order speaker.Order, args []string) (_ []stats.Neighbor, err error) {
	if l.process == nil {
		if !l.started.IsZero() {
			l.restarts++
		}
		l.started = now
		if l.process, err = speaker.Start(args); err != nil {
			return nil, err
		}
	}
	report, err := l.process.Exchange(order)
	if err != nil {
		l.stop()
		return nil, err
	}
	if report.Error != "" {
		err = errors.New(report.Error)
	}
	return report.Neighbors, err
}

func (l *link) stop() {
	if l.process != nil {
		l.process.Stop()
		l.process = nil
	}
}
