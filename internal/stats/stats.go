// Package stats has the plain structs in which the datapath reports on itself.
package stats

import (
	"net/netip"
	"time"

	"weir/internal/drop"
	"weir/internal/spec"
)

// Traffic counts datagrams and their payload bytes.
type Traffic struct{ Packets, Bytes uint64 }

// Count adds packets datagrams that have size bytes between them.
func (t *Traffic) Count(packets, size int) {
	t.Packets += uint64(packets)
	t.Bytes += uint64(size)
}

// Add adds other to t.
func (t *Traffic) Add(other Traffic) {
	t.Packets += other.Packets
	t.Bytes += other.Bytes
}

// Fallback is a feature that the node does without.
type Fallback struct {
	Feature string `json:"feature"` // what was wanted, such as "io_uring"
	Using   string `json:"using"`   // what stands in for it
	Cause   string `json:"cause"`   // the names are part of the hand-over format
}

// Node is a snapshot of the datapath.
type Node struct {
	Engine    spec.Engine // never auto
	Fallbacks []Fallback
	Workers   []Worker
	Services  []Service
	Drops     drop.Counts // of all workers, and the kernel's on their sockets
	Flows     int
	Tunnels   TunnelCounts
	Ports     int // upstream ports in use
	MaxPorts  int
	Moves     uint64 // buckets moved since the start
}

// Worker is a snapshot of one worker.
type Worker struct {
	CPU      int
	Buckets  int
	Flows    int
	Peers    int
	In, Out  Traffic
	Tunnels  TunnelCounts
	Handoffs uint64        // packets passed to their owner
	Busy     time.Duration // CPU time of its thread
	ZeroCopy ZeroCopy
	Latency  Latency
	Drops    drop.Counts
}

// ZeroCopy counts the sends that offered the kernel their buffer, by its report.
type ZeroCopy struct{ Sends, Copied uint64 }

// Service is a snapshot of one service.
type Service struct {
	Name     string
	Backends []Backend
}

// Backend is a snapshot of one backend of a service.
type Backend struct {
	Address  netip.AddrPort
	Flows    int
	Up, Down Traffic // to the backend, and from it
}

// Bucket is a snapshot of one bucket.
type Bucket struct {
	Worker int
	Flows  int
	Peers  int
	// Load grows with the work done for the bucket. A small packet adds about 1.
	Load uint64
}

// Flow is a snapshot of one relayed flow.
type Flow struct {
	Service        string
	Client, Listen netip.AddrPort
	// Upstream is our end towards the backend. Its address is unspecified
	// where the route chooses it.
	Upstream, Backend netip.AddrPort
	Bucket, Worker    int
	Age, Idle         time.Duration
	Up, Down          Traffic
	Offloaded         bool
	Proven            bool // long-lived enough to be offloaded
	Choice            Choice
}

// FlowFilter selects flows. Its zero value selects all.
type FlowFilter struct {
	Client  netip.Prefix
	Port    uint16 // the client's
	Service string
}

// Tunnel is a snapshot of one tunnel, without its peers.
type Tunnel struct {
	Name       string
	PrivateKey spec.Key // for the UAPI socket only
	PublicKey  spec.Key
	ListenPort uint16
	FwMark     uint32
	MTU        int
	Peers      int
}

// Peer is a snapshot of one WireGuard peer.
type Peer struct {
	PublicKey      spec.Key
	PresharedKey   spec.Key // for the UAPI socket only
	Endpoint       netip.AddrPort
	AllowedIPs     []netip.Prefix
	Keepalive      uint16
	LastHandshake  time.Time // zero: never
	Handshakes     uint64
	Rx, Tx         Traffic
	Bucket, Worker int
	Drops          drop.Counts
}
