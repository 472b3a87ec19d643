//go:build !purego

package aead

import (
	"encoding/binary"
	"slices"
)

const (
	chunkSize = 64 // the most jobs that go through the kernels together
	never     = chunkSize + 1

	// Jobs are sorted into classes of size, and are long from a certain class on.
	classSize = 128
	classes   = 16
	longClass = 6
)

// policy says where a kernel beats x/crypto, as BenchmarkSealOpen measures it.
type policy struct {
	kernel kernel
	// Too few jobs leave lanes empty, and so do too few long ones among short
	// ones. With AVX2 long jobs gain nothing, as x/crypto fills its vectors too.
	minJobs, minLong int
}

// active is changed only by tests, to force a path.
var active = [...]policy{
	noKernel: {noKernel, never, never},
	avx2:     {avx2, 4, never},
	avx512:   {avx512, 3, 4},
}[bestKernel()]

// engine does a chunk of jobs in passes: ChaCha20 for all Poly1305 keys,
// ChaCha20 for all texts, and Poly1305 for all texts.
type engine struct {
	single  single
	macs    [chunkSize]mac // their keys are zero between chunks
	streams [2 * chunkSize]stream
	order   [chunkSize]uint8
}

func (e *engine) seal(all []Job) {
	if len(all) < active.minJobs {
		e.single.seal(all)
		return
	}
	for jobs := range slices.Chunk(all, chunkSize) {
		alone, together := e.plan(jobs)
		for _, at := range alone {
			e.single.seal(jobs[at:][:1])
		}
		if len(together) > 0 {
			e.sealTogether(jobs, together)
		}
	}
}

func (e *engine) open(all []Job) {
	if len(all) < active.minJobs {
		e.single.open(all)
		return
	}
	for jobs := range slices.Chunk(all, chunkSize) {
		alone, together := e.plan(jobs)
		for _, at := range alone {
			e.single.open(jobs[at:][:1])
		}
		if len(together) > 0 {
			e.openTogether(jobs, together)
		}
	}
}

func (e *engine) sealTogether(jobs []Job, order []uint8) {
	streams := len(order)
	for i, at := range order {
		j := &jobs[at]
		if len(j.Data) < TagSize {
			panic("aead: no room for the tag")
		}
		e.prepareMAC(i, j)
		streams += e.streams[streams].setText(j)
	}
	active.kernel.xor(e.streams[:streams])
	active.kernel.poly(e.macs[:], len(order))
	for i, at := range order {
		m := &e.macs[i]
		*(*[TagSize]byte)(jobs[at].Data[m.size:]) = m.tag
		m.key = [32]byte{}
	}
}

func (e *engine) openTogether(jobs []Job, order []uint8) {
	for i, at := range order {
		e.prepareMAC(i, &jobs[at])
	}
	active.kernel.xor(e.streams[:len(order)])
	active.kernel.poly(e.macs[:], len(order))
	streams := 0
	for i, at := range order {
		m, j := &e.macs[i], &jobs[at]
		j.OK = len(j.Data) >= TagSize && equal(&m.tag, (*[TagSize]byte)(j.Data[m.size:]))
		m.key, m.tag = [32]byte{}, [TagSize]byte{}
		if j.OK {
			streams += e.streams[streams].setText(j)
		}
	}
	active.kernel.xor(e.streams[:streams])
}

// prepareMAC sets up mac i for j, and stream i to write its key.
func (e *engine) prepareMAC(i int, j *Job) {
	m, s := &e.macs[i], &e.streams[i]
	s.key, s.counter, s.data, s.size, s.block = j.Key, j.Counter, &m.key[0], len(m.key), 0
	if len(j.Data) >= TagSize {
		m.data, m.size = &j.Data[0], len(j.Data)-TagSize
	} else {
		m.data, m.size = &m.key[0], 0
	}
}

// setText makes s the stream of j's text. It returns 1, or 0 if there is no text.
func (s *stream) setText(j *Job) int {
	if len(j.Data) <= TagSize {
		return 0
	}
	s.key, s.counter, s.data, s.size, s.block = j.Key, j.Counter, &j.Data[0], len(j.Data)-TagSize, 1
	return 1
}

func class(j *Job) uint { return min(uint(len(j.Data))/classSize, classes-1) }

// plan divides the indexes of jobs between x/crypto and the kernel. The
// kernel's are in falling order of class, because a vector of Poly1305 lanes
// takes as long as its longest text.
func (e *engine) plan(jobs []Job) (alone, together []uint8) {
	order := e.order[:len(jobs)]
	sorted, previous, long := true, uint(classes), 0
	for i := range jobs {
		c := class(&jobs[i])
		order[i], sorted, previous = uint8(i), sorted && c <= previous, c
		if c >= longClass {
			long++
		}
	}
	if long >= active.minLong {
		long = 0
	}
	if len(jobs)-long < active.minJobs {
		return order, nil
	}
	if !sorted {
		sortByClass(order, jobs)
	}
	return order[:long], order[long:]
}

func sortByClass(order []uint8, jobs []Job) {
	var end [classes]uint8
	for i := range jobs {
		end[class(&jobs[i])]++
	}
	for c := classes - 1; c > 0; c-- {
		end[c-1] += end[c]
	}
	for i := len(jobs) - 1; i >= 0; i-- {
		at := &end[class(&jobs[i])]
		*at--
		order[*at] = uint8(i)
	}
}

// equal compares in constant time.
func equal(a, b *[TagSize]byte) bool {
	le := binary.LittleEndian
	return (le.Uint64(a[:])^le.Uint64(b[:]))|(le.Uint64(a[8:])^le.Uint64(b[8:])) == 0
}
