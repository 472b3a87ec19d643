// Package remote runs the benchmark across machines. The user starts a sink
// and a device, which serve HTTP, and then the load, which directs them.
package remote

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/meter"
)

const (
	maxConnections = 8
	maxMessage     = 4096
	// countEvery is how often a sink reports, which adds to the loop's delay.
	countEvery = 50 * time.Microsecond
)

// description is what a device says of itself.
type description struct {
	Listen  netip.AddrPort
	CPUs    int
	Machine string
}

func serve(ctx context.Context, l net.Listener, handler http.Handler) error {
	server := http.Server{
		Handler: http.MaxBytesHandler(handler, maxMessage), ReadHeaderTimeout: 10 * time.Second,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	done := make(chan error, 1)
	go func() { done <- server.Serve(netutil.LimitListener(l, maxConnections)) }()
	select {
	case err := <-done:
		return fmt.Errorf("serve on %s: %w", l.Addr(), err)
	case <-ctx.Done():
		err := server.Shutdown(context.WithoutCancel(ctx))
		if ended := <-done; !errors.Is(ended, http.ErrServerClosed) {
			return ended
		}
		return err
	}
}

// ServeSink streams a running count to whoever asks, until ctx ends.
func ServeSink(ctx context.Context, l net.Listener, packets func() uint64) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /count", func(w http.ResponseWriter, r *http.Request) {
		out := http.NewResponseController(w)
		nap := unix.NsecToTimespec(countEvery.Nanoseconds()) // Go's timers are too coarse
		for last := ^uint64(0); r.Context().Err() == nil; _ = unix.Nanosleep(&nap, nil) {
			n := packets()
			if n == last {
				continue
			}
			last = n
			if errors.Join(out.SetWriteDeadline(time.Now().Add(10*time.Second)), binary.Write(w, binary.BigEndian, n), out.Flush()) != nil {
				return
			}
		}
	})
	return serve(ctx, l, mux)
}

// device runs one contestant at a time. A request chooses the program and its
// modes, but no address, path or file.
type device struct {
	host  contestant.Host
	job   contestant.Relay
	began time.Time

	mu      sync.Mutex
	running *contestant.Running
}

// ServeDevice runs the contestants that it is asked for, until ctx ends.
func ServeDevice(ctx context.Context, l net.Listener, host contestant.Host, job contestant.Relay) error {
	d := &device{host: host, job: job, began: time.Now()}
	defer d.stop()
	mux := http.NewServeMux()
	handle(mux, &d.mu, "GET /device", func(*http.Request) (description, error) {
		return description{Listen: job.Listen, CPUs: len(host.CPUs), Machine: meter.Machine()}, nil
	})
	handle(mux, &d.mu, "GET /busy", d.busy)
	handle(mux, &d.mu, "PUT /contestant", func(r *http.Request) (struct{}, error) { return struct{}{}, d.start(r) })
	handle(mux, &d.mu, "DELETE /contestant", func(*http.Request) (struct{}, error) {
		d.stop()
		return struct{}{}, nil
	})
	return serve(ctx, l, mux)
}

func handle[T any](mux *http.ServeMux, mu *sync.Mutex, route string, f func(*http.Request) (T, error)) {
	mux.HandleFunc(route, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		reply, err := f(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_ = json.NewEncoder(w).Encode(reply) // the asker sees a failure
	})
}

// busy counts whole CPUs: a NIC's interrupts, and with them XDP and TC, run on
// no thread of the contestant.
func (d *device) busy(*http.Request) (time.Duration, error) {
	idle, err := meter.IdleTime(d.host.CPUs)
	return time.Since(d.began)*time.Duration(len(d.host.CPUs)) - idle, err
}

func (d *device) start(r *http.Request) (err error) {
	var spec contestant.Spec
	if err := json.NewDecoder(r.Body).Decode(&spec); err != nil {
		return err
	}
	if spec.Program != contestant.Weir && spec.Program != contestant.Nginx {
		return fmt.Errorf("%q is not a relay", spec.Program)
	}
	if spec.Workers > len(d.host.CPUs) {
		return fmt.Errorf("%d workers do not fit on %d CPUs", spec.Workers, len(d.host.CPUs))
	}
	d.stop()
	host := d.host
	host.CPUs = host.CPUs[:max(spec.Workers, 1)]
	d.running, err = contestant.StartRelay(r.Context(), host, spec, d.job)
	return err
}

func (d *device) stop() {
	if d.running != nil {
		d.running.Close()
		d.running = nil
	}
}
