package api

import (
	"net/http"
	"net/netip"
	"strconv"

	"weir/cmd/internal/text"
)

// Talkers is the busiest flows and peers of a sample of the buckets.
type Talkers struct {
	Talkers []Talker `json:"talkers"` // most packets first
	Sampled int      `json:"sampled"` // flows and peers that were looked at
	Total   int      `json:"total"`
}

// Talker is a flow of a service or a peer of a tunnel. Its rates count both ways.
type Talker struct {
	Service          string         `json:"service,omitempty"`
	Tunnel           string         `json:"tunnel,omitempty"`
	Client           netip.AddrPort `json:"client,omitzero"`
	PublicKey        string         `json:"public_key,omitempty"`
	Name             string         `json:"name,omitempty"`
	Bucket           int            `json:"bucket"`
	Worker           int            `json:"worker"`
	Offloaded        bool           `json:"offloaded"`
	PacketsPerSecond float64        `json:"packets_per_second"`
	BytesPerSecond   float64        `json:"bytes_per_second"`
	LoadPerSecond    float64        `json:"load_per_second"` // its part of its worker's
}

// Sampler finds the busiest clients.
type Sampler interface {
	// Talkers looks in the given buckets first.
	Talkers(buckets []int) (Talkers, error)
}

func talkerRoutes(mux *http.ServeMux, n Sampler) {
	mux.Handle("GET /v1/talkers", one(func(r *http.Request) (Talkers, error) {
		var buckets []int
		for _, word := range r.URL.Query()["bucket"] {
			id, err := strconv.Atoi(word)
			if err != nil {
				return Talkers{}, Invalid("%s is not a number", text.Quote(word))
			}
			buckets = append(buckets, id)
		}
		return n.Talkers(buckets)
	}))
}
