package tunnel

import (
	"weir/datapath/internal/aead"
	"weir/datapath/internal/engine"
	"weir/datapath/internal/journal"
	"weir/datapath/internal/vnet"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Host is the worker, as its tunnels see it.
type Host interface {
	// Bucket returns nil unless this worker has the bucket.
	Bucket(id uint16) *Bucket
	// Pass copies a packet of the named socket for the bucket's owner.
	Pass(bucket uint16, kind engine.Kind, socket uint32, p *engine.Packet)
	// InboxOf is that of the worker that has the bucket, or is about to.
	InboxOf(bucket uint16) *Inbox
}

// Wire is an engine.Outbox.
type Wire interface {
	Send(s *engine.Socket, path *engine.Path, data []byte, segment int)
	Write(s *engine.Socket, parts [][]byte, packets int)
	Reserve(size int) []byte
	Settle()
}

// Config is what a Worker needs of its worker.
type Config struct {
	ID    int
	Host  Host
	Wire  Wire
	Inbox *Inbox
	Now   *clock.Instant
	Drops *drop.Counts

	Journal *journal.Journal // may be nil
}

// Port is a worker's sockets of one Device.
type Port struct {
	Device *Device
	TUN    *engine.Socket
	V4, V6 *engine.Socket // nil for a family that the host lacks
}

// batchSize is the most packets that go through the cipher at once: enough to
// fill its lanes, and few enough to stay in the cache.
const batchSize = 128

// Worker is one worker's part of every tunnel. It gathers packets, and puts
// them through the cipher in batches.
type Worker struct {
	Config
	Ports     [spec.MaxTunnels + 1]Port // by Device.ID
	Counts    stats.TunnelCounts
	Successor Successor // nil except during an upgrade

	gateway *Gateway
	cipher  aead.Batch
	waiting []*handshake

	opens     []aead.Job
	incoming  []incoming // matches opens, once the sessions are found
	warmth    uint64     // a sum that keeps loads which only fill the cache
	coalescer vnet.Coalescer
	parts     [][]byte
	segment   engine.Packet

	seals    []aead.Job
	outgoing []outgoing
	splitter vnet.Splitter
	icmpAt   clock.Instant
}

// NewWorker makes a worker with no ports.
func (g *Gateway) NewWorker(c Config) *Worker {
	return &Worker{
		Config: c, gateway: g,
		opens: make([]aead.Job, 0, batchSize), incoming: make([]incoming, 0, batchSize),
		seals: make([]aead.Job, 0, 2*batchSize), outgoing: make([]outgoing, 0, 2*batchSize),
		parts: make([][]byte, 0, vnet.MaxSegments),
	}
}

// Flush finishes with every packet so far, and queues the results on the Wire.
func (w *Worker) Flush() {
	w.open()
	w.seal()
}

// cost weighs a packet for the balancer, in small packets.
func cost(size int) uint64 { return 1 + uint64(size)>>11 }
