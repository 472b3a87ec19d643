package spec

import (
	"time"

	"weir/internal/inet"
)

// OffloadMode names the hook in which the kernel forwards established flows.
type OffloadMode string

// The offload modes.
const (
	OffloadAuto OffloadMode = "auto"
	OffloadXDP  OffloadMode = "xdp"
	OffloadTC   OffloadMode = "tc"
	OffloadOff  OffloadMode = "off"
)

// Limits of offload.
const (
	DefaultOffloadFlows = 1 << 16
	MaxOffloadFlows     = 1 << 22
	BackendSlots        = 1 << 16 // over all services
	GuardBytes          = 24
)

// Offload asks the kernel to forward both directions of one relayed flow.
type Offload struct {
	Client, Listen inet.Addr // Listen is the address spoken to, never a wildcard
	// Upstream is our end towards the backend. A zero or unspecified IP stands
	// for the route's source address.
	Upstream, Backend inet.Addr
	// The flow is forwarded only while its backend's slot holds Generation.
	Slot       uint16
	Generation uint32
	Answered   bool  // answered flows have first claim on the table
	Up, Down   Guard // on datagrams from the client, and from the backend
}

// A Guard keeps some of a flow's datagrams for the worker. The kernel forwards
// a datagram only if it has Len bytes or more and payload[i]&Mask[i] equals
// Value[i]&Mask[i] for every i below Len. The zero Guard lets all through.
type Guard struct {
	Len         uint8 // at most GuardBytes
	Not         bool  // forward those of Len bytes or more that differ instead
	Value, Mask [GuardBytes]byte
}

// OffloadHandle names an offloaded flow. Zero names none. A handle has one
// holder at a time, and moves with its flow.
type OffloadHandle uint32

// OffloadResult is the kernel's answer to an Offload.
type OffloadResult uint8

// The answers.
const (
	Offloaded OffloadResult = iota
	// OffloadFull means that there is no room now; there may be in a second.
	OffloadFull
	// OffloadUnfit means that the kernel cannot carry this flow: it mixes
	// families, has a link-local or loopback end, or a backend that is on this
	// host or has no route. Only a change of routes alters that.
	OffloadUnfit
)

// OffloadCounts is what the kernel has forwarded for a flow since it was
// installed. Bytes are payload bytes, and a train counts as its datagrams.
type OffloadCounts struct {
	UpPackets, UpBytes     uint64
	DownPackets, DownBytes uint64
	Idle                   time.Duration // since the last of them, or the install
	// Revoked means that the kernel has given the flow back, and that its
	// holder should remove it: the backend's generation or the route's source
	// address changed, or an answered flow needs the room.
	Revoked bool
}
