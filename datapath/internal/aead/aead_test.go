package aead

import (
	"bytes"
	"crypto/cipher"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/crypto/chacha20poly1305"
	"golang.org/x/sys/unix"
)

func eachPath(t *testing.T, test func(*testing.T, *rand.Rand, *Batch)) {
	for _, path := range paths() {
		t.Run(path, func(t *testing.T) {
			force(t, path)
			test(t, rand.New(rand.NewPCG(1, 2)), new(Batch))
		})
	}
}

func fill(rng *rand.Rand, b []byte) {
	for len(b) > 0 {
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], rng.Uint64())
		b = b[copy(b, word[:]):]
	}
}

// newJobs returns jobs with random keys and texts, back to back in memory.
func newJobs(rng *rand.Rand, sizes ...int) []Job {
	total := 0
	for _, size := range sizes {
		total += size + TagSize
	}
	arena := make([]byte, total)
	fill(rng, arena)
	jobs := make([]Job, len(sizes))
	for i, size := range sizes {
		jobs[i] = Job{Key: new([32]byte), Counter: rng.Uint64() >> rng.IntN(64), Data: arena[:size+TagSize]}
		fill(rng, jobs[i].Key[:])
		arena = arena[size+TagSize:]
	}
	return jobs
}

func text(j Job) []byte { return j.Data[:len(j.Data)-TagSize] }

func reference(tb testing.TB, j Job) (c cipher.AEAD, nonce []byte) {
	c, err := chacha20poly1305.New(j.Key[:])
	if err != nil {
		tb.Fatal(err)
	}
	return c, binary.LittleEndian.AppendUint64(make([]byte, 4), j.Counter)
}

// roundTrip seals jobs as x/crypto does, and opens them again.
func roundTrip(t *testing.T, b *Batch, jobs []Job) {
	t.Helper()
	var plain, sealed [][]byte
	for _, j := range jobs {
		c, nonce := reference(t, j)
		plain = append(plain, slices.Clone(text(j)))
		sealed = append(sealed, c.Seal(nil, nonce, text(j), nil))
	}
	b.Seal(jobs)
	for i, j := range jobs {
		if !bytes.Equal(j.Data, sealed[i]) {
			t.Fatalf("job %d of %d, %d bytes: sealed unlike x/crypto", i, len(jobs), len(plain[i]))
		}
	}
	b.Open(jobs)
	for i, j := range jobs {
		if !j.OK || !bytes.Equal(text(j), plain[i]) {
			t.Fatalf("job %d of %d, %d bytes: opened wrongly, OK = %v", i, len(jobs), len(plain[i]), j.OK)
		}
	}
}

func TestEveryLength(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		for size := range 2101 {
			roundTrip(t, b, newJobs(rng, size))
			roundTrip(t, b, newJobs(rng, slices.Repeat([]int{size}, 2+size%8)...))
		}
		roundTrip(t, b, newJobs(rng, rng.Perm(2101)...))
	})
}

func TestEveryCount(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		for count := range 200 {
			sizes := make([]int, count)
			for i := range sizes {
				sizes[i] = rng.IntN(1 << rng.IntN(12))
			}
			roundTrip(t, b, newJobs(rng, sizes...))
		}
	})
}

func TestLargeJobs(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		roundTrip(t, b, newJobs(rng, 65535, 0, 65534, 1, 65520, 65519, 32768, 16385, 9000, 4096, 1<<20+3))
		for range 20 {
			roundTrip(t, b, newJobs(rng, rng.IntN(65536), rng.IntN(65536), rng.IntN(100), rng.IntN(65536)))
		}
	})
}

func TestCounterEdges(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		jobs := newJobs(rng, slices.Repeat([]int{1424}, 6)...)
		for i, counter := range []uint64{0, 1, 1<<32 - 1, 1 << 32, 1 << 63, 1<<64 - 1} {
			jobs[i].Key, jobs[i].Counter = jobs[0].Key, counter
		}
		roundTrip(t, b, jobs)
	})
}

func TestTamperingFailsOnlyThatJob(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		const size = 77
		check := func(what string, tamper func(*Job)) {
			jobs := newJobs(rng, slices.Repeat([]int{size, 300}, 6)...)
			victim := 2 * rng.IntN(6)
			plain := slices.Clone(text(jobs[victim+1]))
			b.Seal(jobs)
			jobs[victim].OK = true
			tamper(&jobs[victim])
			b.Open(jobs)
			for i, j := range jobs {
				if j.OK == (i == victim) {
					t.Fatalf("changed %s of job %d: job %d has OK = %v", what, victim, i, j.OK)
				}
			}
			if !bytes.Equal(text(jobs[victim+1]), plain) {
				t.Fatalf("changed %s: the next job was damaged", what)
			}
		}
		for bit := range 8 * (size + TagSize) {
			check("a bit", func(j *Job) { j.Data[bit/8] ^= 1 << (bit % 8) })
		}
		for bit := range 64 {
			check("the counter", func(j *Job) { j.Counter ^= 1 << bit })
			check("the key", func(j *Job) { j.Key[bit/2] ^= 1 << (bit % 8) })
		}
		for n := range size + TagSize {
			check("the length", func(j *Job) { j.Data = j.Data[:n] })
		}
	})
}

func TestSealPanicsWithoutRoomForTag(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		jobs := newJobs(rng, 0, 0, 0, 0)
		jobs[2].Data = jobs[2].Data[:TagSize-1]
		defer func() {
			if recover() == nil {
				t.Error("no panic")
			}
		}()
		b.Seal(jobs)
	})
}

// guarded returns a page between two that fault.
func guarded(t *testing.T) []byte {
	page := os.Getpagesize()
	mem, err := unix.Mmap(-1, 0, 3*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	if err := unix.Mprotect(mem[page:2*page], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return mem[page : 2*page]
}

func TestNoAccessOutsideData(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		first, second, keys := guarded(t), guarded(t), guarded(t)
		for size := range 1200 {
			jobs := newJobs(rng, rng.IntN(1500), size, size, rng.IntN(1500))
			jobs[1].Data, jobs[1].Key = first[:size+TagSize], (*[32]byte)(keys)
			jobs[2].Data, jobs[2].Key = second[len(second)-size-TagSize:], (*[32]byte)(keys[len(keys)-32:])
			roundTrip(t, b, jobs[:3+size%2])
			roundTrip(t, b, jobs[2:3])
			for _, rest := range [][]byte{first[size+TagSize:], second[:len(second)-size-TagSize]} {
				if bytes.Count(rest, []byte{0}) != len(rest) {
					t.Fatalf("%d bytes: wrote outside Data", size)
				}
			}
		}
		for n := range TagSize {
			short := Job{Key: new([32]byte), Data: second[len(second)-n:]}
			b.Open([]Job{short, short, short, short})
		}
	})
}

func TestNoAllocation(t *testing.T) {
	eachPath(t, func(t *testing.T, rng *rand.Rand, b *Batch) {
		jobs := newJobs(rng, rng.Perm(65)...)
		// This is zero, except that the purego tag makes x/crypto itself allocate.
		c, nonce := reference(t, jobs[0])
		floor := testing.AllocsPerRun(10, func() { c.Seal(jobs[0].Data[:0], nonce, text(jobs[0]), nil) })
		if n := testing.AllocsPerRun(10, func() { b.Seal(jobs); b.Open(jobs) }); n > 2*floor*float64(len(jobs)) {
			t.Errorf("%v allocations", n)
		}
	})
}

func FuzzAgainstXCrypto(f *testing.F) {
	f.Add(uint64(1), []byte{0, 0, 128, 0, 0x90, 5, 1, 0}, []byte("text"))
	f.Fuzz(func(t *testing.T, seed uint64, layout, content []byte) {
		var sizes []int
		for ; len(layout) >= 2 && len(sizes) < 150; layout = layout[2:] {
			sizes = append(sizes, int(binary.LittleEndian.Uint16(layout)%2200))
		}
		for _, path := range paths() {
			force(t, path)
			jobs := newJobs(rand.New(rand.NewPCG(seed, 0)), sizes...)
			for _, j := range jobs {
				copy(j.Data, content)
			}
			roundTrip(t, new(Batch), jobs)
		}
	})
}
