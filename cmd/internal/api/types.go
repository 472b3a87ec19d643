// Package api is the control socket: its JSON, its server and its client.
// The commands print the same types under --json, so every field name here is
// a promise to users.
package api

import (
	"net/netip"
	"time"
)

// Traffic counts datagrams and their UDP payload bytes.
type Traffic struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Drops counts dropped packets by reason. A reason with none is left out.
type Drops map[string]uint64

// Total is the number of packets dropped for any reason.
func (d Drops) Total() (sum uint64) {
	for _, n := range d {
		sum += n
	}
	return sum
}

// Build identifies a binary.
type Build struct {
	Version string `json:"version"`
	Commit  string `json:"commit"`
	Go      string `json:"go"`
}

// Status is the state of a node.
type Status struct {
	Build
	Instance      string    `json:"instance"`
	PID           int       `json:"pid"`
	StartedAt     time.Time `json:"started_at"`
	UptimeSeconds float64   `json:"uptime_seconds"`
	ConfigFile    string    `json:"config_file,omitempty"`

	StateFile       string      `json:"state_file"`
	LastReload      *LastReload `json:"last_reload,omitempty"`
	DrainedBackends []string    `json:"drained_backends"`

	Engine     string      `json:"engine"` // in use, so never "auto"
	PollerCPUs []int       `json:"poller_cpus,omitempty"`
	GSO        bool        `json:"gso"`
	ZeroCopy   ZeroCopy    `json:"zero_copy"`
	Steering   string      `json:"steering"` // "ebpf" or "hash"
	CPUMap     bool        `json:"cpumap"`
	Rebalance  bool        `json:"rebalance"`
	PinDir     string      `json:"pin_dir,omitempty"`
	Interfaces []Interface `json:"interfaces"`
	Devices    []Device    `json:"devices"`
	Fallbacks  []Fallback  `json:"fallbacks"`

	Workers  []Worker  `json:"workers"`
	Services []Service `json:"services"`
	Tunnels  []Tunnel  `json:"tunnels"`

	Flows            int      `json:"flows"`
	MaxFlows         int      `json:"max_flows"`
	UpstreamPorts    int      `json:"upstream_ports"`
	MaxUpstreamPorts int      `json:"max_upstream_ports"`
	Buckets          int      `json:"buckets"`
	BucketMoves      uint64   `json:"bucket_moves"`
	In               Traffic  `json:"in"`
	Out              Traffic  `json:"out"`
	Handoffs         uint64   `json:"handoffs"`
	Drops            Drops    `json:"drops"` // of the workers, their sockets and XDP
	Balance          Balance  `json:"balance"`
	BPF              *BPF     `json:"bpf,omitempty"`
	Offload          *Offload `json:"offload,omitempty"`
	Anycast          *Anycast `json:"anycast,omitempty"`
}

// ZeroCopy counts the sends that offered the kernel their buffer.
type ZeroCopy struct {
	Mode   string `json:"mode"`   // "auto" or "off"
	Sends  uint64 `json:"sends"`  // that went out without a copy
	Copied uint64 `json:"copied"` // that the kernel copied after all
}

// Offload counts what the kernel forwards without a worker.
type Offload struct {
	Flows     int     `json:"flows"`
	MaxFlows  int     `json:"max_flows"`
	Forwarded Traffic `json:"forwarded"`
	// Returned counts, by cause, packets that went to a worker after all.
	Returned map[string]uint64 `json:"returned"`
}

// BPF holds the packet counters of the eBPF programs, by name.
type BPF struct {
	XDP      map[string]uint64 `json:"xdp"`
	Steering map[string]uint64 `json:"steering"`
}

// Interface is a network device that has weir's programs attached.
type Interface struct {
	Name          string `json:"name"`
	XDPMode       string `json:"xdp_mode"`     // "driver", "generic" or "off"
	OffloadMode   string `json:"offload_mode"` // "xdp", "tc" or "off"
	OffloadReason string `json:"offload_reason"`
}

// Device says what a network device does for UDP: each feature is "hardware",
// "software" or "off".
type Device struct {
	Name         string `json:"name"`
	Segmentation string `json:"udp_segmentation"`
	GRO          string `json:"gro"`
}

// Fallback is a feature that the node does without.
type Fallback struct {
	Feature string `json:"feature"`
	Using   string `json:"using"`
	Cause   string `json:"cause"`
}

// Worker is the state of one worker.
type Worker struct {
	ID            int     `json:"id"`
	CPU           int     `json:"cpu"`
	Drained       bool    `json:"drained"`
	Buckets       int     `json:"buckets"`
	Flows         int     `json:"flows"`
	Peers         int     `json:"peers"`
	LoadPerSecond float64 `json:"load_per_second"`
	CPUSeconds    float64 `json:"cpu_seconds"`
	In            Traffic `json:"in"`
	Out           Traffic `json:"out"`
	Handoffs      uint64  `json:"handoffs"`
	Drops         Drops   `json:"drops"`
}

// Service is the state of one service.
type Service struct {
	Name     string           `json:"name"`
	Protocol string           `json:"protocol"`
	Listen   []netip.AddrPort `json:"listen"`
	Backends int              `json:"backends"`
	Flows    int              `json:"flows"`
	Up       Traffic          `json:"up"`   // to the backends
	Down     Traffic          `json:"down"` // from them

	Probe           string `json:"probe"`
	HealthyBackends int    `json:"healthy_backends"` // up or unchecked, and not drained
}

// Backend is the state of one backend of a service.
type Backend struct {
	Service string  `json:"service"`
	Address string  `json:"address"`
	Weight  int     `json:"weight"`
	Share   float64 `json:"share"` // of new clients, from 0 to 1
	Flows   int     `json:"flows"`
	Up      Traffic `json:"up"`
	Down    Traffic `json:"down"`

	Name          string    `json:"name,omitempty"` // HOST:PORT, if it was given so
	LookupFailure string    `json:"lookup_failure,omitempty"`
	Backup        bool      `json:"backup"`
	State         string    `json:"state"`
	DrainDeadline time.Time `json:"drain_deadline,omitzero"`
	Health        string    `json:"health"`
	HealthSince   time.Time `json:"health_since,omitzero"`
	LastFailure   string    `json:"last_failure,omitempty"`
	LastFailureAt time.Time `json:"last_failure_at,omitzero"`
}

// Bucket is the state of one bucket.
type Bucket struct {
	ID            int     `json:"id"`
	Worker        int     `json:"worker"`
	Pinned        bool    `json:"pinned"`
	Flows         int     `json:"flows"`
	Peers         int     `json:"peers"`
	LoadPerSecond float64 `json:"load_per_second"`
}

// Flow is the state of one relayed flow.
type Flow struct {
	Service     string         `json:"service"`
	Client      netip.AddrPort `json:"client"`
	Listen      netip.AddrPort `json:"listen"`
	Upstream    netip.AddrPort `json:"upstream"`
	Backend     netip.AddrPort `json:"backend"`
	Bucket      int            `json:"bucket"`
	Worker      int            `json:"worker"`
	AgeSeconds  float64        `json:"age_seconds"`
	IdleSeconds float64        `json:"idle_seconds"`
	Up          Traffic        `json:"up"`
	Down        Traffic        `json:"down"`
	Offloaded   bool           `json:"offloaded"`
}

// Tunnel is the state of one tunnel, without its peers.
type Tunnel struct {
	Name       string `json:"name"`
	ConfigFile string `json:"config_file"`
	PublicKey  string `json:"public_key"`
	ListenPort uint16 `json:"listen_port"`
	FwMark     uint32 `json:"fwmark"`
	MTU        int    `json:"mtu"`
	Peers      int    `json:"peers"`
	UAPISocket string `json:"uapi_socket"`
}

// Peer is the state of one WireGuard peer. It holds no secret.
type Peer struct {
	Tunnel           string         `json:"tunnel"`
	Name             string         `json:"name,omitempty"`
	PublicKey        string         `json:"public_key"`
	HasPresharedKey  bool           `json:"has_preshared_key"`
	Endpoint         netip.AddrPort `json:"endpoint,omitzero"`
	AllowedIPs       []netip.Prefix `json:"allowed_ips"`
	KeepaliveSeconds uint16         `json:"keepalive_seconds"`
	LastHandshakeAt  time.Time      `json:"last_handshake_at,omitzero"`
	Handshakes       uint64         `json:"handshakes"`
	Rx               Traffic        `json:"rx"`
	Tx               Traffic        `json:"tx"`
	Bucket           int            `json:"bucket"`
	Worker           int            `json:"worker"`
	Drops            Drops          `json:"drops"`
}

// Check is what `weir check` finds in a valid file.
type Check struct {
	File     string         `json:"file"`
	Workers  int            `json:"workers"`
	Services []CheckService `json:"services"`
	Tunnels  []CheckTunnel  `json:"tunnels"`
	Prefixes []CheckPrefix  `json:"prefixes"`
	Warnings []Warning      `json:"warnings"`
}

// CheckService is a service as configured.
type CheckService struct {
	Name               string           `json:"name"`
	Protocol           string           `json:"protocol"`
	Listen             []netip.AddrPort `json:"listen"`
	Backends           int              `json:"backends"`
	IdleTimeoutSeconds float64          `json:"idle_timeout_seconds"`
	FlowCapacity       int              `json:"flow_capacity"`
	LimitedBy          string           `json:"limited_by"`
}

// CheckTunnel is a tunnel as configured.
type CheckTunnel struct {
	Name       string         `json:"name"`
	ConfigFile string         `json:"config_file"`
	PublicKey  string         `json:"public_key"`
	ListenPort uint16         `json:"listen_port"`
	Addresses  []netip.Prefix `json:"addresses"`
	Peers      int            `json:"peers"`
}

// Warning is about a line that weir accepts but does not act on as written.
type Warning struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Message string `json:"message"`
}
