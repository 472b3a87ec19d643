package stats

import "weir/internal/drop"

// Kernel is a snapshot of the BPF programs.
type Kernel struct {
	PinDir     string // empty: the maps are not pinned
	Interfaces []Interface
	Seen       Seen
	Steered    Steered
	Drops      drop.Counts // in XDP and TC
	Fallbacks  []Fallback
}

// Interface is a device that weir is attached to.
type Interface struct {
	Name string
	XDP  string // "driver", "generic" or "off"
}

// Seen counts the frames that XDP passed on, by what they were.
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
}
