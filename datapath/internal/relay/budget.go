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
	order    []uint16 // ports are taken in turn, so a freed one waits for the next round
	next     int
	held     [1 << 16]bool
}

// NewBudget allows maxFlows flows, and maxPorts ports of the range at a time.
func NewBudget(maxFlows int, ports spec.PortRange, maxPorts int) *Budget {
	b := &Budget{maxFlows: int64(maxFlows), maxPorts: min(maxPorts, ports.Len()), order: make([]uint16, ports.Len())}
	// In random order, so that nobody can forge replies by counting.
	for i, p := range rand.Perm(ports.Len()) { //nolint:gosec // the runtime seeds ChaCha8 from the system
		b.order[i] = ports.First + uint16(p)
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
	if b.portsLeft() <= 0 {
		return 0, false
	}
	for { // fewer are held than there are
		if port, b.next = b.order[b.next], (b.next+1)%len(b.order); !b.held[port] {
			b.held[port] = true
			b.ports.Add(1)
			return port, true
		}
	}
}

// claimPort accounts for the port of an inherited socket.
func (b *Budget) claimPort(port uint16) { b.setPort(port, true, 1) }

func (b *Budget) givePort(port uint16) { b.setPort(port, false, -1) }

func (b *Budget) setPort(port uint16, held bool, change int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held[port] = held
	b.ports.Add(change)
}
