package api

import (
	"iter"
	"net/http"
	"net/netip"
	"slices"
	"time"
)

// Anycast is the state of a node's announcements.
type Anycast struct {
	Prefixes        []Prefix   `json:"prefixes"`
	Neighbors       []Neighbor `json:"neighbors"`
	SpeakerPID      int        `json:"speaker_pid"` // 0 while there is none
	SpeakerRestarts int        `json:"speaker_restarts"`
	Drain           NodeDrain  `json:"drain"`
}

// Prefix is the state of one prefix.
type Prefix struct {
	Prefix      netip.Prefix `json:"prefix"`
	State       string       `json:"state"`
	Reason      string       `json:"reason"`
	Since       time.Time    `json:"since"`
	Withdrawals int          `json:"withdrawals"` // for failures
	Addresses   []netip.Addr `json:"addresses"`
	KernelTable uint32       `json:"kernel_table,omitempty"`
	Neighbors   []Neighbor   `json:"neighbors,omitzero"` // of its family; left out of a Status
}

// Neighbor is the state of one BGP session.
type Neighbor struct {
	Address   netip.Addr `json:"address"`
	ASN       uint32     `json:"asn"`
	State     string     `json:"state"`
	Since     time.Time  `json:"since"`
	BFD       string     `json:"bfd"`
	LastError string     `json:"last_error,omitempty"`
}

// The values of NodeDrain.Phase, in order.
const (
	PhaseEnabled   = "enabled"
	PhaseTagged    = "tagged"
	PhaseWithdrawn = "withdrawn"
	PhaseDrained   = "drained"
)

// NodeDrain reports on a drain of the whole node.
type NodeDrain struct {
	Phase            string    `json:"phase"`
	Reason           string    `json:"reason,omitempty"`
	Since            time.Time `json:"since,omitzero"`
	PacketsPerSecond float64   `json:"packets_per_second"`
}

// NodeDrainRequest asks for the node to be drained.
type NodeDrainRequest struct {
	Reason string `json:"reason"`
}

// CheckPrefix is a prefix as configured.
type CheckPrefix struct {
	Prefix    netip.Prefix `json:"prefix"`
	Addresses []netip.Addr `json:"addresses"`
	Require   string       `json:"require"`
	Services  []string     `json:"services"`
	Tunnels   []string     `json:"tunnels"`
	Checks    int          `json:"checks"`
}

// Announcer is the part of a Node that faces the routers.
type Announcer interface {
	Prefixes() []Prefix
	NodeDrain() NodeDrain
	DrainNode(NodeDrainRequest) (NodeDrain, error)
	EnableNode() (NodeDrain, error)
}

func anycastRoutes(mux *http.ServeMux, n Announcer) {
	mux.Handle("GET /v1/anycast", list(func(*http.Request) (iter.Seq[Prefix], error) { return slices.Values(n.Prefixes()), nil }))
	mux.Handle("GET /v1/node/drain", one(func(*http.Request) (NodeDrain, error) { return n.NodeDrain(), nil }))
	mux.Handle("POST /v1/node/drain", one(func(r *http.Request) (NodeDrain, error) {
		if r.ContentLength == 0 {
			return n.DrainNode(NodeDrainRequest{})
		}
		return byBody(n.DrainNode)(r)
	}))
	mux.Handle("POST /v1/node/enable", one(func(*http.Request) (NodeDrain, error) { return n.EnableNode() }))
}
