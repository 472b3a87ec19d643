package journal

import (
	"weir/datapath/internal/engine"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

// Carry makes e the event of a datagram, or of a train of segment-byte datagrams.
func Carry(e *stats.Event, data []byte, segment int) {
	p := engine.Packet{Data: data, Segment: segment}
	e.Packets, e.Bytes, e.Size = p.Count(), len(data), min(segment, len(data))
	e.Data = data[:e.Size]
}

// Refuse remembers and traces the drop of a packet that came to local.
func (j *Journal) Refuse(local *inet.Addr, p *engine.Packet, why drop.Reason) {
	j.Drop(&p.Remote, why, p.Count())
	if j.Tracing() && j.Follows(&p.Remote) {
		e := stats.Event{Action: stats.Dropped, Drop: why, Client: p.Remote.Netip(), Listen: local.Netip()}
		Carry(&e, p.Data, p.Segment)
		j.Emit(&e)
	}
}
