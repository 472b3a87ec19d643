package steering

import (
	"encoding/binary"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"weir/bpf"
	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/spec"
)

const (
	// A freed entry rests, so that a packet in flight is done with it.
	entryRest = 50 * time.Millisecond
	// evictScan bounds the search for an unanswered flow to evict.
	evictScan = 64
)

// offloadTable hands out entries of the paths map. Entry i has paths 2i and
// 2i+1, and handle i+1.
type offloadTable struct {
	flows4, flows6 *ebpf.Map
	paths          []bpf.Path
	backends       []bpf.Backend
	control        *bpf.Control

	mu         sync.Mutex
	entries    []entry
	free       []uint32 // a ring of entries, the longest unused first
	head, used int
	unanswered int
	hand       int // where the search for an eviction goes on
	sources    map[inet.IP]inet.IP
}

type entry struct {
	rested                     clock.Instant // when it may be used again
	used, v4, answered, routed bool          // routed: its source is the route's
}

func newOffloadTable(o *objects, flows int) (t *offloadTable, err error) {
	t = &offloadTable{
		flows4: o.maps["flows4"], flows6: o.maps["flows6"],
		entries: make([]entry, flows), free: make([]uint32, flows), sources: map[inet.IP]inet.IP{},
	}
	for i := range t.free {
		t.free[i] = uint32(i)
	}
	if t.paths, err = view[bpf.Path](o, "paths"); err != nil {
		return nil, err
	}
	if t.backends, err = view[bpf.Backend](o, "backends"); err != nil {
		return nil, err
	}
	control, err := view[bpf.Control](o, "control")
	if err != nil {
		return nil, err
	}
	t.control = &control[0]
	return t, nil
}

func (t *offloadTable) size() (used, limit int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.used, len(t.entries)
}

func (t *offloadTable) pair(i uint32) (up, down *bpf.Path) { return &t.paths[2*i], &t.paths[2*i+1] }

func (t *offloadTable) flows(v4 bool) *ebpf.Map {
	if v4 {
		return t.flows4
	}
	return t.flows6
}

// forwardable reports whether the kernel can carry packets to or from ip.
func forwardable(ip *inet.IP, v4 bool) bool {
	return ip.Is4() == v4 && ip.Netip().IsGlobalUnicast()
}

// Install has the kernel forward a flow. It makes two system calls, and asks
// for the route of a backend that it has not met since the routes changed.
func (k *Kernel) Install(f *spec.Offload) (spec.OffloadHandle, spec.OffloadResult) {
	t, v4 := k.offload, f.Client.IP.Is4()
	if t == nil || !forwardable(&f.Client.IP, v4) || !forwardable(&f.Listen.IP, v4) || !forwardable(&f.Backend.IP, v4) {
		return 0, spec.OffloadUnfit
	}
	i, result := t.claim(f, v4)
	if result != spec.Offloaded {
		return 0, result
	}
	up, down := t.pair(i)
	upKey, downKey := arriving(down, v4), arriving(up, v4)
	if insertKey(t.flows(v4), &upKey, 2*i) {
		if insertKey(t.flows(v4), &downKey, 2*i+1) {
			return spec.OffloadHandle(i + 1), spec.Offloaded
		}
		_ = deleteKey(t.flows(v4), &upKey) // a key that stays finds a dead path
	}
	t.release(i)
	return 0, spec.OffloadFull
}

// claim takes a free entry and fills in its paths.
func (t *offloadTable) claim(f *spec.Offload, v4 bool) (uint32, spec.OffloadResult) {
	t.mu.Lock()
	defer t.mu.Unlock()
	upstream, source := f.Upstream, t.source(f.Backend.IP)
	routed := upstream.IP.IsZero() || upstream.IP == inet.IPv4([4]byte{})
	if routed {
		upstream.IP = source
	}
	now := clock.Now()
	switch {
	case source.IsZero() || !forwardable(&upstream.IP, v4):
		return 0, spec.OffloadUnfit
	case !f.Answered && 2*t.used >= len(t.entries):
		return 0, spec.OffloadFull
	case t.used == len(t.entries):
		t.evict()
		return 0, spec.OffloadFull
	case now < t.entries[t.free[t.head]].rested:
		return 0, spec.OffloadFull
	}
	i := t.free[t.head]
	t.head = (t.head + 1) % len(t.free)
	t.used++
	if !f.Answered {
		t.unanswered++
	}
	t.entries[i] = entry{used: true, v4: v4, answered: f.Answered, routed: routed}

	up, down := t.pair(i)
	blank := bpf.Path{SeenNs: uint64(now), Live: 1, Backend: f.Slot, Generation: f.Generation}
	*up, *down = blank, blank
	setPath(up, &upstream, &f.Backend, &f.Client, &f.Listen)
	setPath(down, &f.Listen, &f.Client, &f.Backend, &upstream)
	setGuard(up, &f.Up)
	setGuard(down, &f.Down)
	return i, spec.Offloaded
}

// evict revokes a flow that its backend has never answered, if it finds one.
// The entry is free once the flow's worker has noticed.
func (t *offloadTable) evict() {
	for n := 0; n < evictScan && t.unanswered > 0; n++ {
		i := uint32(t.hand)
		t.hand = (t.hand + 1) % len(t.entries)
		if e := &t.entries[i]; e.used && !e.answered {
			e.answered = true // either way it is no longer a candidate
			t.unanswered--
			if _, down := t.pair(i); atomic.LoadUint64(&down.Packets) == 0 {
				t.revoke(i)
				return
			}
		}
	}
}

func (t *offloadTable) revoke(i uint32) {
	up, down := t.pair(i)
	atomic.StoreUint32(&up.Live, 0)
	atomic.StoreUint32(&down.Live, 0)
}

func (t *offloadTable) release(i uint32) {
	t.revoke(i)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.entries[i].answered {
		t.unanswered--
	}
	t.entries[i] = entry{rested: clock.Now() + entryRest}
	t.free[(t.head+len(t.free)-t.used)%len(t.free)] = i
	t.used--
}

// setPath makes p send from src to dst what arrives from inSrc for inDst.
func setPath(p *bpf.Path, src, dst, inSrc, inDst *inet.Addr) {
	if src.IP.Is4() {
		copy(p.Addresses[0:], src.IP[12:])
		copy(p.Addresses[4:], dst.IP[12:])
	} else {
		copy(p.Addresses[0:], src.IP[:])
		copy(p.Addresses[16:], dst.IP[:])
	}
	p.SourcePort, p.DestinationPort = bits.ReverseBytes16(src.Port), bits.ReverseBytes16(dst.Port)
	p.ArrivingPorts = bits.ReverseBytes32(uint32(inSrc.Port)<<16 | uint32(inDst.Port))
}

// arriving is the key, in flows4 or flows6, of the packets that answer p's.
func arriving(p *bpf.Path, v4 bool) (key [36]byte) {
	n := 16
	if v4 {
		n = 4
	}
	copy(key[:n], p.Addresses[n:])
	copy(key[n:], p.Addresses[:n])
	binary.NativeEndian.PutUint16(key[2*n:], p.DestinationPort)
	binary.NativeEndian.PutUint16(key[2*n+2:], p.SourcePort)
	return key
}

func setGuard(p *bpf.Path, g *spec.Guard) {
	n := min(int(g.Len), spec.GuardBytes)
	var mask [spec.GuardBytes]byte
	copy(mask[:n], g.Mask[:])
	// A length beyond the guard's fails every packet, while it is half written.
	atomic.StoreUint32(&p.GuardLength, spec.GuardBytes+1)
	if p.GuardInverted = 0; g.Not {
		p.GuardInverted = 1
	}
	for i := range p.GuardMask {
		atomic.StoreUint64(&p.GuardValue[i], binary.NativeEndian.Uint64(g.Value[8*i:]))
		atomic.StoreUint64(&p.GuardMask[i], binary.NativeEndian.Uint64(mask[8*i:]))
	}
	atomic.StoreUint32(&p.GuardLength, uint32(n))
}

// SetGuards replaces an offloaded flow's guards, with no system call or lock.
func (k *Kernel) SetGuards(h spec.OffloadHandle, up, down *spec.Guard) {
	upPath, downPath := k.offload.pair(uint32(h - 1))
	setGuard(upPath, up)
	setGuard(downPath, down)
}

// Counts returns an offloaded flow's totals, with no system call or lock.
func (k *Kernel) Counts(h spec.OffloadHandle) spec.OffloadCounts {
	t := k.offload
	up, down := t.pair(uint32(h - 1))
	seen := max(atomic.LoadUint64(&up.SeenNs), atomic.LoadUint64(&down.SeenNs))
	return spec.OffloadCounts{
		UpPackets: atomic.LoadUint64(&up.Packets), UpBytes: atomic.LoadUint64(&up.Bytes),
		DownPackets: atomic.LoadUint64(&down.Packets), DownBytes: atomic.LoadUint64(&down.Bytes),
		Idle:    max(0, clock.Now()-clock.Instant(seen)),
		Revoked: atomic.LoadUint32(&up.Live) == 0 || atomic.LoadUint32(&t.backends[up.Backend].Generation) != up.Generation,
	}
}

// Remove takes a flow back from the kernel and returns its totals. A packet
// that another CPU is forwarding at that instant may be missing from them.
func (k *Kernel) Remove(h spec.OffloadHandle) spec.OffloadCounts {
	t, i := k.offload, uint32(h-1)
	t.mu.Lock()
	e := t.entries[i]
	t.mu.Unlock()
	if !e.used {
		return spec.OffloadCounts{}
	}
	up, down := t.pair(i)
	upKey, downKey := arriving(down, e.v4), arriving(up, e.v4)
	// A key that stays finds a dead path.
	_, _ = deleteKey(t.flows(e.v4), &upKey), deleteKey(t.flows(e.v4), &downKey)
	counts := k.Counts(h)
	t.release(i)
	return counts
}

// SetBackend gives a backend slot a generation. From their next packet, flows
// that name another go to their workers.
func (k *Kernel) SetBackend(slot uint16, generation uint32) {
	if t := k.offload; t != nil {
		atomic.StoreUint32(&t.backends[slot].Generation, generation)
	}
}
