// Package speaker is both ends of the pipe between the daemon and the process
// that announces its routes.
//
// The pipe is a SOCK_SEQPACKET pair, so no message is ever half read and the
// daemon's end can pass to another process between any two. The daemon sends
// an Order, which is all that it wants, and the speaker answers with a Report.
package speaker

import (
	"time"

	"weir/internal/spec"
	"weir/internal/stats"
)

// Version is the pipe's. A speaker outlives upgrades, so a daemon may meet an
// older one: raise this for any change that an older speaker must not ignore.
const Version = 1

const (
	maxMessage = 200 << 10
	pipeFD     = 3 // in the speaker
)

// Route is a route to announce.
type Route struct {
	spec.Path
	Draining bool `json:"draining,omitempty"`
}

// Order is what the daemon wants. It holds passwords.
type Order struct {
	Version int          `json:"version"`
	ID      uint64       `json:"id"`
	Speaker spec.Speaker `json:"speaker"`
	Routes  []Route      `json:"routes"`
	// Lease is how long the routes last without another order.
	Lease time.Duration `json:"lease"`
}

// Report answers the Order with the same ID, once that has been carried out.
type Report struct {
	Version   int              `json:"version"`
	ID        uint64           `json:"id"`
	Neighbors []stats.Neighbor `json:"neighbors"`
	Error     string           `json:"error"`
}
