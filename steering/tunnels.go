package steering

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"weir/bpf"
	"weir/internal/spec"
)

// tunnel is one TUN device's routes. Its program lives as long as the device.
type tunnel struct {
	hosts, prefixes *ebpf.Map
	program         *ebpf.Program
	queue           int // the caller's
}

func (t *tunnel) maps() map[string]*ebpf.Map {
	return map[string]*ebpf.Map{"hosts": t.hosts, "prefixes": t.prefixes}
}

func (t *tunnel) steer() error {
	return unix.IoctlSetPointerInt(t.queue, unix.TUNSETSTEERINGEBPF, t.program.FD())
}

func (t *tunnel) close() {
	_ = t.program.Close()
	for _, m := range []*ebpf.Map{t.hosts, t.prefixes} {
		if m != nil {
			_ = m.Unpin() // Close and the next Load remove a pin that stays
			_ = m.Close()
		}
	}
}

// mapIndexes is put off until there is a tunnel, as it can add 16 MiB to the process.
func (k *Kernel) mapIndexes() error {
	if k.indexes.Load() != nil {
		return nil
	}
	slots, err := view[atomic.Uint64](k.objects, "indexes")
	if err == nil {
		k.indexes.Store((*[spec.IndexSlots]atomic.Uint64)(slots))
	}
	return err
}

// SetIndex steers WireGuard messages for a receiver index to bucket. It makes
// no system call and takes no lock. A tunnel or its listener must be added first.
func (k *Kernel) SetIndex(index uint32, bucket int) {
	if slots := k.indexes.Load(); slots != nil {
		slots[index%spec.IndexSlots].Store(uint64(bucket)<<32 | uint64(index))
	}
}

// ClearIndex forgets a receiver index, unless another has taken its slot.
func (k *Kernel) ClearIndex(index uint32) {
	if slots := k.indexes.Load(); slots != nil {
		slot := &slots[index%spec.IndexSlots]
		if old := slot.Load(); uint32(old) == index {
			slot.CompareAndSwap(old, 0)
		}
	}
}

// AddTunnel steers a multi-queue TUN device's packets by their destination.
// queue is any of its descriptors, and queue w belongs to worker w.
func (k *Kernel) AddTunnel(id, queue int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if id < 1 || id > spec.MaxTunnels || k.tunnels[id] != nil {
		return fmt.Errorf("steer tunnel %d: want an unused number from 1 to %d", id, spec.MaxTunnels)
	}
	t := &tunnel{queue: queue}
	if err := k.addTunnel(t, id); err != nil {
		t.close()
		return fmt.Errorf("steer tunnel %d: %w", id, err)
	}
	k.tunnels[id] = t
	return nil
}

func (k *Kernel) addTunnel(t *tunnel, id int) (err error) {
	if err := k.mapIndexes(); err != nil {
		return err
	}
	if t.hosts, err = newMap(k.objects.spec.Maps["hosts"]); err != nil {
		return err
	}
	if t.prefixes, err = newMap(k.objects.spec.Maps["prefixes"]); err != nil {
		return err
	}
	k.pinTunnel(t, id)
	if t.program, err = k.objects.program("weir_tun", nil, t.maps()); err != nil || k.config.From != nil {
		return err
	}
	return t.steer()
}

func (k *Kernel) pinTunnel(t *tunnel, id int) {
	for name, m := range t.maps() {
		if err := k.objects.pin(fmt.Sprintf("%s_%d", name, id), m); err != nil {
			k.config.Log.Warn("a tunnel's map is not pinned", "error", err)
		}
	}
}

// RemoveTunnel forgets a tunnel and its routes.
func (k *Kernel) RemoveTunnel(id int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if t := k.tunnels[id]; t != nil {
		t.close()
		delete(k.tunnels, id)
	}
	return nil
}

func prefixKey(p netip.Prefix) bpf.Prefix {
	key := bpf.Prefix{Bits: uint32(32 + p.Bits()), Version: 6}
	if a := p.Masked().Addr(); a.Is4() {
		key.Version = 4
		*(*[4]byte)(key.Address[:]) = a.As4()
	} else {
		key.Address = a.As16()
	}
	return key
}

// routeBatch is the routes for one map.
type routeBatch struct {
	keys    []bpf.Prefix
	buckets []uint32
}

// write returns how many routes it wrote before any error.
func (b *routeBatch) write(m *ebpf.Map) (int, error) {
	if len(b.keys) == 0 {
		return 0, nil
	}
	return m.BatchUpdate(b.keys, b.buckets, nil)
}

// AddRoutes steers plaintext for prefixes to buckets, replacing what those
// prefixes had.
func (k *Kernel) AddRoutes(id int, routes []spec.Route) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	t := k.tunnels[id]
	if t == nil {
		return fmt.Errorf("add routes: no tunnel %d", id)
	}
	var hosts, prefixes routeBatch
	for _, r := range routes {
		if !r.Prefix.IsValid() || r.Bucket < 0 || r.Bucket >= k.config.Buckets {
			return fmt.Errorf("route %s to bucket %d: %w", r.Prefix, r.Bucket, unix.EINVAL)
		}
		b := &prefixes
		if r.Prefix.IsSingleIP() {
			b = &hosts
		}
		b.keys, b.buckets = append(b.keys, prefixKey(r.Prefix)), append(b.buckets, uint32(r.Bucket))
	}
	if done, err := hosts.write(t.hosts); err != nil {
		// The hash table is full. An older entry there would hide the trie's.
		for i := done; i < len(hosts.keys); i++ {
			if t.hosts.Update(&hosts.keys[i], hosts.buckets[i], ebpf.UpdateExist) != nil {
				prefixes.keys, prefixes.buckets = append(prefixes.keys, hosts.keys[i]), append(prefixes.buckets, hosts.buckets[i])
			}
		}
	}
	if _, err := prefixes.write(t.prefixes); err != nil {
		return fmt.Errorf("add routes of tunnel %d: %w", id, err)
	}
	return nil
}

// RemoveRoutes forgets prefixes. Those that it does not know are no error.
func (k *Kernel) RemoveRoutes(id int, prefixes []netip.Prefix) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	t := k.tunnels[id]
	if t == nil {
		return nil
	}
	for _, p := range prefixes {
		if !p.IsValid() {
			continue
		}
		key := prefixKey(p)
		err := deleteKey(t.prefixes, &key)
		if p.IsSingleIP() {
			err = errors.Join(err, deleteKey(t.hosts, &key))
		}
		if err != nil {
			return fmt.Errorf("remove route %s of tunnel %d: %w", p, id, err)
		}
	}
	return nil
}
