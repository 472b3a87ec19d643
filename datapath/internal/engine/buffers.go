package engine

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A buffer takes the largest train after the header of a multishot receive:
// a smaller one would cut trains short. Its size is an odd number of cache
// lines, so that the small packets at the start of each fall in different
// cache sets.
const (
	nameSpace    = 32
	controlSpace = 96
	headerSpace  = 16 + nameSpace + controlSpace
	bufferSize   = 65536 + 5*64
)

// Buffers are numbered across groups. Those that packets are sent from come
// first, so that one registration covers them.
const (
	scratchBuffers = 32
	groupBuffers   = 128
	sendBuffers    = scratchBuffers + int(TUN)*groupBuffers
	allBuffers     = scratchBuffers + int(kinds)*groupBuffers
)

func firstBuffer(k Kind) int { return scratchBuffers + int(k)*groupBuffers }

func kindOfBuffer(id int) Kind { return Kind((id - scratchBuffers) / groupBuffers) }

// buffers is a worker's packet memory. A page comes to be when the pinned
// worker first touches it, hence on its NUMA node.
type buffers struct{ mem []byte }

func mapBuffers() (buffers, error) {
	mem, err := unix.Mmap(-1, 0, allBuffers*bufferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return buffers{}, fmt.Errorf("map packet buffers: %w", err)
	}
	return buffers{mem}, nil
}

func (b buffers) get(id int) []byte {
	return b.mem[id*bufferSize : (id+1)*bufferSize : (id+1)*bufferSize]
}

// sendBuffer returns the buffer that holds p, if Register covers it.
func (b buffers) sendBuffer(p *byte) (id int, ok bool) {
	offset := uintptr(unsafe.Pointer(p)) - uintptr(unsafe.Pointer(&b.mem[0]))
	return int(offset / bufferSize), offset < uintptr(sendBuffers*bufferSize)
}

func (b buffers) unmap() { _ = unix.Munmap(b.mem) }
