package api

import "net/netip"

// BucketMove asks for a bucket to move.
type BucketMove struct {
	Worker *int `json:"worker"` // required
	Pin    bool `json:"pin"`
}

// Moved reports on a drain, an enable or a rebalance.
type Moved struct {
	MovedBuckets  int `json:"moved_buckets"`
	PinnedBuckets int `json:"pinned_buckets"` // that a drain left on the worker
}

// FlowSelector selects flows. An empty field selects all.
type FlowSelector struct {
	Client  string `json:"client"` // an address, an address and port, or a prefix
	Service string `json:"service"`
}

// FlowPin asks for the buckets of some flows to stay on one worker.
type FlowPin struct {
	FlowSelector
	Worker *int `json:"worker"` // required
}

// Killed reports on a kill.
type Killed struct {
	KilledFlows int `json:"killed_flows"`
}

// Pinned reports on pinning or unpinning flows.
type Pinned struct {
	Flows   int   `json:"flows"`
	Buckets []int `json:"buckets"`
	// BackendPins is how many pins to a backend an unpin removed.
	BackendPins int `json:"backend_pins,omitempty"`
}

// PeerSelector selects peers. An empty field selects all.
type PeerSelector struct {
	Tunnel string `json:"tunnel"`
	Peer   string `json:"peer"` // a public key or a name
}

// PeerAdd asks for a peer to be added, or for these fields of it to be set.
type PeerAdd struct {
	Tunnel           string         `json:"tunnel"` // may be empty on a node with one
	PublicKey        string         `json:"public_key"`
	Name             string         `json:"name,omitempty"`
	AllowedIPs       []netip.Prefix `json:"allowed_ips,omitempty"`
	PresharedKey     string         `json:"preshared_key,omitempty"`
	Endpoint         string         `json:"endpoint,omitempty"` // HOST:PORT
	KeepaliveSeconds *uint16        `json:"keepalive_seconds,omitempty"`
}

// PeerEdit reports on adding or removing a peer.
type PeerEdit struct {
	Tunnel     string `json:"tunnel,omitempty"`
	PublicKey  string `json:"public_key,omitempty"`
	ConfigFile string `json:"config_file,omitempty"`
	Result     string `json:"result"`
}

// The values of PeerEdit.Result.
const (
	PeerAdded     = "added"
	PeerUpdated   = "updated"
	PeerRemoved   = "removed"
	PeerUnchanged = "unchanged"
)
