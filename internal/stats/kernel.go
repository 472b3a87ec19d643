package stats

import (
	"weir/internal/drop"
	"weir/internal/spec"
)

// Kernel is a snapshot of the BPF programs.
type Kernel struct {
	PinDir     string // empty: the maps are not pinned
	Interfaces []Interface
	Devices    []Device
	Seen       Seen
	Steered    Steered
	Offload    Offload
	Drops      drop.Counts // in XDP and TC
	Fallbacks  []Fallback
}

// Interface is a device that weir is attached to.
type Interface struct {
	Name    string
	XDP     string           // "driver", "generic" or "off"
	Offload spec.OffloadMode // never auto
	Why     string           // the reason for Offload
}

// Device says what a device that is up does for UDP. Each feature is
// "hardware", "software" or "off".
type Device struct {
	Name         string
	Segmentation string
	GRO          string
}

// Seen counts the frames that XDP or TC passed to the stack, by what they were.
type Seen struct {
	Relay    uint64 // UDP to a service's listener
	Tunnel   uint64 // UDP to a tunnel's listener
	Fragment uint64 // a piece of a UDP datagram to one of the host's addresses
	Other    uint64 // everything else
}

// Steered counts the choices of the steering programs. A train of coalesced
// datagrams counts once.
type Steered struct {
	Hash     uint64 // by the hash of the flow
	Index    uint64 // by WireGuard receiver index
	Missed   uint64 // left to the kernel's hash, for want of a listener or socket
	Route    uint64 // plaintext, by its destination
	Unrouted uint64 // plaintext with no peer, given to worker 0
	CPU      uint64 // sent by XDP to their owner's CPU
}

// Offload counts what the kernel forwards by itself.
type Offload struct {
	Flows, MaxFlows int
	Forwarded       Traffic
	Returned        Returned
}

// Returned counts the datagrams of offloaded flows that went to a worker
// after all, by cause. They are not drops.
type Returned struct {
	Revoked    uint64 // the flow, its backend or the daemon's lease had ended
	Guard      uint64
	NoRoute    uint64
	NoNeighbor uint64
	TooBig     uint64
	Egress     uint64 // the outgoing device cannot send XDP frames
}
