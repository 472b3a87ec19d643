package spec

import "time"

// ProbeKind names what a probe speaks. The zero value is no probe.
type ProbeKind string

// The kinds of probe.
const (
	ProbeDNS       ProbeKind = "dns"
	ProbeSTUN      ProbeKind = "stun"
	ProbeQUIC      ProbeKind = "quic"
	ProbeWireGuard ProbeKind = "wireguard"
	ProbeUDP       ProbeKind = "udp"
	ProbeTCP       ProbeKind = "tcp"
	ProbeHTTP      ProbeKind = "http"
)

// Probe says how a server's health is checked. It is comparable.
type Probe struct {
	Kind              ProbeKind
	Interval, Timeout time.Duration
	Rise, Fall        int    // results in a row that change the verdict
	Port              uint16 // 0: the backend's own
	Proxy             bool   // start with a PROXY protocol LOCAL header

	// DNS. Without a name, the question is for the root.
	Name string
	Type uint16

	// UDP. The strings hold any bytes.
	Send, Expect string

	// HTTP.
	Path, Host string
	Status     int // 0: any from 200 to 399

	// WireGuard: the prober's private key, and the backends' public key.
	PrivateKey, PublicKey, PresharedKey Key
}

// ProbeSockets is how many of a process's descriptors are kept for probes.
func ProbeSockets(fileLimit int) int { return min(max(fileLimit/32, 4), 1024) }
