package steering

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"weir/internal/handover"
	"weir/internal/spec"
	"weir/internal/stats"
)

// sharedMaps are the only maps that a successor does not make afresh: a socket
// fits one slot of one map, both processes write indexes while buckets go over,
// and counters must not fall.
var sharedMaps = []string{"sockets", "indexes", "counters"}

// Handover is a Kernel on its way to another process:
//
//	old.Export -> Load with Config.From, new.Swap -> new.Commit
//
// Until Swap, no packet meets the new programs. If the new process fails, it
// ends without Close and the old one calls Swap.
type Handover struct {
	Maps        map[string]handover.File `json:"maps"`
	Blocks      map[netip.AddrPort]int   `json:"blocks"` // of sockets, by listener
	Attachments []attachmentState        `json:"attachments"`
	PinDir      string                   `json:"pin_dir"`
	Fallbacks   []stats.Fallback         `json:"fallbacks"`
}

type attachmentState struct {
	Name    string        `json:"name"`
	Index   int           `json:"index"`
	XDPMode string        `json:"xdp_mode"`
	Offload string        `json:"offload"`
	Why     string        `json:"why"`
	XDP     handover.File `json:"xdp_link,omitempty"`
	TCX     handover.File `json:"tcx_link,omitempty"`
	Clsact  *clsactState  `json:"clsact,omitempty"`
}

type clsactState struct {
	Programs  handover.File `json:"programs"`
	Handle    uint32        `json:"handle"`
	OwnsQdisc bool          `json:"owns_qdisc"`
}

// Export describes k, which stays whole and keeps the descriptors.
func (k *Kernel) Export(files *handover.Files) *Handover {
	k.mu.Lock()
	defer k.mu.Unlock()
	h := &Handover{Maps: map[string]handover.File{}, Blocks: maps.Clone(k.listeners), PinDir: k.objects.pinDir, Fallbacks: slices.Clone(k.fallbacks)}
	for _, name := range sharedMaps {
		h.Maps[name] = files.Add(k.objects.maps[name].FD())
	}
	type descriptor interface{ FD() int }
	for _, a := range k.attachments {
		s := attachmentState{Name: a.Name, Index: a.index, XDPMode: a.XDP, Offload: string(a.Offload), Why: a.Why}
		if l, ok := a.xdp.(descriptor); ok {
			s.XDP = files.Add(l.FD())
		}
		switch tc := a.tc.(type) {
		case *clsact:
			s.Clsact = &clsactState{Programs: files.Add(tc.programs.FD()), Handle: tc.filter.Attrs().Handle, OwnsQdisc: tc.qdisc != nil}
		case descriptor:
			s.TCX = files.Add(tc.FD())
		}
		h.Attachments = append(h.Attachments, s)
	}
	return h
}

// inheritMaps comes before any program is loaded.
func (k *Kernel) inheritMaps() error {
	from := k.config.From
	if from == nil {
		return nil
	}
	for _, name := range sharedMaps {
		m, err := ebpf.NewMapFromFD(k.config.Files.FD(from.Maps[name]))
		if err != nil {
			return fmt.Errorf("inherit BPF map %s: %w", name, err)
		}
		_ = k.objects.maps[name].Close()
		k.objects.maps[name] = m
		if err := k.objects.spec.Maps[name].Compatible(m); err != nil {
			return fmt.Errorf("inherit BPF map %s: %w", name, err)
		}
	}
	k.fallbacks = from.Fallbacks
	taken, end := map[int]bool{}, 0
	for _, block := range from.Blocks {
		if block < 0 || block >= spec.MaxListeners {
			return handover.ErrDamaged
		}
		taken[block], end = true, max(end, block+1)
	}
	for block := range end {
		if !taken[block] {
			k.freeBlocks = append(k.freeBlocks, block)
		}
	}
	return nil
}

// inheritAttachments takes the place of Attach. The modes stay as they were chosen.
func (k *Kernel) inheritAttachments() (err error) {
	var attachments []*attachment // k must not detach them if this fails
	for _, s := range k.config.From.Attachments {
		a := &attachment{Interface: stats.Interface{Name: s.Name, XDP: s.XDPMode, Offload: spec.OffloadMode(s.Offload), Why: s.Why}, index: s.Index}
		if err := k.inheritAttachment(a, &s); err != nil {
			return fmt.Errorf("take over the programs on %q: %w", s.Name, err)
		}
		attachments = append(attachments, a)
	}
	if len(attachments) == 0 {
		return nil
	}
	if k.watcher, err = startWatcher(k.objects, k.offload, k.config.Log); err != nil {
		return err
	}
	k.attachments = attachments
	k.watcher.follow(slices.Clone(attachments))
	return nil
}

func (k *Kernel) inheritAttachment(a *attachment, s *attachmentState) (err error) {
	files := k.config.Files
	if a.mac, err = newMap(k.objects.spec.Maps["device_mac"]); err != nil {
		return err
	}
	if s.XDP != 0 {
		var on []string
		if a.XDP == "generic" {
			on = append(on, "generic_xdp")
		}
		if a.Offload == spec.OffloadXDP {
			on = append(on, "forwarding")
		}
		if a.xdp, err = link.NewFromFD(files.FD(s.XDP)); err != nil {
			return err
		}
		if a.xdpProgram, err = k.xdpProgram(a, on...); err != nil {
			return err
		}
	}
	switch {
	case s.TCX != 0:
		a.tc, err = link.NewFromFD(files.FD(s.TCX))
	case s.Clsact != nil:
		c := &clsact{filter: clsactFilter(a.index, s.Clsact.Handle)}
		if s.Clsact.OwnsQdisc {
			c.qdisc = clsactQdisc(a.index)
		}
		c.programs, err = ebpf.NewMapFromFD(files.FD(s.Clsact.Programs))
		a.tc = c
	default:
		return nil
	}
	if err == nil {
		err = k.loadTC(a)
	}
	return err
}

// Swap puts k's programs in the place of another process's, each atomically.
// It carries on past a failure.
func (k *Kernel) Swap() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	var errs []error
	note := func(what string, err error) {
		if err != nil && !errors.Is(err, unix.ENOLINK) { // the device is gone
			errs = append(errs, fmt.Errorf("swap the BPF program of %s: %w", what, err))
		}
	}
	for addr, socket := range k.groups {
		note(addr.String(), k.steerGroup(socket))
	}
	for id, t := range k.tunnels {
		note(fmt.Sprint("tunnel ", id), t.steer())
	}
	for _, a := range k.attachments {
		if a.xdp != nil {
			note(a.Name, a.xdp.Update(a.xdpProgram))
		}
		switch tc := a.tc.(type) {
		case *clsact:
			note(a.Name, tc.programs.Put(uint32(0), a.tcProgram))
		case link.Link:
			note(a.Name, tc.Update(a.tcProgram))
		}
	}
	return errors.Join(errs...)
}

// Commit ends a hand-over to k, and replaces the other process's pins.
func (k *Kernel) Commit() {
	k.mu.Lock()
	defer k.mu.Unlock()
	dir := k.config.From.PinDir
	k.config.From, k.config.Files = nil, nil
	if err := k.objects.pinAll(dir); err != nil {
		k.fallBack("pinned maps", "unpinned maps", err.Error())
	}
	for id, t := range k.tunnels {
		k.pinTunnel(t, id)
	}
}

// Orders is what an operator has told a Balancer.
type Orders struct {
	PinnedBuckets  []int `json:"pinned_buckets"`
	DrainedWorkers []int `json:"drained_workers"`
}

// Hold stops all moves until release is called.
func (b *Balancer) Hold() (o Orders, release func()) {
	release = b.lock()
	for id := range b.plan.buckets {
		if b.plan.buckets[id].Pinned {
			o.PinnedBuckets = append(o.PinnedBuckets, id)
		}
	}
	for id, drained := range b.plan.drained {
		if drained {
			o.DrainedWorkers = append(o.DrainedWorkers, id)
		}
	}
	return o, release
}

// Restore puts another Balancer's orders in force, before Run. It moves nothing.
func (b *Balancer) Restore(o Orders) {
	defer b.lock()()
	for _, id := range o.PinnedBuckets {
		if id >= 0 && id < len(b.plan.buckets) {
			b.plan.buckets[id].Pinned = true
		}
	}
	for id := range b.plan.drained {
		b.plan.drained[id] = slices.Contains(o.DrainedWorkers, id)
	}
}
