package spec

import (
	"net/netip"
	"time"
)

// The limits of an Anycast. They keep all of it within one message to the speaker.
const (
	MaxPrefixes    = 128
	MaxNeighbors   = 64
	MaxCommunities = 16 // of each size, on one prefix
)

// Anycast is a node's virtual addresses and the way in which they are announced.
type Anycast struct {
	Prefixes []Prefix
	Speaker  Speaker

	DrainDelay  time.Duration // from tagging a route to withdrawing it
	DrainQuiet  time.Duration // with no packet, after which traffic has gone
	StopTimeout time.Duration // the longest wait for that when the daemon stops
}

// Speaker says who hears of the prefixes: Neighbors, or else a KernelTable.
// It and the types within it travel as JSON to a process of an older build.
type Speaker struct {
	ASN         uint32           `json:"asn"`
	RouterID    netip.Addr       `json:"router_id"` // invalid: derive it
	Listen      []netip.AddrPort `json:"listen"`    // all with one port
	Neighbors   []Neighbor       `json:"neighbors"`
	KernelTable uint32           `json:"kernel_table"`
}

// Neighbor is a BGP session. It carries the prefixes of its address's family.
type Neighbor struct {
	Address       netip.Addr    `json:"address"`
	Port          uint16        `json:"port"`
	ASN           uint32        `json:"asn"`
	LocalAddress  netip.Addr    `json:"local_address"`
	Password      string        `json:"password"`
	Passive       bool          `json:"passive"`
	Hops          uint8         `json:"hops"` // 1: on a link of ours
	TTLSecurity   bool          `json:"ttl_security"`
	HoldTime      time.Duration `json:"hold_time"`
	BFDInterval   time.Duration `json:"bfd_interval"` // 0: no BFD
	BFDMultiplier uint8         `json:"bfd_multiplier"`
}

// Path is a prefix with its BGP attributes.
type Path struct {
	Prefix           netip.Prefix `json:"prefix"`
	Communities      []uint32     `json:"communities,omitempty"`
	LargeCommunities [][3]uint32  `json:"large_communities,omitempty"`
	MED              *uint32      `json:"med,omitempty"`
	LocalPref        uint32       `json:"local_pref"`        // for iBGP
	Prepend          uint8        `json:"prepend,omitempty"` // for eBGP
}

// Prefix is a Path, and what has to work for it to be announced.
type Prefix struct {
	Path
	Addresses []netip.Addr // that the host must have
	Services  []string
	Tunnels   []string
	Checks    []Check // all must pass, whatever RequireAny says

	RequireAny    bool // one of the services and tunnels will do
	MinBackends   int
	StayAnnounced bool // a service with no healthy backend at all still counts
	HoldDown      time.Duration
	MaxHoldDown   time.Duration
}

// Check is a TCP or HTTP probe of something beside weir. It is comparable.
type Check struct {
	Address netip.AddrPort
	Probe   Probe
}

func (c Check) String() string {
	return "the " + string(c.Probe.Kind) + " check of " + c.Address.String()
}
