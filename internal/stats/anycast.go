package stats

import (
	"net/netip"
	"time"
)

// Anycast is a snapshot of a node's announcements.
type Anycast struct {
	Prefixes        []Prefix
	Neighbors       []Neighbor
	KernelTable     uint32
	SpeakerPID      int // 0 while there is none
	SpeakerRestarts int
	Drain           NodeDrain
}

// Prefix is a snapshot of one prefix.
type Prefix struct {
	Prefix        netip.Prefix
	State, Reason string
	Since         time.Time
	Withdrawals   int // for failures
	Addresses     []netip.Addr
}

// Neighbor is a snapshot of one BGP session. The speaker sends it as JSON.
type Neighbor struct {
	Address   netip.Addr `json:"address"`
	ASN       uint32     `json:"asn"`
	State     string     `json:"state"` // as RFC 4271 names it, in lower case
	Since     time.Time  `json:"since"` // it came up or went down
	BFD       string     `json:"bfd"`   // "off", "down", "init" or "up"
	LastError string     `json:"last_error"`
}

// Established reports whether the session carries routes.
func (n Neighbor) Established() bool { return n.State == "established" }

// NodeDrain is the progress of a drain of the whole node.
type NodeDrain struct {
	Phase      string // "enabled", "tagged", "withdrawn" or "drained"
	Reason     string
	Since      time.Time
	PacketRate float64 // a second
}
