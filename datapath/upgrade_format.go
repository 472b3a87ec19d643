package datapath

import (
	"net/netip"
	"time"

	"weir/datapath/internal/relay"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// The datapath's part of the hand-over format. An upgrade is a move of every
// bucket to the same worker of another process.
//
//	old                                 new
//	node, then peers for each tunnel ->
//	                                 <- ready
//	hints                            ->
//	buckets                          ->          a few at a time; from then on
//	                                 <- adopted  their packets are streamed over
//	buckets (none), tables           ->
//	                                 <- swapped  its BPF programs are in place
//	switch                           ->          the old one has stopped reading
//	                                 <- reading

// stepTimeout bounds a step during which packets depend on the other process.
const stepTimeout = 3 * time.Second

// nodeState comes with a descriptor for each worker: first of the packet
// streams, then of each listener, then of each tunnel's TUN.
type nodeState struct {
	Workers   int               `json:"workers"`
	Owners    []uint8           `json:"owners"`
	Listeners []listenerState   `json:"listeners"`
	Tunnels   []tunnelState     `json:"tunnels"`
	Slots     []relay.SlotState `json:"slots"`
	Indexes   []byte            `json:"indexes"` // a bit for each slot in use; null if the node has never had a tunnel
}

type listenerState struct {
	ID        int            `json:"id"`
	Address   netip.AddrPort `json:"address"`
	Tunnel    int            `json:"tunnel"`
	Fragments uint8          `json:"fragments"`
}

type tunnelState struct {
	ID         int      `json:"id"`
	Name       string   `json:"name"`
	Index      int      `json:"index"`
	PrivateKey spec.Key `json:"private_key"`
	MTU        int32    `json:"mtu"`
	Port       uint16   `json:"port"`
	AnyPort    bool     `json:"any_port"`
	Mark       uint32   `json:"mark"`
	NoUSO      string   `json:"no_uso"` // why
	Writer     bool     `json:"writer"` // one more descriptor follows its queues
}

func (s *tunnelState) files(workers int) int {
	if s.Writer {
		return workers + 1
	}
	return workers
}

// counterState is the body of "switch".
type counterState struct {
	Moves    uint64        `json:"moves"`
	TunDrops uint64        `json:"tun_drops"`
	Workers  []workerState `json:"workers"`
}

type workerState struct {
	In          stats.Traffic      `json:"in"`
	Out         stats.Traffic      `json:"out"`
	Handoffs    uint64             `json:"handoffs"`
	Drops       map[string]uint64  `json:"drops"`
	SocketDrops map[uint32]uint32  `json:"socket_drops"` // by listener: what Drops includes
	Tunnels     stats.TunnelCounts `json:"tunnels"`
	Up          []stats.Traffic    `json:"up"` // by slot
	Down        []stats.Traffic    `json:"down"`
	Busy        time.Duration      `json:"busy"`
	Latency     stats.Latency      `json:"latency"`
	ZeroCopy    stats.ZeroCopy     `json:"zero_copy"`
}

// packetRecord describes a streamed packet. A section of their bytes follows.
type packetRecord struct {
	remote                inet.Addr
	local                 inet.IP
	size, segment, socket uint32
	tun                   bool
	tos                   uint8
	_                     [2]uint8
}

func (w *worker) exportCounters() workerState {
	s := workerState{
		In: w.in, Out: w.out.Sent, Handoffs: w.passed, Drops: w.drops.Named(), SocketDrops: map[uint32]uint32{},
		Busy: w.busy(), Latency: w.latency, ZeroCopy: w.out.ZeroCopy,
	}
	for _, l := range w.listeners {
		if l != nil {
			s.SocketDrops[l.ID] = l.drops
		}
	}
	if w.tunnels != nil {
		s.Tunnels = w.tunnels.Counts
	}
	for _, c := range w.relay.Backends {
		s.Up, s.Down = append(s.Up, c.Up), append(s.Down, c.Down)
	}
	return s
}

// abandonStaged counts as dropped the handshakes that are still in the pool, as
// they end with this process. Nothing else is staged once the buckets have gone.
func (c *counterState) abandonStaged() {
	left := 0
	for i := range c.Workers { // one worker may have staged what another concluded
		left += c.Workers[i].Tunnels.Staged
		c.Workers[i].Tunnels.Staged = 0
	}
	if left > 0 {
		c.Workers[0].Drops[drop.HandshakeQueueFull.String()] += uint64(left)
	}
}

func (w *worker) importCounters(s *workerState) {
	w.in.Add(s.In)
	w.out.Sent.Add(s.Out)
	w.passed += s.Handoffs
	w.busyBefore = s.Busy
	w.latency.Add(&s.Latency)
	w.out.ZeroCopy.Sends += s.ZeroCopy.Sends
	w.out.ZeroCopy.Copied += s.ZeroCopy.Copied
	for name, packets := range s.Drops {
		if why, known := drop.Named(name); known {
			w.drops[why] += packets
		}
	}
	for _, l := range w.listeners {
		if l != nil {
			l.drops = s.SocketDrops[l.ID]
		}
	}
	if w.tunnels != nil {
		w.tunnels.Counts.Add(s.Tunnels)
	}
	for slot := range min(len(s.Up), len(s.Down), len(w.relay.Backends)) {
		w.relay.Backends[slot].Up.Add(s.Up[slot])
		w.relay.Backends[slot].Down.Add(s.Down[slot])
	}
}
