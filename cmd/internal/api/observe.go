package api

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"time"

	"weir/internal/stats"
)

// Balance accounts for every packet: Received plus Originated equals Sent plus
// Dropped, Absorbed and Waiting.
type Balance struct {
	Received   uint64 `json:"received"`
	Originated uint64 `json:"originated"`
	Sent       uint64 `json:"sent"`
	Dropped    uint64 `json:"dropped"`
	Absorbed   uint64 `json:"absorbed"`
	Waiting    uint64 `json:"waiting"`
	Unread     uint64 `json:"unread"` // dropped by the kernel at a full queue, so never received

	// These two are shown as metrics only.
	Handshakes uint64        `json:"-"`
	Latency    stats.Latency `json:"-"`
}

// Explanation is all that a node knows of one client.
type Explanation struct {
	Client string `json:"client"`

	Flows     []ExplainedFlow `json:"flows"`
	MoreFlows int             `json:"more_flows"`
	Peers     []ExplainedPeer `json:"peers"`
	MorePeers int             `json:"more_peers"`
	Ended     []EndedFlow     `json:"ended_flows"`
	MoreEnded int             `json:"more_ended_flows"`
	Forecasts []Forecast      `json:"would_go"`
	Drops     []ExplainedDrop `json:"drops"`
	NodeDrops []ExplainedDrop `json:"node_drops"` // that may have hit any client
}

// ExplainedFlow is a Flow and the reasons for its path.
type ExplainedFlow struct {
	Flow
	ChosenBy      string `json:"chosen_by"` // "hash", "pin" or "hint"
	Why           string `json:"why"`
	BackendHealth string `json:"backend_health"`
	BackendState  string `json:"backend_state"`
	OffloadReason string `json:"offload_reason,omitempty"` // why it is not offloaded
	GSOUp         string `json:"gso_up"`
	GSODown       string `json:"gso_down"`
}

// ExplainedPeer is a Peer and how it was found.
type ExplainedPeer struct {
	Peer
	FoundBy string `json:"found_by"` // "key", "name", "endpoint" or "allowed_ips"
	GSO     string `json:"gso,omitempty"`
}

// EndedFlow is a flow as it was when it ended.
type EndedFlow struct {
	Service         string         `json:"service"`
	Client          netip.AddrPort `json:"client"`
	Listen          netip.AddrPort `json:"listen"`
	Backend         netip.AddrPort `json:"backend"`
	ChosenBy        string         `json:"chosen_by"`
	EndedAt         time.Time      `json:"ended_at"`
	DurationSeconds float64        `json:"duration_seconds"`
	Up              Traffic        `json:"up"`
	Down            Traffic        `json:"down"`
	Cause           string         `json:"cause"`
}

// Forecast is what one listener would do with a client's first packet.
type Forecast struct {
	Service  string         `json:"service"`
	Listen   netip.AddrPort `json:"listen"`
	Backend  netip.AddrPort `json:"backend,omitzero"` // left out if it depends on a port that was not given
	ChosenBy string         `json:"chosen_by,omitempty"`
	Drop     string         `json:"drop,omitempty"`
	Bucket   *int           `json:"bucket,omitempty"`
	Worker   *int           `json:"worker,omitempty"`
}

// ExplainedDrop counts drops for one reason, and says what to do.
type ExplainedDrop struct {
	Reason  string    `json:"reason"`
	Packets uint64    `json:"packets"`
	LastAt  time.Time `json:"last_at,omitzero"`
	Cause   string    `json:"cause"`
	Advice  string    `json:"advice"`
}

// MaxTrace is the longest that a trace may last.
const MaxTrace = time.Hour

// TraceRequest asks for a trace.
type TraceRequest struct {
	Client  string
	For     time.Duration
	Payload bool
}

// The values of Event.Action that are about the trace itself.
const (
	TraceSkipped = "skip"  // Event.Skipped events found no room
	TraceLimit   = "limit" // the trace ends early, as Event.Detail says
)

// Event is one line of a trace.
type Event struct {
	At        time.Time      `json:"at"`
	Action    string         `json:"action"`
	Where     string         `json:"where,omitempty"` // "worker", "xdp" or "tc"
	Worker    *int           `json:"worker,omitempty"`
	Direction string         `json:"direction,omitempty"` // "up", or "down" towards the client
	Reason    string         `json:"reason,omitempty"`    // of a drop
	Detail    string         `json:"detail,omitempty"`
	Client    netip.AddrPort `json:"client,omitzero"`
	Listen    netip.AddrPort `json:"listen,omitzero"`
	Backend   netip.AddrPort `json:"backend,omitzero"`
	Peer      string         `json:"peer,omitempty"`
	Source    netip.Addr     `json:"inner_source,omitzero"`
	Target    netip.Addr     `json:"inner_destination,omitzero"`
	Packets   int            `json:"packets,omitempty"`
	Bytes     int            `json:"bytes,omitempty"`
	Skipped   uint64         `json:"skipped,omitempty"`
	// Packet is the start of an IP packet of PacketLength bytes.
	Packet       []byte `json:"packet,omitempty"`
	PacketLength int    `json:"packet_length,omitempty"`
}

// Observer is the part of a Node that tells what happens to packets.
type Observer interface {
	Explain(client string) (Explanation, error)
	// Trace calls send with no events once it has started, and then with each
	// batch, until the time is up, ctx ends or send fails.
	Trace(ctx context.Context, r TraceRequest, send func([]Event) error) error
	// Monitoring serves the routes of the metrics listener.
	Monitoring() http.Handler
}

func observerRoutes(mux *http.ServeMux, n Observer) {
	mux.Handle("GET /v1/explain", one(func(r *http.Request) (Explanation, error) { return n.Explain(r.FormValue("client")) }))
	mux.HandleFunc("GET /v1/trace", func(w http.ResponseWriter, r *http.Request) { serveTrace(w, r, n) })
	for _, route := range []string{"/metrics", "/healthz", "/readyz", "/debug/pprof/"} {
		mux.HandleFunc(route, func(w http.ResponseWriter, r *http.Request) { n.Monitoring().ServeHTTP(w, r) })
	}
}

func serveTrace(w http.ResponseWriter, r *http.Request, n Observer) {
	seconds, err := strconv.ParseFloat(r.FormValue("seconds"), 64)
	if valid := err == nil && seconds > 0 && seconds <= MaxTrace.Seconds(); !valid {
		fail(w, Invalid("seconds must be above 0 and at most %.0f", MaxTrace.Seconds()))
		return
	}
	request := TraceRequest{r.FormValue("client"), time.Duration(seconds * float64(time.Second)), r.FormValue("packets") == "true"}
	control, out, started := http.NewResponseController(w), json.NewEncoder(w), false
	// A reader that has stopped must not keep the node's one trace.
	_ = control.SetWriteDeadline(time.Now().Add(request.For + queryPatience))
	defer func() { _ = control.SetWriteDeadline(time.Time{}) }()
	w.Header().Set("Content-Type", "application/x-ndjson")
	err = n.Trace(r.Context(), request, func(events []Event) error {
		started = true
		for i := range events {
			if err := out.Encode(&events[i]); err != nil {
				return err
			}
		}
		return control.Flush()
	})
	if err != nil && !started {
		fail(w, err)
	}
}

// Trace returns once the trace has started. An error is the last thing that its
// events yield, and they must be ranged over.
func Trace(ctx context.Context, c Client, r TraceRequest) (iter.Seq2[Event, error], error) {
	query := url.Values{"client": {r.Client}, "seconds": {fmt.Sprint(r.For.Seconds())}, "packets": {strconv.FormatBool(r.Payload)}}
	response, err := c.do(ctx, http.MethodGet, "trace?"+query.Encode(), nil) //nolint:bodyclose // the events close it
	if err != nil {
		return nil, err
	}
	return func(yield func(Event, error) bool) {
		defer response.Body.Close()
		for in := json.NewDecoder(bufio.NewReaderSize(response.Body, 64<<10)); ; {
			var e Event
			if err := in.Decode(&e); err != nil {
				if !errors.Is(err, io.EOF) && ctx.Err() == nil {
					yield(e, fmt.Errorf("the trace broke off: %w", err))
				}
				return
			}
			if !yield(e, nil) {
				return
			}
		}
	}, nil
}
