package steering

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"weir/bpf"
	"weir/internal/spec"
)

func endpoint(a netip.AddrPort) *bpf.Endpoint {
	return &bpf.Endpoint{Address: a.Addr().As16(), Port: a.Port()}
}

// AddListener steers addr's packets among sockets, where sockets[w] is worker
// w's SO_REUSEPORT socket, bound to addr. tunnel is 0 for a relay's listener.
func (k *Kernel) AddListener(addr netip.AddrPort, tunnel int, sockets []int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.addListener(addr, tunnel, sockets); err != nil {
		return fmt.Errorf("steer %s: %w", addr, err)
	}
	return nil
}

func (k *Kernel) addListener(addr netip.AddrPort, tunnel int, sockets []int) (err error) {
	switch _, known := k.listeners[addr]; {
	case known:
		return unix.EADDRINUSE
	case len(sockets) != k.config.Workers:
		return fmt.Errorf("%d sockets for %d workers", len(sockets), k.config.Workers)
	case len(k.listeners) == spec.MaxListeners:
		return fmt.Errorf("more than %d listeners", spec.MaxListeners)
	}
	if tunnel != 0 {
		if err := k.mapIndexes(); err != nil {
			return err
		}
	}
	if from := k.config.From; from != nil {
		block, inherited := from.Blocks[addr]
		if !inherited {
			return errors.New("the running process does not steer it")
		}
		return k.noteListener(addr, tunnel, block, sockets[0])
	}
	block := len(k.listeners)
	if n := len(k.freeBlocks); n > 0 {
		block, k.freeBlocks = k.freeBlocks[n-1], k.freeBlocks[:n-1]
	}
	defer func() {
		if err != nil {
			k.freeBlock(block)
		}
	}()
	first := uint32(block * k.config.Workers)
	for w, fd := range sockets {
		if err := k.objects.maps["sockets"].Put(first+uint32(w), uint64(fd)); err != nil {
			return fmt.Errorf("worker %d's socket: %w", w, err)
		}
	}
	if err := k.steerGroup(sockets[0]); err != nil {
		return fmt.Errorf("attach the program: %w", err)
	}
	return k.noteListener(addr, tunnel, block, sockets[0])
}

// steerGroup attaches the program to all sockets that share socket's address.
func (k *Kernel) steerGroup(socket int) error {
	return unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_EBPF, k.socket.FD())
}

func (k *Kernel) noteListener(addr netip.AddrPort, tunnel, block, socket int) error {
	first := uint32(block * k.config.Workers)
	if err := k.objects.maps["listeners"].Put(endpoint(addr), &bpf.Listener{FirstSocket: first, Tunnel: uint32(tunnel)}); err != nil {
		return err
	}
	k.listeners[addr], k.groups[addr] = block, socket
	return nil
}

func (k *Kernel) freeBlock(block int) {
	for w := range k.config.Workers {
		// A socket that was closed has left its slot already.
		_ = k.objects.maps["sockets"].Delete(uint32(block*k.config.Workers + w))
	}
	k.freeBlocks = append(k.freeBlocks, block)
}

// RemoveListener stops steering addr, whether or not its sockets are still open.
func (k *Kernel) RemoveListener(addr netip.AddrPort) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	block, known := k.listeners[addr]
	if !known {
		return nil
	}
	if err := ignoreMissing(k.objects.maps["listeners"].Delete(endpoint(addr))); err != nil {
		return fmt.Errorf("stop steering %s: %w", addr, err)
	}
	delete(k.listeners, addr)
	delete(k.groups, addr)
	k.freeBlock(block)
	return nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}

// Assign gives buckets new owners. It returns once every packet that was
// steered by the old ones is in its queue.
func (k *Kernel) Assign(moves []spec.Move) error {
	if len(moves) == 0 {
		return nil
	}
	if err := k.writeBuckets(moves); err != nil {
		return err
	}
	// A packet is steered and queued inside one RCU read section.
	if err := k.objects.awaitPrograms(); err != nil {
		return fmt.Errorf("wait for steered packets: %w", err)
	}
	return nil
}

func (k *Kernel) writeBuckets(moves []spec.Move) error {
	keys, values := make([]uint32, len(moves)), make([]bpf.Bucket, len(moves))
	for i, m := range moves {
		if err := errors.Join(exists("bucket", m.Bucket, k.config.Buckets), exists("worker", m.To, k.config.Workers)); err != nil {
			return err
		}
		keys[i], values[i].Worker = uint32(m.Bucket), uint32(m.To)
	}
	if _, err := k.objects.maps["buckets"].BatchUpdate(keys, values, nil); err != nil {
		return fmt.Errorf("write the buckets' owners: %w", err)
	}
	return nil
}

// cpuQueue is the number of frames that may wait for each CPU.
const cpuQueue = 2048

func (k *Kernel) writeCPUs() error {
	for w, cpu := range k.config.CPUs {
		if err := errors.Join(
			k.objects.maps["cpus"].Put(uint32(cpu), uint32(cpuQueue)),
			k.objects.maps["worker_cpus"].Put(uint32(w), uint32(cpu)),
		); err != nil {
			return fmt.Errorf("steer to CPU %d: %w", cpu, err)
		}
	}
	return nil
}
