// Package drop names every reason for which weir discards a packet.
package drop

import "slices"

// Reason says why a packet was discarded. Its name is part of weir's
// interface; its number is not.
type Reason uint8

// The reasons. None means that the packet was kept.
const (
	None Reason = iota

	Truncated
	SocketFull
	HandoffFull
	HoldFull
	SendFull
	TooBig
	Unreachable
	SendFailed
	ListenerClosed
	UpgradeFailed

	FlowTableFull
	PortsExhausted
	NoBackend
	UnknownReply
	Blocked
	Denied
	RateLimited

	Malformed
	UnknownIndex
	BadMAC1
	CookieRequired
	HandshakeRate
	HandshakeQueueFull
	BadHandshake
	UnknownPeer
	HandshakeReplay
	BadTag
	Replay
	KeyExpired
	BadInnerPacket
	SourceNotAllowed
	NoPeer
	NoEndpoint
	PeerQueueFull
	HandshakeTimeout
	TunFull
	TunWriteFailed

	count
)

var names = [count]string{
	None:               "none",
	Truncated:          "truncated",
	SocketFull:         "socket_full",
	HandoffFull:        "handoff_full",
	HoldFull:           "hold_full",
	SendFull:           "send_full",
	TooBig:             "too_big",
	Unreachable:        "unreachable",
	SendFailed:         "send_failed",
	UpgradeFailed:      "upgrade_failed",
	ListenerClosed:     "listener_closed",
	FlowTableFull:      "flow_table_full",
	PortsExhausted:     "ports_exhausted",
	NoBackend:          "no_backend",
	UnknownReply:       "unknown_reply",
	Blocked:            "blocked",
	Denied:             "denied",
	RateLimited:        "rate_limited",
	Malformed:          "malformed",
	UnknownIndex:       "unknown_index",
	BadMAC1:            "bad_mac1",
	CookieRequired:     "cookie_required",
	HandshakeRate:      "handshake_rate",
	HandshakeQueueFull: "handshake_queue_full",
	BadHandshake:       "bad_handshake",
	UnknownPeer:        "unknown_peer",
	HandshakeReplay:    "handshake_replay",
	BadTag:             "bad_tag",
	Replay:             "replay",
	KeyExpired:         "key_expired",
	BadInnerPacket:     "bad_inner_packet",
	SourceNotAllowed:   "source_not_allowed",
	NoPeer:             "no_peer",
	NoEndpoint:         "no_endpoint",
	PeerQueueFull:      "peer_queue_full",
	HandshakeTimeout:   "handshake_timeout",
	TunFull:            "tun_full",
	TunWriteFailed:     "tun_write_failed",
}

func (r Reason) String() string { return names[r] }

// Named returns the reason of that name.
func Named(name string) (Reason, bool) {
	i := slices.Index(names[:], name)
	return Reason(max(i, 0)), i >= 0
}

// Counts holds the number of packets dropped for each Reason.
type Counts [count]uint64

// Add adds other to c.
func (c *Counts) Add(other *Counts) {
	for r, n := range other {
		c[r] += n
	}
}

// Total is the number of packets dropped for any reason.
func (c *Counts) Total() (sum uint64) {
	for _, n := range c {
		sum += n
	}
	return sum
}

// Named returns the counts that are not zero, by name.
func (c *Counts) Named() map[string]uint64 {
	named := map[string]uint64{}
	for r, n := range c {
		if n != 0 {
			named[names[r]] = n
		}
	}
	return named
}
