package spec

import "net/netip"

// Key is a WireGuard private, public or preshared key. All zeros means none.
type Key [32]byte

// TunnelChange edits a tunnel as a UAPI set request does: a nil field keeps
// its value.
type TunnelChange struct {
	PrivateKey   *Key
	ListenPort   *uint16 // 0 picks a free port
	FwMark       *uint32
	ReplacePeers bool // first remove every peer
	Peers        []PeerChange
}

// PeerChange adds, edits or removes one peer.
type PeerChange struct {
	PublicKey         Key
	Remove            bool
	UpdateOnly        bool // do nothing if there is no such peer
	PresharedKey      *Key
	Endpoint          netip.AddrPort // the zero value keeps it
	Keepalive         *uint16        // seconds; 0 is off
	ReplaceAllowedIPs bool           // first remove the peer's prefixes
	AllowedIPs        []AllowedIP    // applied in order
}

// AllowedIP gives a prefix to a peer, from whichever peer had it, or takes
// it away.
type AllowedIP struct {
	Prefix netip.Prefix
	Remove bool
}

// IndexSlots is the size of the node's table of receiver indexes. An index
// lives in slot index % IndexSlots; indexes are drawn at random until one
// falls on a free slot, so a lookup is a single load, in Go and in BPF.
const IndexSlots = 1 << 21

// Route steers plaintext for Prefix to the worker that owns Bucket.
type Route struct {
	Prefix netip.Prefix
	Bucket int
}
