package tunnel

import (
	"slices"

	"weir/datapath/internal/vnet"
	"weir/internal/drop"
)

const (
	// maxStaged is how many packets may wait for one peer's keys, unless they
	// came in a single read.
	maxStaged = 128
	// maxStagedBytes bounds them for the node. Beyond crowdedBytes a peer keeps
	// only its newest read, so that floods to a few silent peers leave room for
	// the first packet of every other.
	maxStagedBytes = 32 << 20
	crowdedBytes   = maxStagedBytes / 2
	// stagedOverhead is about what a read takes beyond its bytes.
	stagedOverhead = 64
)

// stagedRead is a copy of a read from the TUN.
type stagedRead struct {
	data    []byte
	packets int
}

func (r *stagedRead) size() int64 { return int64(len(r.data) + stagedOverhead) }

// stage keeps a read until p has keys. The oldest give way.
func (w *Worker) stage(p *Peer, read []byte, packets int) {
	r, used, total := stagedRead{read, packets}, &w.gateway.stagedBytes, packets
	for i := range p.staged {
		total += p.staged[i].packets
	}
	old := 0
	for ; old < len(p.staged) && (total > maxStaged || used.Load()+r.size() > crowdedBytes); old++ {
		total -= p.staged[old].packets
		w.unstage(p.staged[old])
		w.drop(p, drop.PeerQueueFull, p.staged[old].packets)
	}
	p.staged = slices.Delete(p.staged, 0, old)
	if used.Load()+r.size() > maxStagedBytes {
		w.drop(p, drop.PeerQueueFull, packets)
		return
	}
	used.Add(r.size())
	w.Counts.Staged += packets
	p.staged = append(p.staged, stagedRead{slices.Clone(read), packets})
}

func (w *Worker) unstage(r stagedRead) {
	w.gateway.stagedBytes.Add(-r.size())
	w.Counts.Staged -= r.packets
}

// sendStaged follows a new session, and reports whether anything was waiting.
func (w *Worker) sendStaged(p *Peer) bool {
	staged := p.staged
	p.staged = nil
	for _, r := range staged {
		w.unstage(r)
		var split vnet.Splitter
		split.Reset(r.data) // it passed before
		w.sendData(p, &split)
	}
	return len(staged) > 0
}

func (w *Worker) dropStaged(p *Peer, why drop.Reason) {
	for _, r := range p.staged {
		w.unstage(r)
		w.drop(p, why, r.packets)
	}
	p.staged = nil
}
