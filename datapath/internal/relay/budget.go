package relay

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"weir/internal/spec"
)

// Budget is what all workers draw on when a flow starts: room in the flow
// table, and upstream ports.
type Budget struct {
	maxFlows int64
	flows    atomic.Int64

	maxPorts int
	ports    atomic.Int64 // in use; written under mu
	mu       sync.Mutex
	free     []uint16 // a ring: the port that has rested longest goes first
	head     int
}

// NewBudget allows maxFlows flows, and maxPorts ports of the range at a time.
func NewBudget(maxFlows int, ports spec.PortRange, maxPorts int) *Budget {
	b := &Budget{maxFlows: int64(maxFlows), maxPorts: min(maxPorts, ports.Len()), free: make([]uint16, ports.Len())}
	// In random order, so that nobody can forge replies by counting.
	for i, p := range rand.Perm(ports.Len()) { //nolint:gosec // the runtime seeds ChaCha8 from the system
		b.free[i] = ports.First + uint16(p)
	}
	return b
}

// Ports returns how many ports are in use, and how many may be.
func (b *Budget) Ports() (used, limit int) { return int(b.ports.Load()), b.maxPorts }

func (b *Budget) takeFlow() bool {
	if b.flows.Add(1) > b.maxFlows {
		b.flows.Add(-1)
		return false
	}
	return true
}

func (b *Budget) portsLeft() int { return b.maxPorts - int(b.ports.Load()) }

func (b *Budget) portsShort() bool { return b.portsLeft() <= b.maxPorts/8 }

// short reports whether either flows or ports are nearly used up.
func (b *Budget) short() bool { return b.portsShort() || b.flows.Load() >= b.maxFlows-b.maxFlows/8 }

func (b *Budget) takePort() (port uint16, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.portsLeft() == 0 {
		return 0, false
	}
	port, b.head = b.free[b.head], (b.head+1)%len(b.free)
	b.ports.Add(1)
	return port, true
}

func (b *Budget) givePort(port uint16) {
	b.mu.Lock()
	defer b.mu.Unlock()
	waiting := len(b.free) - int(b.ports.Load())
	b.free[(b.head+waiting)%len(b.free)] = port
	b.ports.Add(-1)
}
