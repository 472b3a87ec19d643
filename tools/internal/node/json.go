package node

import (
	"net/netip"
	"time"
)

// These types follow docs/commands.md and not the daemon's source, so that
// the tests notice when a promised field changes.

// Traffic counts datagrams and their payload bytes.
type Traffic struct{ Packets, Bytes int }

// Status is the answer to "weir status".
type Status struct {
	Engine, Steering string
	PinDir           string `json:"pin_dir"`
	Interfaces       []Interface
	Fallbacks        []Fallback
	Workers          []Worker
	Tunnels          []Tunnel
	Flows            int
	UpstreamPorts    int `json:"upstream_ports"`
	BucketMoves      int `json:"bucket_moves"`
	In, Out          Traffic
	Handoffs         int
	Drops            Drops
	BPF              struct{ XDP, Steering map[string]int }
}

// Drops counts dropped packets by reason.
type Drops map[string]int

// Total is the number of packets dropped for any reason.
func (d Drops) Total() (sum int) {
	for _, n := range d {
		sum += n
	}
	return sum
}

// Interface is a device with weir's programs on it.
type Interface struct {
	Name    string
	XDPMode string `json:"xdp_mode"`
}

// Fallback is a feature that the node does without.
type Fallback struct{ Feature, Using, Cause string }

// Tunnel is one of a Status's tunnels.
type Tunnel struct {
	Name       string
	MTU, Peers int
}

// Worker is an element of "weir worker list".
type Worker struct {
	ID, CPU               int
	Buckets, Flows, Peers int
	Load                  float64 `json:"load_per_second"`
	In, Out               Traffic
	Handoffs              int
	Drops                 Drops
}

// Bucket is an element of "weir bucket list".
type Bucket struct {
	ID, Worker   int
	Pinned       bool
	Flows, Peers int
}

// Backend is an element of "weir backend list".
type Backend struct {
	Service, Address string
	Weight, Flows    int
	Up, Down         Traffic
}

// Flow is an element of "weir flow list".
type Flow struct {
	Service                           string
	Client, Listen, Upstream, Backend netip.AddrPort
	Bucket, Worker                    int
	Up, Down                          Traffic
	Offloaded                         bool
}

// Peer is an element of "weir peer list".
type Peer struct {
	Tunnel         string
	PublicKey      string `json:"public_key"`
	Endpoint       netip.AddrPort
	LastHandshake  time.Time `json:"last_handshake_at"`
	Handshakes     int
	Rx, Tx         Traffic
	Bucket, Worker int
	Drops          Drops
}
