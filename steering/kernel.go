// Package steering decides where traffic goes: a packet to its bucket's
// worker, a bucket to a worker, and a new flow to a backend.
package steering

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/bits"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"

	"weir/bpf"
	"weir/internal/drop"
	"weir/internal/handover"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Config sizes the BPF programs.
type Config struct {
	Workers, Buckets int
	Key              inet.Key
	// PinDir is where the maps are pinned; "" for no pins. Where it is not on a
	// bpffs, Load succeeds without pins and reports a fallback.
	PinDir       string
	Offload      spec.OffloadMode // "" is off
	OffloadFlows int              // 0 is spec.DefaultOffloadFlows
	// CPUs, if set, has each worker's CPU, and makes XDP send a packet up the
	// stack on the CPU of the worker that owns it.
	CPUs []int
	Log  *slog.Logger
	// From, if set, is another process's Kernel, and Files its descriptors.
	// Load then takes its interfaces and its PinDir over.
	From  *Handover
	Files *handover.Files
}

func (c *Config) check() error {
	switch {
	case c.Workers < 1 || c.Workers > spec.MaxWorkers:
		return fmt.Errorf("%d workers: want 1 to %d", c.Workers, spec.MaxWorkers)
	case c.Buckets > spec.MaxBuckets || bits.OnesCount(uint(c.Buckets)) != 1 || c.Buckets < 0:
		return fmt.Errorf("%d buckets: want a power of two up to %d", c.Buckets, spec.MaxBuckets)
	case c.OffloadFlows < 1 || c.OffloadFlows > spec.MaxOffloadFlows:
		return fmt.Errorf("%d offloaded flows: want 1 to %d", c.OffloadFlows, spec.MaxOffloadFlows)
	case c.CPUs != nil && len(c.CPUs) != c.Workers:
		return fmt.Errorf("%d CPUs for %d workers", len(c.CPUs), c.Workers)
	case !slices.Contains([]spec.OffloadMode{spec.OffloadAuto, spec.OffloadXDP, spec.OffloadTC, spec.OffloadOff}, c.Offload):
		return fmt.Errorf("offload mode %q: want auto, xdp, tc or off", c.Offload)
	}
	return nil
}

// Kernel is the loaded BPF programs and their maps. It is safe for concurrent
// use, except that Close must come after every other call has returned.
type Kernel struct {
	config  Config
	objects *objects
	socket  *ebpf.Program
	indexes atomic.Pointer[[spec.IndexSlots]atomic.Uint64] // mapped by the first tunnel
	offload *offloadTable                                  // nil when offload is off
	watcher *watcher

	mu          sync.Mutex
	listeners   map[netip.AddrPort]int // to their block of sockets
	groups      map[netip.AddrPort]int // to one of their sockets, which is the caller's
	freeBlocks  []int
	tunnels     map[int]*tunnel
	firewall    firewall
	attachments []*attachment
	fallbacks   []stats.Fallback
	closed      bool
}

// Load loads the programs, with bucket b on worker b % Workers. It replaces
// any pins that a killed process left behind.
func Load(c Config) (_ *Kernel, err error) {
	c.Log = orDiscard(c.Log)
	c.Offload = cmp.Or(c.Offload, spec.OffloadOff)
	c.OffloadFlows = cmp.Or(c.OffloadFlows, spec.DefaultOffloadFlows)
	if err := c.check(); err != nil {
		return nil, err
	}
	k := &Kernel{config: c, listeners: map[netip.AddrPort]int{}, groups: map[netip.AddrPort]int{}, tunnels: map[int]*tunnel{}}
	defer func() {
		if err != nil {
			_ = k.Close()
		}
	}()
	if k.objects, err = newObjects(&c); err != nil {
		return nil, err
	}
	if err := k.inheritMaps(); err != nil {
		return nil, err
	}
	if k.socket, err = k.objects.program("weir_socket", nil, nil); err != nil {
		return nil, err
	}
	moves := make([]spec.Move, c.Buckets)
	for b := range moves {
		moves[b] = spec.Move{Bucket: b, To: b % c.Workers}
	}
	if err := k.writeBuckets(moves); err != nil {
		return nil, err
	}
	if err := k.writeCPUs(); err != nil {
		return nil, err
	}
	if c.Offload != spec.OffloadOff {
		if k.offload, err = newOffloadTable(k.objects, c.OffloadFlows); err != nil {
			return nil, err
		}
	}
	if c.From != nil {
		return k, k.inheritAttachments()
	}
	if err := k.objects.pinAll(c.PinDir); err != nil {
		k.fallBack("pinned maps", "unpinned maps", err.Error())
	}
	return k, nil
}

// fallBack records a fallback, for the daemon to report.
func (k *Kernel) fallBack(feature, using, cause string) {
	k.fallbacks = append(k.fallbacks, stats.Fallback{Feature: feature, Using: using, Cause: cause})
}

// Close detaches the programs, and removes the pins and their directory.
func (k *Kernel) Close() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed || k.objects == nil {
		return nil
	}
	k.closed = true
	if k.watcher != nil {
		k.watcher.stop()
	}
	var errs []error
	for _, a := range k.attachments {
		errs = append(errs, a.detach())
	}
	for _, t := range k.tunnels {
		t.close()
	}
	return errors.Join(append(errs, k.socket.Close(), k.objects.close())...)
}

// Stats returns the programs' counters and each interface's modes.
func (k *Kernel) Stats() (stats.Kernel, error) {
	var perCPU []bpf.Counters
	if err := k.objects.maps["counters"].Lookup(uint32(0), &perCPU); err != nil {
		return stats.Kernel{}, fmt.Errorf("read BPF counters: %w", err)
	}
	var s stats.Kernel
	for i := range perCPU {
		addCounters(&s, &perCPU[i])
	}
	if t := k.offload; t != nil {
		s.Offload.Flows, s.Offload.MaxFlows = t.size()
	}
	s.Devices, _ = Devices() // advice only, so the counters do not depend on it

	k.mu.Lock()
	defer k.mu.Unlock()
	s.PinDir = k.objects.pinDir
	s.Fallbacks = slices.Clone(k.fallbacks)
	if k.watcher != nil {
		s.Fallbacks = append(s.Fallbacks, k.watcher.currentFallbacks()...)
	}
	for _, a := range k.attachments {
		s.Interfaces = append(s.Interfaces, a.Interface)
	}
	return s, nil
}

func addCounters(s *stats.Kernel, c *bpf.Counters) {
	s.Seen.Relay += c.Seen.Relay
	s.Seen.Tunnel += c.Seen.Tunnel
	s.Seen.Fragment += c.Seen.Fragment
	s.Seen.Other += c.Seen.Other

	s.Steered.Hash += c.Steered.Hash
	s.Steered.Index += c.Steered.Index
	s.Steered.Missed += c.Steered.Missed
	s.Steered.Route += c.Steered.Route
	s.Steered.Unrouted += c.Steered.Unrouted
	s.Steered.CPU += c.Steered.Cpu

	s.Offload.Forwarded.Add(stats.Traffic{Packets: c.Offloaded.Packets, Bytes: c.Offloaded.Bytes})
	r := &s.Offload.Returned
	r.Revoked += c.Returned.Revoked
	r.Guard += c.Returned.Guard
	r.NoRoute += c.Returned.NoRoute
	r.NoNeighbor += c.Returned.NoNeighbor
	r.TooBig += c.Returned.TooBig
	r.Egress += c.Returned.Egress

	s.Drops[drop.Truncated] += c.Dropped.Truncated
	s.Drops[drop.Malformed] += c.Dropped.Malformed
	s.Drops[drop.UnknownIndex] += c.Dropped.UnknownIndex
	s.Drops[drop.Blocked] += c.Dropped.Blocked
	s.Drops[drop.Denied] += c.Dropped.Denied
	s.Drops[drop.RateLimited] += c.Dropped.RateLimited
}
