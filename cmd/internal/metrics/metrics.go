// Package metrics serves a node's Prometheus metrics, its liveness and
// readiness, and its profiles. docs/monitoring.md describes them.
package metrics

import (
	"fmt"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/httpd"
	"weir/cmd/internal/text"
)

// Anyone who can reach the listener may use it, so its cost is bounded.
const (
	maxConnections = 64
	maxScrapes     = 4
	requestTimeout = 10 * time.Second
	answerTimeout  = time.Minute // a profile adds its own duration
)

// Node is the daemon, as monitoring sees it.
type Node interface {
	Status() (api.Status, error)
	Backends(service string) (iter.Seq[api.Backend], error)
	Peers(api.PeerSelector) (iter.Seq[api.Peer], error)
	// Dead and Unready give their reasons, if there are any.
	Dead() []string
	Unready() []string
}

// Handler serves /metrics, /healthz, /readyz and, if asked, /debug/pprof/.
func Handler(n Node, c config.Monitoring, log *slog.Logger) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{n, c.Peers}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog: errorLog{log}, ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	}))
	mux.Handle("GET /healthz", verdict(n.Dead))
	mux.Handle("GET /readyz", verdict(n.Unready))
	if c.Pprof {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	return mux
}

type errorLog struct{ *slog.Logger }

func (l errorLog) Println(v ...any) { l.Warn("a scrape was incomplete", "error", fmt.Sprint(v...)) }

func verdict(faults func() []string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if all := faults(); len(all) > 0 {
			http.Error(w, text.Escape(strings.Join(all, "; ")), http.StatusServiceUnavailable)
		} else {
			fmt.Fprintln(w, "ok")
		}
	}
}

// Serve answers on l until stop is called. stop closes l, and returns once no
// request is being served.
func Serve(l net.Listener, h http.Handler, log *slog.Logger) (stop func()) {
	server := &http.Server{
		Handler: h, ReadTimeout: requestTimeout, WriteTimeout: answerTimeout, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	return httpd.Serve(server, netutil.LimitListener(l, maxConnections), func(err error) { log.Error("the metrics listener failed", "error", err) })
}
