package tunnel

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gaissmai/bart"
	"golang.org/x/sys/unix"

	"weir/datapath/internal/noise"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Outcome is what is left to do after a Change.
type Outcome struct {
	Edits    []Edit // for the peers' owners, in order
	Routed   []spec.Route
	Unrouted []netip.Prefix
}

// Edit is a change to the part of a peer that its owner has.
type Edit struct {
	Peer      *Peer
	remove    bool
	rekey     bool
	endpoint  inet.Addr // a zero port keeps it
	keepalive *uint16
}

// Check reports why Change would refuse c.
func (d *Device) Check(c *spec.TunnelChange) error {
	peers := d.gateway.peers
	if c.ReplacePeers {
		peers -= d.Len()
	}
	for i := range c.Peers {
		pc := &c.Peers[i]
		if !pc.Remove && !pc.UpdateOnly && (c.ReplacePeers || d.byKey[pc.PublicKey] == nil) {
			peers++
		}
		for _, a := range pc.AllowedIPs {
			if !a.Prefix.IsValid() || a.Prefix.Addr().Is4In6() {
				return fmt.Errorf("allowed prefix %s: %w", a.Prefix, unix.EINVAL)
			}
		}
	}
	if peers > spec.MaxPeers {
		return fmt.Errorf("%d peers, where a node takes %d: %w", peers, spec.MaxPeers, unix.ENOSPC)
	}
	return nil
}

// change is a Change under way. Workers see its routes all at once, at the end.
type change struct {
	*Device
	Outcome
	table  *bart.Table[*Peer]
	copied bool                   // table shares nothing with the published one
	before map[netip.Prefix]*Peer // the first owner of each prefix touched
	stale  map[*Peer]struct{}     // peers whose lists name prefixes that they lost
}

// smallChange is the number of prefixes beyond which copying the whole table
// is cheaper than copying a path of it for each.
const smallChange = 256

// Change applies the key and peers of c, which has passed Check.
func (d *Device) Change(c *spec.TunnelChange) Outcome {
	published := d.routes.Load()
	ch := change{Device: d, table: published.table, before: map[netip.Prefix]*Peer{}, stale: map[*Peer]struct{}{}}
	if c.ReplacePeers {
		for _, p := range d.Peers() {
			ch.remove(p)
		}
	}
	if c.PrivateKey != nil && *c.PrivateKey != d.privateKey {
		ch.setKey(c.PrivateKey)
	}
	for i := range c.Peers {
		ch.editPeer(&c.Peers[i])
	}
	ch.settleRoutes()
	if len(ch.before) > 0 {
		d.routes.Store(&routes{ch.table, published.generation + 1})
	}
	if len(d.inOrder) > 2*d.Len() {
		d.inOrder = d.Peers()
	}
	return ch.Outcome
}

func (ch *change) setKey(private *spec.Key) {
	var id *noise.Identity
	if *private != (spec.Key{}) {
		id = noise.NewIdentity(private)
		if self := ch.byKey[id.Public]; self != nil {
			ch.remove(self)
		}
	}
	ch.privateKey = *private
	ch.identity.Store(id)
	for _, p := range ch.Peers() {
		ch.Edits = append(ch.Edits, Edit{Peer: p, rekey: true})
	}
}

func (ch *change) editPeer(pc *spec.PeerChange) {
	p := ch.byKey[pc.PublicKey]
	_, self := ch.Keys()
	switch {
	case p != nil && pc.Remove:
		ch.remove(p)
		return
	case p == nil && (pc.Remove || pc.UpdateOnly || pc.PublicKey == self):
		return
	case p == nil:
		p = ch.add(pc)
	case pc.PresharedKey != nil:
		p.mu.Lock()
		p.psk = *pc.PresharedKey
		p.mu.Unlock()
	}
	if pc.Endpoint.IsValid() || pc.Keepalive != nil {
		ch.Edits = append(ch.Edits, Edit{Peer: p, endpoint: endpointOf(pc.Endpoint), keepalive: pc.Keepalive})
	}
	if pc.ReplaceAllowedIPs {
		ch.unrouteAll(p)
	}
	for _, a := range pc.AllowedIPs {
		if a.Remove {
			ch.route(a.Prefix.Masked(), p, nil)
		} else {
			ch.route(a.Prefix.Masked(), nil, p)
		}
	}
}

func endpointOf(e netip.AddrPort) inet.Addr {
	a := inet.AddrFrom(e)
	if zone := e.Addr().Zone(); zone != "" {
		index, _ := strconv.Atoi(zone)
		if link, err := net.InterfaceByName(zone); err == nil {
			index = link.Index
		}
		a.Zone = uint32(index)
	}
	return a
}

// add deals peers to the buckets in turn.
func (ch *change) add(pc *spec.PeerChange) *Peer {
	g := ch.gateway
	p := &Peer{key: pc.PublicKey, device: ch.Device, bucket: uint16(g.nextBucket)}
	g.nextBucket = (g.nextBucket + 1) % len(g.peersIn)
	if pc.PresharedKey != nil {
		p.psk = *pc.PresharedKey
	}
	ch.enrol(p)
	return p
}

func (d *Device) enrol(p *Peer) {
	d.gateway.peers++
	d.gateway.peersIn[p.bucket]++
	d.inOrder = append(d.inOrder, p)
	d.mu.Lock()
	d.byKey[p.key] = p
	d.mu.Unlock()
}

func (ch *change) remove(p *Peer) {
	ch.mu.Lock()
	delete(ch.byKey, p.key)
	ch.mu.Unlock()
	p.gone = true
	ch.gateway.peers--
	ch.gateway.peersIn[p.bucket]--
	ch.unrouteAll(p)
	ch.Edits = append(ch.Edits, Edit{Peer: p, remove: true})
}

func (ch *change) unrouteAll(p *Peer) {
	for _, prefix := range p.allowed {
		ch.route(prefix, p, nil)
	}
	p.allowed = nil
}

// route gives a prefix to a peer, or takes it from one if that peer has it.
func (ch *change) route(prefix netip.Prefix, from, to *Peer) {
	had, _ := ch.table.Get(prefix)
	if had == to || to == nil && had != from {
		return
	}
	if _, touched := ch.before[prefix]; !touched {
		ch.before[prefix] = had
	}
	if !ch.copied && len(ch.before) > smallChange {
		ch.table, ch.copied = ch.table.Clone(), true
	}
	if had != nil {
		ch.stale[had] = struct{}{}
	}
	switch {
	case to == nil && ch.copied:
		ch.table.Delete(prefix)
	case to == nil:
		ch.table = ch.table.DeletePersist(prefix)
	case ch.copied:
		ch.table.Insert(prefix, to)
	default:
		ch.table = ch.table.InsertPersist(prefix, to)
	}
	if to != nil {
		to.allowed = append(to.allowed, prefix)
	}
}

// settleRoutes brings the peers' lists in line with the table, and notes what
// differs from before.
func (ch *change) settleRoutes() {
	listed := map[netip.Prefix]bool{}
	for p := range ch.stale {
		p.allowed = slices.DeleteFunc(p.allowed, func(prefix netip.Prefix) bool {
			if owner, _ := ch.table.Get(prefix); owner != p || listed[prefix] {
				return true
			}
			listed[prefix] = true
			return false
		})
	}
	for prefix, had := range ch.before {
		switch has, _ := ch.table.Get(prefix); has {
		case had:
		case nil:
			ch.Unrouted = append(ch.Unrouted, prefix)
		default:
			ch.Routed = append(ch.Routed, spec.Route{Prefix: prefix, Bucket: int(has.bucket)})
		}
	}
}

// Apply makes an edit, on the owner of its peer.
func (w *Worker) Apply(e *Edit) {
	p := e.Peer
	if e.remove || e.rekey {
		w.forgetKeys(p)
		p.quietUntil = 0
	}
	if e.remove {
		p.removed = true
		w.dropStaged(p, drop.NoPeer)
		w.stopTimers(p)
		p.forgetSecrets()
		return
	}
	moved := e.endpoint.Port != 0 && e.endpoint != p.endpoint
	if moved {
		p.endpoint, p.local = e.endpoint, inet.IP{}
	}
	switchedOn := e.keepalive != nil && p.keepalive == 0
	if e.keepalive != nil {
		p.keepalive = *e.keepalive
	}
	if p.keepalive != 0 && (switchedOn || moved || e.rekey) {
		p.traversed = *w.Now
		w.sendKeepalive(p)
	}
	w.schedule(p)
}
