package tunnel

import (
	"net/netip"
	"sync"
	"time"

	"weir/datapath/internal/noise"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// session is one receiver index: a handshake under way, then its keys.
type session struct {
	// Set before the session is listed, and read by any worker.
	index  uint32
	bucket uint16
	peer   *Peer
	device *Device

	// The owner's. Nothing else has ever held sent, so no nonce repeats.
	keyed     bool
	initiator bool
	remote    uint32 // the peer's index
	born      clock.Instant
	window    window
	keys      noise.Keys
	sent      uint64
	pending   *noise.Pending // while our initiation waits for its response
}

// Peer is one WireGuard peer of one Device.
type Peer struct {
	owned // first, so that a packet touches few cache lines

	// These never change.
	bucket uint16
	device *Device
	key    spec.Key

	// Shared by the handshake goroutines and the controller.
	mu           sync.Mutex
	psk          spec.Key
	secret       noise.Secret
	secretFor    *noise.Identity
	timestamp    noise.Timestamp // of the last initiation accepted
	lastAccepted clock.Instant

	// The controller's.
	allowed []netip.Prefix
	gone    bool
}

// owned is the part of a peer that only its bucket's owner touches.
type owned struct {
	endpoint inet.Addr
	local    inet.IP // the address that the peer last spoke to
	rx, tx   stats.Traffic
	// source passed the allowed-source check under the routes of this generation.
	source     inet.IP
	generation uint64

	previous, current, next *session
	timers

	opening       *session // of our last initiation
	answered      noise.Timestamp
	cookie        noise.Holder
	staged        []stagedRead
	removed       bool
	lastHandshake int64 // Unix nanoseconds
	handshakes    uint64
	drops         *drop.Counts // nil until the first
}

// Bucket is the bucket whose owner has p.
func (p *Peer) Bucket() int { return int(p.bucket) }

// Describe reports on p. The controller calls it through p's owner.
func (w *Worker) Describe(p *Peer) (stats.Peer, bool) {
	s := stats.Peer{
		PublicKey: p.key, AllowedIPs: append([]netip.Prefix(nil), p.allowed...), Keepalive: p.keepalive,
		Handshakes: p.handshakes, Rx: p.rx, Tx: p.tx, Bucket: int(p.bucket), Worker: w.ID,
	}
	s.PresharedKey = p.presharedKey()
	if p.hasEndpoint() {
		s.Endpoint = p.endpoint.Netip()
	}
	if p.lastHandshake != 0 {
		s.LastHandshake = time.Unix(0, p.lastHandshake)
	}
	if p.drops != nil {
		s.Drops = *p.drops
	}
	return s, !p.removed
}

func (p *Peer) hasEndpoint() bool { return p.endpoint.Port != 0 }

// follow makes replies take the way that an authenticated message came.
func (p *Peer) follow(from *arrival) { p.endpoint, p.local = from.remote, from.local }

func (p *Peer) presharedKey() spec.Key {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.psk
}

// forgetSecrets must follow removed, or a handshake could succeed without the
// preshared key.
func (p *Peer) forgetSecrets() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.psk, p.secret, p.secretFor = spec.Key{}, noise.Secret{}, nil
}

// staticSecret is computed at the first handshake, so that loading is quick.
func (p *Peer) staticSecret(id *noise.Identity) (noise.Secret, bool) {
	p.mu.Lock()
	secret, known := p.secret, p.secretFor == id
	p.mu.Unlock()
	if known {
		return secret, true
	}
	secret, ok := id.Secret(&p.key)
	if ok {
		p.mu.Lock()
		p.secret, p.secretFor = secret, id
		p.mu.Unlock()
	}
	return secret, ok
}

// acceptInitiation refuses replays, and initiations that come too fast.
func (p *Peer) acceptInitiation(now clock.Instant, ts noise.Timestamp) drop.Reason {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !ts.After(p.timestamp) {
		return drop.HandshakeReplay
	}
	if p.lastAccepted != 0 && now-p.lastAccepted <= initiationGap {
		return drop.HandshakeRate
	}
	p.timestamp, p.lastAccepted = ts, now
	return drop.None
}

// drop counts packets for the worker and, unless it is nil, for p.
func (w *Worker) drop(p *Peer, why drop.Reason, packets int) {
	w.count(p, why, packets)
	if p != nil && w.Journal.Tracing() {
		down := why == drop.NoEndpoint || why == drop.NoPeer || why == drop.SendFull || why == drop.PeerQueueFull || why == drop.HandshakeTimeout
		w.trace(p, &stats.Event{Action: stats.Dropped, Drop: why, Down: down, Packets: packets})
	}
}

// count is drop for a caller that traces the packet itself.
func (w *Worker) count(p *Peer, why drop.Reason, packets int) {
	w.Drops[why] += uint64(packets)
	if p == nil {
		return
	}
	if p.drops == nil {
		p.drops = new(drop.Counts)
	}
	p.drops[why] += uint64(packets)
}

// forgetKeys erases every session of p.
func (w *Worker) forgetKeys(p *Peer) {
	for _, s := range [...]**session{&p.previous, &p.current, &p.next, &p.opening} {
		w.retire(s)
	}
}

// retire empties a peer's slot.
func (w *Worker) retire(slot **session) {
	if *slot != nil {
		w.seal() // packets in the batch point to the key
		w.gateway.retire(*slot)
		*slot = nil
	}
}
