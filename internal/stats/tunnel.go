package stats

// TunnelCounts accounts for the packets that a tunnel does not simply pass on.
// Packets in, plus Originated, equal packets out plus drops, Absorbed and Staged.
// A peer may move, so only the sum over all workers has a meaning.
type TunnelCounts struct {
	Absorbed   int // handshakes, cookies and keepalives that ended here
	Originated int // those that we sent, and ICMP errors
	Staged     int // packets that wait for their peer's keys, and handshakes being computed
	Handshakes int // completed
}

// Add adds other to c.
func (c *TunnelCounts) Add(other TunnelCounts) {
	c.Absorbed += other.Absorbed
	c.Originated += other.Originated
	c.Staged += other.Staged
	c.Handshakes += other.Handshakes
}
