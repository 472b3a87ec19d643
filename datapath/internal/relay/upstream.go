package relay

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"weir/datapath/internal/engine"
	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
)

// class is what the flows of one socket have in common, whatever their services.
type class struct {
	is4       bool
	sourced   bool // the flows name their source addresses
	fragments engine.Fragments
}

// upstream is a socket towards backends. It carries one flow for each pair of
// backend and source address.
type upstream struct {
	engine.Socket
	class
	port    uint16
	flows   int
	emptied clock.Instant
	heard   bool   // since drops was read
	drops   uint32 // the kernel's count, as far as it has been added to ours
}

// BucketOf returns the bucket of an upstream socket.
func BucketOf(s *engine.Socket) int { return int(s.ID >> 16) }

const (
	// bindAttempts is how many ports to try when other programs hold some.
	bindAttempts = 32
	// bindPause spares a flood the system calls that have just failed.
	bindPause = 10 * time.Millisecond
)

// demand is what a flow needs of a socket, whichever source address it gets.
type demand struct {
	backend inet.Addr
	source  inet.IP // zero: any
	class
}

// place finds an upstream socket and source address that no flow uses towards
// the backend. The first sockets fill first, so the last empty after a peak.
func (r *Relay) place(b *Bucket, slot uint32, client *inet.Addr, port uint16) (key replyKey, ok bool) {
	s := r.table.Backends[slot].Service
	key.backend = r.table.Backends[slot].Addr
	if s.samePort {
		key.backend.Port = port
	}
	sources := s.sources[family(&key.backend.IP)]
	need := demand{backend: key.backend, class: class{is4: key.backend.IP.Is4(), sourced: len(sources) > 0, fragments: s.Fragments}}
	first := 0
	if need.sourced { // one client's flows prefer one address, and IPsec's insist
		first = int(r.Key.Hash(&inet.Addr{IP: client.IP}, &inet.Addr{}) % uint64(len(sources)))
		if s.protocol == ipsec {
			need.source, sources, first = sources[first], sources[first:first+1], 0
		}
	}
	if _, exhausted := b.exhausted[need]; !exhausted {
		for i := range max(1, len(sources)) {
			if need.sourced {
				key.source = sources[(first+i)%len(sources)]
			}
			if b.vacancy(need.class, &key) {
				return key, true
			}
		}
	}
	if need.sourced {
		key.source = sources[first]
	}
	if key.upstream, ok = r.open(b, need.class); ok {
		clear(b.exhausted)
		return key, true
	}
	if b.exhausted == nil {
		b.exhausted = map[demand]struct{}{}
	}
	b.exhausted[need] = struct{}{}
	return key, false
}

// vacancy sets key.upstream to a socket on which the key is free.
func (b *Bucket) vacancy(c class, key *replyKey) bool {
	for i, u := range b.upstreams {
		if u != nil && u.class == c {
			key.upstream = uint32(i)
			if _, taken := b.findReply(key); !taken {
				return true
			}
		}
	}
	return false
}

func (r *Relay) open(b *Bucket, c class) (index uint32, ok bool) {
	if r.Budget.portsLeft() == 0 || *r.Now < r.bindAfter {
		return 0, false
	}
	u := r.bind(c)
	if u == nil {
		r.bindAfter = *r.Now + bindPause
		return 0, false
	}
	i := slices.Index(b.upstreams, nil)
	if i < 0 {
		i, b.upstreams = len(b.upstreams), append(b.upstreams, nil)
	}
	u.ID = uint32(b.ID)<<16 | uint32(i)
	if r.Engine.Watch(&u.Socket) != nil {
		r.close(u)
		return 0, false
	}
	b.upstreams[i] = u
	return uint32(i), true
}

func (r *Relay) bind(c class) *upstream {
	options := r.Socket
	options.Local, options.Fragments = c.sourced, c.fragments
	for range bindAttempts {
		port, ok := r.Budget.takePort()
		if !ok {
			return nil
		}
		fd, err := engine.Bind(netip.AddrPortFrom(unspecified(c.is4), port), options)
		if err == nil {
			return &upstream{Socket: engine.Socket{FD: fd, Kind: engine.Upstream}, class: c, port: port}
		}
		r.Budget.givePort(port)
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil
		}
	}
	return nil
}

func unspecified(is4 bool) netip.Addr {
	if is4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// closeEmpty starts closing the sockets that no flow needs.
func (r *Relay) closeEmpty(b *Bucket) {
	for i, u := range b.upstreams {
		if u != nil && u.flows == 0 && (*r.Now-u.emptied >= lingerTime || r.Budget.portsShort()) {
			b.upstreams[i] = nil
			r.Engine.Unwatch(&u.Socket)
			r.closing = append(r.closing, u)
		}
	}
}

// Reap closes the sockets that the engine has let go of.
func (r *Relay) Reap() {
	r.closing = slices.DeleteFunc(r.closing, func(u *upstream) bool {
		if u.Watched() {
			return false
		}
		r.close(u)
		return true
	})
}

func (r *Relay) close(u *upstream) {
	r.countDrops(u)
	_ = unix.Close(u.FD)
	r.Budget.givePort(u.port)
}

// CountSocketDrops adds what the kernel has dropped on the bucket's sockets.
// A socket that has delivered nothing cannot have overflowed.
func (r *Relay) CountSocketDrops(b *Bucket) {
	for _, u := range b.upstreams {
		if u != nil && u.heard {
			r.countDrops(u)
		}
	}
}

func (r *Relay) countDrops(u *upstream) {
	total := engine.MemoryOf(u.FD).Drops
	r.Drops[drop.SocketFull] += uint64(total - u.drops)
	u.drops, u.heard = total, false
}

// Unwatch stops the bucket's sockets for a move, and reports whether all have
// stopped. Their queues keep what arrives meanwhile.
func (r *Relay) Unwatch(b *Bucket) (stopped bool) {
	stopped = true
	for _, u := range b.upstreams {
		if u != nil {
			r.Engine.Unwatch(&u.Socket)
			stopped = stopped && !u.Watched()
		}
	}
	return stopped
}

// Adopt takes over the sockets of a bucket that another worker has given up.
func (r *Relay) Adopt(b *Bucket) error {
	for _, u := range b.upstreams {
		if u != nil {
			if err := r.Engine.Watch(&u.Socket); err != nil {
				return err
			}
		}
	}
	return nil
}

// Discard closes the sockets of a bucket that no engine watches.
func (r *Relay) Discard(b *Bucket) {
	for _, u := range b.upstreams {
		if u != nil {
			r.close(u)
		}
	}
}
