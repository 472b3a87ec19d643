package api

import (
	"encoding/json"
	"errors"
	"io"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	"weir/cmd/internal/httpd"
	"weir/cmd/internal/text"
	"weir/internal/stats"
)

const maxBody = 1 << 20

// Node is the daemon, as the control socket sees it. Its methods are called
// concurrently.
type Node interface {
	Status() (Status, error)

	Workers() []Worker
	DrainWorker(id int) (Moved, error)
	EnableWorker(id int) (Moved, error)

	Buckets() []Bucket
	MoveBucket(id, worker int, pin bool) (Bucket, error)
	UnpinBucket(id int) (Bucket, error)
	Rebalance() (Moved, error)

	Backends(service string) (iter.Seq[Backend], error)
	Pools
	Observer
	Blocklist
	Announcer
	Sampler
	Upgrader

	Flows(stats.FlowFilter) (iter.Seq[Flow], error)
	KillFlows(stats.FlowFilter) (Killed, error)
	PinFlows(f stats.FlowFilter, worker int) (Pinned, error)
	UnpinFlows(stats.FlowFilter) (Pinned, error)

	Peers(PeerSelector) (iter.Seq[Peer], error)
	AddPeer(PeerAdd) (PeerEdit, error)
	RemovePeer(PeerSelector) (PeerEdit, error)
}

// Serve answers requests on l until stop is called. stop closes l, and returns
// once nothing uses n any more.
func Serve(l net.Listener, n Node, log *slog.Logger) (stop func()) {
	server := &http.Server{
		Handler:           routes(n),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    16 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	return httpd.Serve(server, l, func(err error) { log.Error("the control socket failed", "error", err) })
}

func routes(n Node) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /v1/status", one(func(*http.Request) (Status, error) { return n.Status() }))

	mux.Handle("GET /v1/workers", list(func(*http.Request) (iter.Seq[Worker], error) { return slices.Values(n.Workers()), nil }))
	mux.Handle("POST /v1/workers/{id}/drain", one(byID(n.DrainWorker)))
	mux.Handle("POST /v1/workers/{id}/enable", one(byID(n.EnableWorker)))

	mux.Handle("GET /v1/buckets", list(func(*http.Request) (iter.Seq[Bucket], error) { return slices.Values(n.Buckets()), nil }))
	mux.Handle("POST /v1/buckets/{id}/move", one(func(r *http.Request) (Bucket, error) {
		m, err := decodeBody[BucketMove](r)
		if err != nil {
			return Bucket{}, err
		}
		if m.Worker == nil {
			return Bucket{}, errNoWorker
		}
		return byID(func(id int) (Bucket, error) { return n.MoveBucket(id, *m.Worker, m.Pin) })(r)
	}))
	mux.Handle("POST /v1/buckets/{id}/unpin", one(byID(n.UnpinBucket)))
	mux.Handle("POST /v1/buckets/rebalance", one(func(*http.Request) (Moved, error) { return n.Rebalance() }))

	mux.Handle("GET /v1/backends", list(func(r *http.Request) (iter.Seq[Backend], error) { return n.Backends(r.FormValue("service")) }))
	poolRoutes(mux, n)
	observerRoutes(mux, n)
	blockRoutes(mux, n)
	anycastRoutes(mux, n)
	talkerRoutes(mux, n)
	mux.Handle("POST /v1/upgrade", one(byBody(n.Upgrade)))

	mux.Handle("GET /v1/flows", list(func(r *http.Request) (iter.Seq[Flow], error) {
		f, err := FlowSelector{r.FormValue("client"), r.FormValue("service")}.Filter()
		if err != nil {
			return nil, err
		}
		return n.Flows(f)
	}))
	mux.Handle("POST /v1/flows/kill", one(byBody(byClient(n.KillFlows))))
	mux.Handle("POST /v1/flows/unpin", one(byBody(byClient(n.UnpinFlows))))
	mux.Handle("POST /v1/flows/pin", one(byBody(func(p FlowPin) (Pinned, error) {
		if p.Worker == nil {
			return Pinned{}, errNoWorker
		}
		return byClient(func(f stats.FlowFilter) (Pinned, error) { return n.PinFlows(f, *p.Worker) })(p.FlowSelector)
	})))

	mux.Handle("GET /v1/peers", list(func(r *http.Request) (iter.Seq[Peer], error) {
		return n.Peers(PeerSelector{r.FormValue("tunnel"), r.FormValue("peer")})
	}))
	mux.Handle("POST /v1/peers/add", one(byBody(n.AddPeer)))
	mux.Handle("POST /v1/peers/remove", one(byBody(n.RemovePeer)))

	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		fail(w, NotFound("this daemon has no route %s %s", r.Method, text.Quote(r.URL.Path)))
	})
	return mux
}

var errNoWorker = Invalid(`the request needs "worker"`)

// one serves a single value.
func one[T any](f func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if result, err := f(r); err != nil {
			fail(w, err)
		} else {
			reply(w, http.StatusOK, result)
		}
	}
}

// list streams an array.
func list[T any](f func(*http.Request) (iter.Seq[T], error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		items, err := f(r)
		if err != nil {
			fail(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = WriteList(w, func(yield func(T, error) bool) { // fails only when the client has left
			items(func(item T) bool { return yield(item, nil) })
		})
	}
}

func byID[T any](f func(int) (T, error)) func(*http.Request) (T, error) {
	return func(r *http.Request) (result T, err error) {
		id, err := strconv.Atoi(r.PathValue("id"))
		if err != nil {
			return result, Invalid("%s is not a number", text.Quote(r.PathValue("id")))
		}
		return f(id)
	}
}

func byBody[In, Out any](f func(In) (Out, error)) func(*http.Request) (Out, error) {
	return func(r *http.Request) (result Out, err error) {
		in, err := decodeBody[In](r)
		if err != nil {
			return result, err
		}
		return f(in)
	}
}

// byClient insists on a client, so that an empty request cannot act on every flow.
func byClient[T any](f func(stats.FlowFilter) (T, error)) func(FlowSelector) (T, error) {
	return func(s FlowSelector) (result T, err error) {
		if s.Client == "" {
			return result, Invalid("the request needs a client; 0.0.0.0/0 and ::/0 select them all")
		}
		filter, err := s.Filter()
		if err != nil {
			return result, err
		}
		return f(filter)
	}
}

func decodeBody[T any](r *http.Request) (body T, err error) {
	in := json.NewDecoder(io.LimitReader(r.Body, maxBody))
	in.DisallowUnknownFields()
	if err := in.Decode(&body); err != nil {
		return body, Invalid("the body must be JSON of at most %d bytes: %v", maxBody, err)
	}
	return body, nil
}

func fail(w http.ResponseWriter, err error) {
	status := http.StatusConflict
	if known, ok := errors.AsType[*Error](err); ok {
		status = known.Status
	}
	reply(w, status, Error{Message: err.Error()})
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only when the client has left
}
