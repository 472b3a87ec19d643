//go:build !purego

package aead

import "encoding/binary"

// Tests change these to force a path.
var (
	active = bestKernel()
	// minJobs is the fewest for which the active kernel beats x/crypto.
	minJobs = [...]int{noKernel: 1 << 62, avx2: 8, avx512: 4}[active]
)

// chunkSize is the most jobs that go through the kernels together.
const chunkSize = 64

// vector does jobs in passes: ChaCha20 for all Poly1305 keys, ChaCha20 for all
// texts, and Poly1305 for all texts. Its methods return the jobs that are too
// few to be worth it.
type vector struct {
	macs    [chunkSize]mac // their keys are zero between chunks
	streams [2 * chunkSize]stream
	order   [chunkSize]uint8 // macs[i] belongs to job order[i]
}

func (v *vector) seal(jobs []Job) []Job {
	for len(jobs) >= minJobs {
		n := min(len(jobs), chunkSize)
		v.sealChunk(jobs[:n])
		jobs = jobs[n:]
	}
	return jobs
}

func (v *vector) open(jobs []Job) []Job {
	for len(jobs) >= minJobs {
		n := min(len(jobs), chunkSize)
		v.openChunk(jobs[:n])
		jobs = jobs[n:]
	}
	return jobs
}

func (v *vector) sealChunk(jobs []Job) {
	streams := len(jobs)
	for i := range jobs {
		if len(jobs[i].Data) < TagSize {
			panic("aead: no room for the tag")
		}
		streams += v.streams[streams].setText(&jobs[i])
	}
	v.prepare(jobs)
	active.xor(v.streams[:streams])
	active.poly(v.macs[:], len(jobs))
	for i, at := range v.order[:len(jobs)] {
		m := &v.macs[i]
		*(*[TagSize]byte)(jobs[at].Data[m.size:]) = m.tag
		m.key = [32]byte{}
	}
}

func (v *vector) openChunk(jobs []Job) {
	v.prepare(jobs)
	active.xor(v.streams[:len(jobs)])
	active.poly(v.macs[:], len(jobs))
	streams := 0
	for i, at := range v.order[:len(jobs)] {
		m, j := &v.macs[i], &jobs[at]
		j.OK = len(j.Data) >= TagSize && equal(&m.tag, (*[TagSize]byte)(j.Data[m.size:]))
		m.key, m.tag = [32]byte{}, [TagSize]byte{}
		if j.OK {
			streams += v.streams[streams].setText(j)
		}
	}
	active.xor(v.streams[:streams])
}

// prepare sets up each job's mac and, first in streams, the stream that
// writes the mac's key.
func (v *vector) prepare(jobs []Job) {
	v.sort(jobs)
	for i, at := range v.order[:len(jobs)] {
		m, s, j := &v.macs[i], &v.streams[i], &jobs[at]
		s.key, s.counter, s.data, s.size, s.block = j.Key, j.Counter, &m.key[0], len(m.key), 0
		if len(j.Data) >= TagSize {
			m.data, m.size = &j.Data[0], len(j.Data)-TagSize
		} else {
			m.data, m.size = &m.key[0], 0
		}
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

// sort orders jobs roughly by falling size, because a vector of Poly1305 lanes
// takes as long as its longest text.
func (v *vector) sort(jobs []Job) {
	const classes = 16
	class := func(i int) uint { return classes - 1 - min(uint(len(jobs[i].Data))/128, classes-1) }
	sorted, previous := true, uint(0)
	for i := range jobs {
		v.order[i] = uint8(i)
		sorted = sorted && previous <= class(i)
		previous = class(i)
	}
	if sorted {
		return
	}
	var next [classes + 1]uint8
	for i := range jobs {
		next[class(i)+1]++
	}
	for c := range classes {
		next[c+1] += next[c]
	}
	for i := range jobs {
		v.order[next[class(i)]] = uint8(i)
		next[class(i)]++
	}
}

// equal compares in constant time.
func equal(a, b *[TagSize]byte) bool {
	le := binary.LittleEndian
	return (le.Uint64(a[:])^le.Uint64(b[:]))|(le.Uint64(a[8:])^le.Uint64(b[8:])) == 0
}
