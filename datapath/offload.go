package datapath

import (
	"weir/datapath/internal/relay"
	"weir/internal/spec"
)

// Offloader has the kernel forward relayed flows that have proved long-lived.
// All workers call it at once.
type Offloader interface {
	Install(f *spec.Offload) (spec.OffloadHandle, spec.OffloadResult)
	// Counts returns totals since Install, without a system call.
	Counts(h spec.OffloadHandle) spec.OffloadCounts
	SetGuards(h spec.OffloadHandle, up, down *spec.Guard)
	Remove(h spec.OffloadHandle) spec.OffloadCounts
	// SetBackend sends the flows that name another generation to their workers.
	SetBackend(slot uint16, generation uint32)
}

// recall takes from the kernel the flows that next no longer lets it forward.
func (n *Node) recall(next *relay.Table) {
	if n.config.Offloader == nil {
		return
	}
	for slot, old := range n.table.Backends[:min(len(n.table.Backends), spec.BackendSlots)] {
		if generation := next.Backends[slot].Generation; generation != old.Generation {
			n.config.Offloader.SetBackend(uint16(slot), generation)
		}
	}
}
