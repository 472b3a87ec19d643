package engine

import (
	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/inet"
)

// LossFunc hears of datagrams that the kernel refused, after they are counted.
// It must not use the Outbox.
type LossFunc func(s *Socket, path *Path, why drop.Reason, packets, size int)

// lostFrom counts and reports a part of m, or all of it.
func (o *Outbox) lostFrom(m *message, packets, size int, errno unix.Errno) {
	o.lost(m.socket.Kind, packets, size, errno)
	if o.OnLoss != nil && m.socket.Kind != TUN {
		o.OnLoss(m.socket, &m.path, reasonOf(m.socket.Kind, errno), packets, size)
	}
}

// SegmentLimit returns the largest datagram that goes to a host in trains, if
// there is a limit.
func (o *Outbox) SegmentLimit(to *inet.IP) (largest int, limited bool) {
	largest, limited = o.limits.largest[*to]
	return largest, limited || o.noGSO
}
