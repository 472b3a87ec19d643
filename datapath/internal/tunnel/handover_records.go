package tunnel

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/noise"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/handover"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// The tunnels' part of the hand-over format. What the controller knows of
// the peers goes first, and the rest with their buckets.

type memberRecord struct {
	key, psk spec.Key
	prefixes uint32
	bucket   uint16
	_        uint16
}

type prefixRecord struct {
	ip   inet.IP
	bits uint8
}

type peerRecord struct {
	rx, tx                           stats.Traffic
	keepaliveAt, silentAt, traversed clock.Instant
	retryAt, eraseAt, quietUntil     clock.Instant
	lastHandshake                    int64
	handshakes                       uint64
	cookie                           noise.Holder
	endpoint                         inet.Addr
	local                            inet.IP
	secret                           noise.Secret
	answered                         noise.Timestamp
	number                           uint32
	tunnel, keepalive                uint16
	anotherKeepalive, lastRekey      bool
	initiations                      uint8
	_                                uint8
}

type sessionRecord struct {
	born                 clock.Instant
	sent, received       uint64
	keys                 noise.Keys
	pending              noise.Pending
	peer, index, remote  uint32 // peer counts within the bucket
	role                 uint8  // an index into Peer.slots
	initiator, hasBitmap bool
	_                    uint8
}

type dropRecord struct {
	packets uint64
	peer    uint32
	reason  [36]byte
}

func (p *Peer) slots() [4]**session {
	return [...]**session{&p.previous, &p.current, &p.next, &p.opening}
}

// Numbered is a peer and its place among its device's Peers.
type Numbered struct {
	peer   *Peer
	number uint32
}

// ExportPeers describes d's peers, and adds them to the lists of their buckets.
func (d *Device) ExportPeers(byBucket [][]Numbered) []byte {
	var members []memberRecord
	var prefixes []prefixRecord
	for i, p := range d.Peers() {
		byBucket[p.bucket] = append(byBucket[p.bucket], Numbered{p, uint32(i)})
		members = append(members, memberRecord{key: p.key, psk: p.presharedKey(), prefixes: uint32(len(p.allowed)), bucket: p.bucket})
		for _, prefix := range p.allowed {
			prefixes = append(prefixes, prefixRecord{inet.IPFrom(prefix.Addr()), uint8(prefix.Bits())})
		}
	}
	defer clear(members)
	return handover.Append(handover.Append(nil, members), prefixes)
}

// ImportPeers gives a new device its key and peers, and returns its routes.
func (d *Device) ImportPeers(private *spec.Key, body []byte) ([]spec.Route, error) {
	s := handover.Sections{Rest: body}
	members, prefixes := handover.Take[memberRecord](&s), handover.Take[prefixRecord](&s)
	defer clear(members)
	d.Change(&spec.TunnelChange{PrivateKey: private})
	table, steered := d.routes.Load().table, make([]spec.Route, 0, len(prefixes)) // no worker reads it yet
	for i := range members {
		m := &members[i]
		if int(m.bucket) >= len(d.gateway.peersIn) || int(m.prefixes) > len(prefixes) {
			return nil, handover.ErrDamaged
		}
		p := &Peer{key: m.key, psk: m.psk, bucket: m.bucket, device: d}
		for _, r := range prefixes[:m.prefixes] {
			prefix := netip.PrefixFrom(netip.AddrFrom16(r.ip).Unmap(), int(r.bits))
			table.Insert(prefix, p)
			p.allowed, steered = append(p.allowed, prefix), append(steered, spec.Route{Prefix: prefix, Bucket: int(p.bucket)})
		}
		prefixes = prefixes[m.prefixes:]
		d.enrol(p)
		d.gateway.nextBucket = (int(p.bucket) + 1) % len(d.gateway.peersIn)
	}
	return steered, s.Err
}

// Export appends the state of the peers of a bucket that no worker has.
func Export(body []byte, peers []Numbered) []byte {
	records := make([]peerRecord, len(peers))
	sessions := make([]sessionRecord, 0, 4*len(peers))
	var bitmaps [][windowWords]uint64
	var drops []dropRecord
	for i, n := range peers {
		p := n.peer
		records[i] = n.record()
		for role, slot := range p.slots() {
			if s := *slot; s != nil {
				sessions = append(sessions, s.record(uint32(i), uint8(role)))
				if s.window.seen != nil {
					bitmaps = append(bitmaps, *s.window.seen)
				}
			}
		}
		if p.drops != nil {
			for name, packets := range p.drops.Named() {
				drops = append(drops, dropRecord{packets: packets, peer: uint32(i)})
				copy(drops[len(drops)-1].reason[:], name)
			}
		}
	}
	defer clear(records)
	defer clear(sessions)
	return handover.Append(handover.Append(handover.Append(handover.Append(body, records), sessions), bitmaps), drops)
}

func (n Numbered) record() peerRecord {
	p := n.peer
	r := peerRecord{
		rx: p.rx, tx: p.tx, keepaliveAt: p.keepaliveAt, silentAt: p.silentAt, traversed: p.traversed,
		retryAt: p.retryAt, eraseAt: p.eraseAt, quietUntil: p.quietUntil, lastHandshake: p.lastHandshake, handshakes: p.handshakes,
		cookie: p.cookie, endpoint: p.endpoint, local: p.local, answered: p.answered, number: n.number,
		tunnel: uint16(p.device.ID), keepalive: p.keepalive, anotherKeepalive: p.anotherKeepalive,
		lastRekey: p.lastRekeyStarted, initiations: p.initiations,
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.secretFor == p.device.identity.Load() {
		r.secret = p.secret
	}
	return r
}

func (s *session) record(peer uint32, role uint8) sessionRecord {
	r := sessionRecord{
		born: s.born, sent: s.sent, received: s.window.next, keys: s.keys, peer: peer, index: s.index, remote: s.remote,
		role: role, initiator: s.initiator, hasBitmap: s.window.seen != nil,
	}
	if s.pending != nil {
		r.pending = *s.pending
	}
	return r
}

// Import reads what Export wrote, for a bucket that no worker has yet. Its
// owner then calls Inherit.
func (g *Gateway) Import(s *handover.Sections, bucket uint16, devices *[spec.MaxTunnels + 1]*Device) ([]Numbered, error) {
	records, sessions := handover.Take[peerRecord](s), handover.Take[sessionRecord](s)
	bitmaps, drops := handover.Take[[windowWords]uint64](s), handover.Take[dropRecord](s)
	defer clear(records)
	defer clear(sessions)
	peers := make([]Numbered, len(records))
	for i := range records {
		r := &records[i]
		if int(r.tunnel) >= len(devices) || devices[r.tunnel] == nil || int(r.number) >= len(devices[r.tunnel].inOrder) {
			return nil, handover.ErrDamaged
		}
		if peers[i] = (Numbered{devices[r.tunnel].inOrder[r.number], r.number}); peers[i].peer.bucket != bucket {
			return nil, handover.ErrDamaged
		}
		r.restore(peers[i].peer)
	}
	for i := range sessions {
		r := &sessions[i]
		if int(r.peer) >= len(peers) || r.role > 3 || r.hasBitmap && len(bitmaps) == 0 {
			return nil, handover.ErrDamaged
		}
		p := peers[r.peer].peer
		restored := r.restore(p)
		if r.hasBitmap {
			restored.window.seen, bitmaps = new(bitmaps[0]), bitmaps[1:]
		}
		if !g.list(restored) {
			return nil, handover.ErrDamaged
		}
		*p.slots()[r.role] = restored
	}
	for _, r := range drops {
		if why, known := drop.Named(unix.ByteSliceToString(r.reason[:])); known && int(r.peer) < len(peers) {
			p := peers[r.peer].peer
			p.drops = cmp.Or(p.drops, new(drop.Counts))
			p.drops[why] = r.packets
		}
	}
	return peers, s.Err
}

func (r *peerRecord) restore(p *Peer) {
	p.owned = owned{
		rx: r.rx, tx: r.tx, lastHandshake: r.lastHandshake, handshakes: r.handshakes,
		cookie: r.cookie, endpoint: r.endpoint, local: r.local, answered: r.answered,
		timers: timers{
			keepaliveAt: r.keepaliveAt, silentAt: r.silentAt, traversed: r.traversed,
			retryAt: r.retryAt, eraseAt: r.eraseAt, quietUntil: r.quietUntil, keepalive: r.keepalive,
			anotherKeepalive: r.anotherKeepalive, lastRekeyStarted: r.lastRekey, initiations: r.initiations,
		},
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timestamp = r.answered // any later one that the predecessor has seen, it forwards
	if r.secret != (noise.Secret{}) {
		p.secret, p.secretFor = r.secret, p.device.identity.Load()
	}
}

func (r *sessionRecord) restore(p *Peer) *session {
	s := &session{
		index: r.index, bucket: p.bucket, peer: p, device: p.device, initiator: r.initiator, remote: r.remote,
		born: r.born, window: window{next: r.received}, keys: r.keys, sent: r.sent,
	}
	if s.keyed = p.slots()[r.role] != &p.opening; !s.keyed {
		s.pending = new(r.pending)
	}
	return s
}
