package relay

import (
	"net/netip"
	"time"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/hint"
	"weir/internal/clock"
	"weir/internal/handover"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// The relay's part of the hand-over format.

// SlotState is a backend's slot. Slots keep their numbers, which flows and hints hold.
type SlotState struct {
	Service   string         `json:"service"` // empty for a free slot
	Address   netip.AddrPort `json:"address"`
	EvictFrom time.Duration  `json:"evict_from"`
	EvictOver time.Duration  `json:"evict_over"`
}

type flowRecord struct {
	started, seen          clock.Instant
	up, down               stats.Traffic
	hint                   uint64
	client, backend        inet.Addr
	local, source          inet.IP
	upstream, slot, mark   uint32
	listener, port         uint16
	resting, offloaded     bool
	introduced, borrowed   bool
	cidLength, cids, renew uint8
	choice                 stats.Choice
}

type socketRecord struct {
	emptied      clock.Instant
	drops        uint32
	index, port  uint16
	is4, sourced bool
	fragments    uint8
	_            [5]uint8
}

// Slots describes the table for a successor.
func (t *Table) Slots() []SlotState {
	slots := make([]SlotState, len(t.Backends))
	for i, b := range t.Backends {
		if b.Service != nil {
			slots[i] = SlotState{b.Service.Name, b.Addr.Netip(), b.evictFrom, b.evictOver}
		}
	}
	return slots
}

// InheritTable makes a Table that serves nothing, but whose Next keeps slots.
func InheritTable(slots []SlotState) *Table {
	t := &Table{Backends: make([]Backend, len(slots))}
	services := map[string]*Service{}
	for slot, state := range slots {
		if state.Service == "" {
			continue
		}
		s := services[state.Service]
		if s == nil {
			s = t.newService(&Change{Services: []spec.Service{{Name: state.Service}}, Pools: []Pool{nil}}, 0, nil)
			services[state.Service], t.Services = s, append(t.Services, s)
		}
		s.Slots, s.want.Backends = append(s.Slots, uint32(slot)), append(s.want.Backends, spec.Backend{Address: state.Address})
		t.Backends[slot] = Backend{Service: s, Addr: inet.AddrFrom(state.Address), evictFrom: state.EvictFrom, evictOver: state.EvictOver}
	}
	return t
}

var hintSections = [...]protocol{quic, wireGuard, ipsec}

// ExportHints may run beside the workers.
func (t *Table) ExportHints(now clock.Instant) (body []byte) {
	for _, p := range hintSections {
		body = handover.Append(body, t.hints[p].Export(now))
	}
	return body
}

// ImportHints may run beside the workers.
func (t *Table) ImportHints(now clock.Instant, body []byte) error {
	s := handover.Sections{Rest: body}
	for _, p := range hintSections {
		t.hints[p].Import(now, handover.Take[hint.Record](&s))
	}
	return s.Err
}

// Size is the number of flows, resting ones too.
func (b *Bucket) Size() int { return b.flows.used }

// Export appends the state and sockets of a bucket that no worker has. The
// bucket stays whole, and the kernel goes on forwarding its offloaded flows.
func (b *Bucket) Export(body []byte, files []int) ([]byte, []int) {
	var sockets []socketRecord
	for i, u := range b.upstreams {
		if u != nil {
			files = append(files, u.FD)
			sockets = append(sockets, socketRecord{
				emptied: u.emptied, drops: u.drops, index: uint16(i), port: u.port,
				is4: u.is4, sourced: u.sourced, fragments: uint8(u.fragments),
			})
		}
	}
	flows := make([]flowRecord, 0, b.flows.used)
	for id := range b.flows.limit() {
		if f := b.flows.at(id); f.state != unused {
			flows = append(flows, flowRecord{
				started: f.started, seen: f.seen, up: f.up, down: f.down, hint: uint64(f.hint),
				client: f.client, backend: f.backend, local: f.local, source: f.source,
				upstream: f.upstream, slot: f.slot, mark: f.mark, listener: f.listener, port: f.port,
				resting: f.state == resting, offloaded: f.offload != 0,
				introduced: f.flags&introduced != 0, borrowed: f.flags&borrowed != 0,
				cidLength: f.cidLength, cids: f.cids, renew: f.renewed, choice: f.choice,
			})
		}
	}
	return handover.Append(handover.Append(body, sockets), flows), files
}

// Import fills an empty bucket that no worker has yet, and returns the
// descriptors that are not its own. Its owner then calls Inherit and Adopt.
func (b *Bucket) Import(s *handover.Sections, files []int, t *Table, key *inet.Key) ([]int, error) {
	sockets, flows := handover.Take[socketRecord](s), handover.Take[flowRecord](s)
	if s.Err != nil || len(sockets) > len(files) {
		return nil, handover.ErrDamaged
	}
	for i, r := range sockets {
		b.upstreams = append(b.upstreams, make([]*upstream, max(0, int(r.index)+1-len(b.upstreams)))...)
		b.upstreams[r.index] = &upstream{
			Socket: engine.Socket{FD: files[i], ID: uint32(b.ID)<<16 | uint32(r.index), Kind: engine.Upstream},
			class:  class{is4: r.is4, sourced: r.sourced, fragments: engine.Fragments(r.fragments)},
			port:   r.port, emptied: r.emptied, drops: r.drops, heard: true,
		}
	}
	for i := range flows {
		r := &flows[i]
		if int(r.upstream) >= len(b.upstreams) || b.upstreams[r.upstream] == nil || int(r.slot) >= len(t.Backends) || r.listener >= spec.MaxListeners {
			return nil, handover.ErrDamaged
		}
		id := b.flows.take()
		f := b.flows.at(id)
		r.restore(f)
		b.upstreams[f.upstream].flows++
		b.byReply.add(f.hash(), id)
		if backend := &t.Backends[f.slot]; !r.resting && backend.Service != nil && backend.Addr.IP == f.backend.IP {
			f.state = live
			b.byClient.add(uint32(key.Hash(&f.client, &inet.Addr{IP: f.local, Port: f.port})>>32), id)
			b.Live++
		}
	}
	return files[len(sockets):], nil
}

// restore leaves f resting. A flow that was offloaded is due to be so at once.
func (r *flowRecord) restore(f *flow) {
	*f = flow{
		client: r.client, local: r.local, replyKey: replyKey{r.backend, r.source, r.upstream},
		listener: r.listener, port: r.port, slot: r.slot, state: resting,
		cidLength: r.cidLength, cids: r.cids, renewed: r.renew, mark: r.mark,
		offerAt: r.started + provenAge, started: r.started, seen: r.seen, up: r.up, down: r.down, hint: hint.ID(r.hint),
	}
	if r.choice <= stats.ByHint { // a later release may know more
		f.choice = r.choice
	}
	if r.offloaded {
		f.offerAt = 0
	}
	if r.introduced {
		f.flags |= introduced
	}
	if r.borrowed {
		f.flags |= borrowed
	}
}

// Inherit accounts for an imported bucket, and offloads what was offloaded, so
// that those flows never fall back on the workers.
func (r *Relay) Inherit(b *Bucket) {
	r.Budget.flows.Add(int64(b.flows.used))
	for _, u := range b.upstreams {
		if u != nil {
			r.Budget.claimPort(u.port)
		}
	}
	for id := range b.flows.limit() {
		if f := b.flows.at(id); f.state == live {
			r.Backends[f.slot].Flows++
			if f.offerAt == 0 {
				f.seen, r.windowEnd = *r.Now, 0 // the predecessor paces us
				r.offer(b, id, nil)
			}
		}
	}
}
