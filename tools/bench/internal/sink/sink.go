// Package sink is the far end of the benchmark: BPF programs that count, time
// or return the datagrams of one port, so that no process has to wake for them.
package sink

import (
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// Mode says what a sink does, and where.
type Mode int

// The modes.
const (
	CountTC Mode = iota
	CountXDP
	Echo
)

// MaxNumber is the highest packet number whose arrival is timed. A packet's
// number is the first four bytes of its payload, in host order.
const MaxNumber = 1<<20 - 1

const slotSize = 8

// Sink is an attached program.
type Sink struct {
	link   link.Link
	memory []byte
	slots  []atomic.Uint64 // the count, and then the arrival time of each number
}

// Attach puts a sink on a device of the calling thread's namespace. Other
// traffic than that from or to port passes.
func Attach(device int, mode Mode, port uint16) (*Sink, error) {
	slots, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "bench_sink", Type: ebpf.Array, Flags: unix.BPF_F_MMAPABLE,
		KeySize: 4, ValueSize: slotSize, MaxEntries: MaxNumber + 1,
	})
	if err != nil {
		return nil, fmt.Errorf("create the sink's map: %w", err)
	}
	defer slots.Close()
	prog, err := ebpf.NewProgram(program(mode, port, slots))
	if err != nil {
		return nil, fmt.Errorf("load the sink: %w", err)
	}
	defer prog.Close()

	s := new(Sink)
	if mode == CountXDP {
		s.link, err = link.AttachXDP(link.XDPOptions{Program: prog, Interface: device, Flags: link.XDPDriverMode})
	} else {
		s.link, err = link.AttachTCX(link.TCXOptions{Program: prog, Interface: device, Attach: ebpf.AttachTCXIngress})
	}
	if err != nil {
		return nil, fmt.Errorf("attach the sink: %w", err)
	}
	s.memory, err = unix.Mmap(slots.FD(), 0, (MaxNumber+1)*slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("map the sink's counters: %w", err)
	}
	s.slots = unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&s.memory[0])), MaxNumber+1)
	return s, nil
}

// Close detaches the program.
func (s *Sink) Close() {
	_ = s.link.Close()
	_ = unix.Munmap(s.memory)
}

// Packets is the number of datagrams so far. A train counts as its segments.
func (s *Sink) Packets() uint64 { return s.slots[0].Load() }

// Arrival is when the latest packet with a number from 1 to [MaxNumber]
// arrived, on the monotonic clock. It is 0 if none has.
func (s *Sink) Arrival(number int) time.Duration { return time.Duration(s.slots[number].Load()) }
