package api

import (
	"iter"
	"net/http"
	"net/netip"
	"time"
)

// BlockRequest asks for sources to be blocked, or let in again.
type BlockRequest struct {
	Prefix     string  `json:"prefix"`                // or an address
	TTLSeconds float64 `json:"ttl_seconds,omitempty"` // 0: until it is removed
}

// Block is a prefix from which no listener takes a packet.
type Block struct {
	Prefix netip.Prefix `json:"prefix"`
	Since  time.Time    `json:"since"`
	Until  time.Time    `json:"until,omitzero"`
}

// Blocked reports on adding a block.
type Blocked struct {
	Block
	KilledFlows int `json:"killed_flows"`
}

// Unblocked reports on removing a block.
type Unblocked struct {
	Prefix    netip.Prefix `json:"prefix"`
	Removed   bool         `json:"removed"`             // false if there was no such block
	CoveredBy netip.Prefix `json:"covered_by,omitzero"` // a wider block that still holds
}

// Blocklist is the part of a Node that blocks sources.
type Blocklist interface {
	Blocks() iter.Seq[Block]
	AddBlock(p netip.Prefix, ttl time.Duration) (Blocked, error)
	RemoveBlock(p netip.Prefix) (Unblocked, error)
}

// MaxBlockTTL is the longest time after which a block may lapse.
const MaxBlockTTL = 366 * 24 * time.Hour

// Parse checks the request.
func (r BlockRequest) Parse() (p netip.Prefix, ttl time.Duration, err error) {
	f, err := FlowSelector{Client: r.Prefix}.Filter()
	switch {
	case err != nil || f.Port != 0 || !f.Client.IsValid():
		return p, 0, Invalid("a block takes a prefix such as 192.0.2.0/24, or an address without a port")
	case r.TTLSeconds < 0 || r.TTLSeconds > MaxBlockTTL.Seconds():
		return p, 0, Invalid("a block's time to live is at most 366 days, and not negative")
	}
	return f.Client, time.Duration(r.TTLSeconds * float64(time.Second)), nil
}

func blockRoutes(mux *http.ServeMux, n Blocklist) {
	mux.Handle("GET /v1/blocks", list(func(*http.Request) (iter.Seq[Block], error) { return n.Blocks(), nil }))
	mux.Handle("POST /v1/blocks/add", one(byBody(func(r BlockRequest) (Blocked, error) {
		p, ttl, err := r.Parse()
		if err != nil {
			return Blocked{}, err
		}
		return n.AddBlock(p, ttl)
	})))
	mux.Handle("POST /v1/blocks/remove", one(byBody(func(r BlockRequest) (Unblocked, error) {
		p, _, err := r.Parse()
		if err != nil {
			return Unblocked{}, err
		}
		return n.RemoveBlock(p)
	})))
}
