package api

import (
	"iter"
	"net/http"
	"net/netip"
	"time"
)

// The values of Backend.Health besides "up" and "down".
const (
	HealthUnchecked = "unchecked"
	HealthChecking  = "checking" // its first probe has not finished
)

// The values of Backend.State.
const (
	StateActive     = "active"
	StateStandby    = "standby" // gets no new clients, by its health or as a backup
	StateDraining   = "draining"
	StateDrained    = "drained"
	StateUnresolved = "unresolved"
)

// BackendSelector names a backend as SERVICE/ADDRESS.
type BackendSelector struct {
	Backend string `json:"backend"`
}

// DrainRequest asks for a backend to be drained.
type DrainRequest struct {
	BackendSelector
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
}

// Drain reports on a backend's drain.
type Drain struct {
	Backend         string    `json:"backend"`
	Drained         bool      `json:"drained"`
	Since           time.Time `json:"since,omitzero"`
	Deadline        time.Time `json:"deadline,omitzero"`
	Flows           int       `json:"flows"`
	HealthyBackends int       `json:"healthy_backends"` // that its service has left
}

// PinRequest asks for a prefix to be pinned to a backend, or unpinned from it.
type PinRequest struct {
	BackendSelector
	Clients string `json:"clients"` // a prefix or an address
}

// BackendPin sends the flows of some clients to one backend.
type BackendPin struct {
	Service string         `json:"service"`
	Clients netip.Prefix   `json:"clients"`
	Backend netip.AddrPort `json:"backend"`
	Active  bool           `json:"active"` // false while the backend is down, drained or gone
}

// ReloadRequest asks for the configuration to be read again.
type ReloadRequest struct {
	DryRun bool `json:"dry_run"`
}

// Reload reports on a reload.
type Reload struct {
	DryRun      bool      `json:"dry_run"`
	Changes     []Change  `json:"changes"`
	MoreChanges int       `json:"more_changes"` // left out of Changes
	Warnings    []Warning `json:"warnings"`
}

// Change is one difference between the running configuration and the file.
type Change struct {
	Action string `json:"action"`
	Kind   string `json:"kind"`
	Name   string `json:"name"`
	Detail string `json:"detail,omitempty"`
}

// The values of Change.Action.
const (
	Add    = "add"
	Remove = "remove"
	Edit   = "change"
)

// LastReload is the outcome of the latest reload that was no dry run.
type LastReload struct {
	At    time.Time `json:"at"`
	Error string    `json:"error,omitempty"`
}

// Pools is the part of a Node that changes its services.
type Pools interface {
	DrainBackend(DrainRequest) (Drain, error)
	EnableBackend(BackendSelector) (Drain, error)
	DrainProgress(BackendSelector) (Drain, error)

	BackendPins(service string) iter.Seq[BackendPin]
	PinClients(PinRequest) (BackendPin, error)
	UnpinClients(PinRequest) (Pinned, error)

	Reload(ReloadRequest) (Reload, error)
}

func poolRoutes(mux *http.ServeMux, n Pools) {
	mux.Handle("POST /v1/backends/drain", one(byBody(n.DrainBackend)))
	mux.Handle("POST /v1/backends/enable", one(byBody(n.EnableBackend)))
	mux.Handle("GET /v1/backends/drain", one(func(r *http.Request) (Drain, error) {
		return n.DrainProgress(BackendSelector{r.FormValue("backend")})
	}))

	mux.Handle("GET /v1/pins", list(func(r *http.Request) (iter.Seq[BackendPin], error) { return n.BackendPins(r.FormValue("service")), nil }))
	mux.Handle("POST /v1/pins/add", one(byBody(n.PinClients)))
	mux.Handle("POST /v1/pins/remove", one(byBody(n.UnpinClients)))

	mux.Handle("POST /v1/reload", one(byBody(n.Reload)))
}

// Prefix reads the request's clients.
func (r PinRequest) Prefix() (netip.Prefix, error) {
	f, err := FlowSelector{Client: r.Clients}.Filter()
	if err == nil && (f.Port != 0 || !f.Client.IsValid()) {
		err = Invalid("a pin to a backend takes a prefix, or an address without a port")
	}
	return f.Client, err
}
