package uring

import (
	"fmt"
	"math"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

func (r *Ring) register(op uintptr, arg unsafe.Pointer, n uintptr) error {
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), op, uintptr(arg), n, 0, 0)
		if errno == 0 {
			return nil
		}
		if errno != unix.EINTR {
			return errno
		}
	}
}

// registerSelf spares each enter a descriptor lookup. The ring works without it.
func (r *Ring) registerSelf() {
	u := resourceUpdate{offset: math.MaxUint32, data: uint64(r.fd)}
	if r.register(registerRingFDs, unsafe.Pointer(&u), 1) == nil {
		r.enterFD, r.enterFlags = uintptr(u.offset), enterRegisteredRing
	}
}

func (r *Ring) unregisterSelf() {
	if r.enterFlags != 0 {
		u := resourceUpdate{offset: uint32(r.enterFD)}
		_ = r.register(unregisterRingFDs, unsafe.Pointer(&u), 1) // else it goes with the thread
	}
}

// RegisterFiles makes a table of n empty slots for files.
func (r *Ring) RegisterFiles(n int) error {
	reg := resourceRegister{count: uint32(n), flags: resourceSparse}
	if err := r.register(registerFiles2, unsafe.Pointer(&reg), unsafe.Sizeof(reg)); err != nil {
		return fmt.Errorf("register %d files with io_uring: %w", n, err)
	}
	return nil
}

// SetFile puts fd in a slot; -1 empties it.
func (r *Ring) SetFile(slot, fd int) error {
	r.file = int32(fd)
	u := resourceUpdate{offset: uint32(slot), data: Address(&r.file)}
	return r.register(registerFilesUpdate, unsafe.Pointer(&u), 1)
}

// RegisterBuffer pins mem as registered buffer 0. It counts against the
// user's locked memory.
func (r *Ring) RegisterBuffer(mem []byte) error {
	iov := unix.Iovec{Base: &mem[0], Len: uint64(len(mem))}
	return r.register(registerBuffers, unsafe.Pointer(&iov), 1)
}

// BufferRing offers buffers to the receives of one group.
type BufferRing struct {
	mem     []byte
	entries []providedBuffer
	tail    uint16
	firstID uint16 // shares a word with the tail, so both are written together
}

// NewBufferRing registers an empty ring. Its size is a power of two.
func (r *Ring) NewBufferRing(group uint16, size int) (*BufferRing, error) {
	mem, err := unix.Mmap(-1, 0, max(size*int(unsafe.Sizeof(providedBuffer{})), os.Getpagesize()),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("map a buffer ring: %w", err)
	}
	b := &BufferRing{mem: mem, entries: unsafe.Slice((*providedBuffer)(unsafe.Pointer(&mem[0])), size)}
	reg := bufferRingRegister{addr: Address(&mem[0]), entries: uint32(size), group: group}
	if err := r.register(registerBufferRing, unsafe.Pointer(&reg), 1); err != nil {
		b.Close()
		return nil, fmt.Errorf("register a buffer ring: %w", err)
	}
	return b, nil
}

// Add offers buf, which completions will call id, from the next Publish on.
func (b *BufferRing) Add(id uint16, buf []byte) {
	i := int(b.tail) & (len(b.entries) - 1)
	b.tail++
	e := &b.entries[i]
	e.addr, e.len = Address(&buf[0]), uint32(len(buf))
	if i == 0 {
		b.firstID = id
	} else {
		e.idTail = uint32(id)
	}
}

// Publish shows the kernel what was added.
func (b *BufferRing) Publish() {
	atomic.StoreUint32(&b.entries[0].idTail, uint32(b.tail)<<16|uint32(b.firstID))
}

// Close unmaps the ring, after its Ring was closed.
func (b *BufferRing) Close() { _ = unix.Munmap(b.mem) }
