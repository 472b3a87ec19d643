package daemon

import (
	"encoding/json"
	"time"

	"weir/cmd/internal/config"
	"weir/cmd/internal/health"
	"weir/cmd/internal/instance"
	"weir/cmd/internal/pool"
	"weir/cmd/internal/tunnel"
	"weir/internal/handover"
	"weir/internal/stats"
	"weir/steering"
)

// The daemon's part of the hand-over format, around the datapath's. Later
// releases read it: add fields, and never rename or remove one.
//
//	old                        new
//	                        <- hello    no secret goes to a program that is not weir
//	daemon                  ->
//	       the datapath's messages
//	                        <- serving
//	commit                  ->          the point of no return
//	ends                    ->          the new one takes requests

// socketEnv names the descriptor of the hand-over socket to the new process.
const socketEnv = "WEIR_UPGRADE_FD"

type hello struct {
	PID     int    `json:"pid"`
	Version string `json:"version"`
	Commit  string `json:"commit"`
	Go      string `json:"go"`
}

// legacy is the body of "daemon". Drains, pins to backends and blocks are not
// here, because they are in the saved state.
type legacy struct {
	Binary     string           `json:"binary"`
	Started    time.Time        `json:"started"`
	LastReload *reloadState     `json:"last_reload"`
	Config     *config.Source   `json:"config"`
	Key        [2]uint64        `json:"key"`
	Fallbacks  []stats.Fallback `json:"fallbacks"`

	Lock     instance.LockState       `json:"lock"`
	LockFile handover.File            `json:"lock_file"`
	Sockets  map[string]handover.File `json:"sockets"`

	Steering *steering.Handover `json:"steering"` // null without eBPF
	Orders   steering.Orders    `json:"orders"`
	Pools    pool.Memory        `json:"pools"`
	Tunnels  []tunnel.State     `json:"tunnels"`
	Anycast  *anycastState      `json:"anycast"`
}

type reloadState struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

type anycastState struct {
	Node   json.RawMessage `json:"node"`
	Files  []handover.File `json:"files"`
	Checks []health.State  `json:"checks"` // in the order of the configuration
}
