package node

import "net/netip"

// Prefix is an element of "weir anycast list".
type Prefix struct {
	Prefix        netip.Prefix
	State, Reason string
	Withdrawals   int
	Neighbors     []Neighbor
}

// Neighbor is one of a Prefix's BGP sessions.
type Neighbor struct {
	Address    netip.Addr
	State, BFD string
}

// Drain is the answer to "weir node drain".
type Drain struct{ Phase, Reason string }

// AnycastStatus is the part of "weir status" that is about the speaker.
type AnycastStatus struct {
	Anycast struct {
		SpeakerPID int `json:"speaker_pid"`
	}
}
