package speaker

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
	"weir/internal/stats"
)

// Voice is a way to announce routes.
type Voice interface {
	// Apply changes what differs. It is called again and again with the same
	// arguments, and so repairs what failed before.
	Apply(spec.Speaker, []Route) error
	Neighbors() []stats.Neighbor
	Close()
}

// Serve is the speaker process. It opens a voice for its first order, and
// returns when the pipe closes, with everything withdrawn.
func Serve(open func(spec.Speaker) (Voice, error), log *slog.Logger) error {
	if kind, err := unix.GetsockoptInt(pipeFD, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_SEQPACKET {
		return errors.New("only the daemon can start a speaker")
	}
	// A service manager signals every process of a unit, but the daemon has
	// to decide when the routes go.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE, unix.SIGUSR2)
	_ = os.WriteFile("/proc/self/comm", []byte("weir-speaker"), 0) // or ps calls it "exe"

	s := server{open: open}
	defer s.close()
	p := &pipe{fd: pipeFD}
	expiry := time.Now().Add(time.Hour)
	for {
		switch o, err := receive[Order](p, expiry); {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, os.ErrDeadlineExceeded):
			if len(s.last.Routes) > 0 {
				log.Error("the daemon is silent; withdrawing everything", "for", s.last.Lease)
				s.last.Routes = nil
				if err := s.obey(s.last); err != nil {
					return err
				}
			}
			expiry = time.Now().Add(time.Hour)
		case err != nil:
			return fmt.Errorf("read from the daemon: %w", err)
		default:
			_ = send(p, s.answer(o)) // if no one is there, the next read says so
			expiry = time.Now().Add(s.last.Lease)
		}
	}
}

type server struct {
	open  func(spec.Speaker) (Voice, error)
	voice Voice
	last  Order
}

func (s *server) answer(o Order) Report {
	r := Report{Version: Version, ID: o.ID}
	if err := s.obey(o); err != nil {
		r.Error = err.Error()
	}
	if s.voice != nil {
		r.Neighbors = s.voice.Neighbors()
	}
	return r
}

func (s *server) obey(o Order) error {
	if o.Version != Version {
		return fmt.Errorf("the speaker has version %d of the pipe, not %d", Version, o.Version)
	}
	s.last = o
	if s.voice == nil {
		voice, err := s.open(o.Speaker)
		if err != nil {
			return err
		}
		s.voice = voice
	}
	return s.voice.Apply(o.Speaker, o.Routes)
}

func (s *server) close() {
	if s.voice == nil {
		return
	}
	closed := make(chan struct{})
	go func() {
		s.voice.Close()
		close(closed)
	}()
	// Our exit withdraws too, so a neighbour that does not read holds nothing up.
	select {
	case <-closed:
	case <-time.After(500 * time.Millisecond):
	}
}
