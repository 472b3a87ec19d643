package api

// Upgrader is the part of a Node that replaces its process.
type Upgrader interface {
	Upgrade(UpgradeRequest) (Upgrade, error)
}

// UpgradeRequest is the body of POST /v1/upgrade.
type UpgradeRequest struct {
	// TimeoutSeconds is how long the new process may take over each step of its
	// start. Zero is the default.
	TimeoutSeconds float64 `json:"timeout_seconds,omitempty"`
}

// Upgrade is an upgrade that has succeeded.
type Upgrade struct {
	Binary  string  `json:"binary"`
	From    Process `json:"from"`
	To      Process `json:"to"`
	Seconds float64 `json:"seconds"`
}

// Process is one process of a daemon.
type Process struct {
	Build
	PID int `json:"pid"`
}
