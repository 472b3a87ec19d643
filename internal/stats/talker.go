package stats

import (
	"net/netip"

	"weir/internal/spec"
)

// Talker is the traffic of a flow or a peer, both ways together.
type Talker struct {
	TalkerID
	Endpoint       netip.AddrPort // a flow's client, or where a peer is now
	Bucket, Worker int
	Offloaded      bool
	Traffic
}

// TalkerID tells talkers apart. A flow has no Peer, and a peer no addresses.
type TalkerID struct {
	Name           string // of the service or the tunnel
	Client, Listen netip.AddrPort
	Peer           spec.Key
}
