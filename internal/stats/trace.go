package stats

import (
	"net/netip"
	"time"

	"weir/internal/drop"
	"weir/internal/spec"
)

// SnapLength is the most bytes of a packet that a trace keeps.
const SnapLength = 512

// TraceFilter selects the events of a trace. It has a Client, a Peer or both.
type TraceFilter struct {
	FlowFilter
	// Peer, unless zero, alone decides on events that belong to some peer.
	Peer    spec.Key
	Payload bool // keep the start of each packet
}

// Action is what happened in an Event.
type Action string

// The actions.
const (
	Started   Action = "start"
	Ended     Action = "end"
	Forwarded Action = "forward"
	Dropped   Action = "drop"
	Offloaded Action = "offload"
	Recalled  Action = "recall"
	GivenBack Action = "to_worker"
	HandedOff Action = "handoff"
	Decrypted Action = "decrypt"
	Encrypted Action = "encrypt"
	Staged    Action = "wait"
	Handshake Action = "handshake"
	Keepalive Action = "keepalive"
)

// Event is one decision about a packet, a train or a flow.
type Event struct {
	At     time.Duration // CLOCK_MONOTONIC
	Hook   string        // "xdp" or "tc"; empty on a worker
	Worker int
	Action Action
	Drop   drop.Reason
	Detail string
	Down   bool // towards the client

	Client, Listen, Backend netip.AddrPort
	Peer                    spec.Key

	Packets, Bytes int
	// Data is the start of the first datagram's payload, which has Size bytes.
	// With Inner it is an IP packet inside a tunnel.
	Data  []byte
	Size  int
	Inner bool
	// The addresses of that packet.
	Source, Destination netip.Addr
}

// Trace is a running trace. One goroutine uses it.
type Trace interface {
	// Take appends the events so far, and counts those that found no room
	// since the last call.
	Take(events []Event) (all []Event, skipped uint64)
	Stop()
}
