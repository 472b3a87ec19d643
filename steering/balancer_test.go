package steering

import (
	"errors"
	"slices"
	"testing"
	"time"

	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

// node is a datapath that only keeps books.
type node struct {
	buckets []stats.Bucket
	failure error
}

func newNode(workers, buckets int) *node {
	n := &node{buckets: make([]stats.Bucket, buckets)}
	for b := range n.buckets {
		n.buckets[b].Worker = b % workers
	}
	return n
}

func (n *node) Buckets() []stats.Bucket { return slices.Clone(n.buckets) }

func (n *node) Move(moves []spec.Move) error {
	for _, m := range moves {
		if n.failure == nil {
			n.buckets[m.Bucket].Worker = m.To
		}
	}
	return n.failure
}

// simulation runs a plan on a clock of its own.
type simulation struct {
	*node
	plan
	now   time.Time
	moves map[int]int // by bucket
}

func simulate(workers, buckets int) *simulation {
	s := &simulation{node: newNode(workers, buckets), plan: plan{drained: make([]bool, workers)}, now: time.Unix(1, 0), moves: map[int]int{}}
	s.observe(s.now, s.Buckets())
	return s
}

// run offers each bucket its rate for d, and returns the load of each worker.
func (s *simulation) run(d time.Duration, rate func(bucket int) float64) []float64 {
	for range d / sampleEvery {
		s.now = s.now.Add(sampleEvery)
		for b := range s.node.buckets {
			s.node.buckets[b].Load += uint64(rate(b) * sampleEvery.Seconds())
		}
		s.observe(s.now, s.Buckets())
		moves := s.automatic(s.now)
		_ = s.Move(moves)
		s.moved(s.now, moves)
		for _, m := range moves {
			s.moves[m.Bucket]++
		}
	}
	loads := make([]float64, len(s.drained))
	for b, bucket := range s.node.buckets {
		loads[bucket.Worker] += rate(b)
	}
	return loads
}

// skew loads the first n buckets of worker 0.
func skew(workers, n int, rate float64) func(int) float64 {
	return func(b int) float64 {
		if b%workers == 0 && b/workers < n {
			return rate
		}
		return 0
	}
}

func TestSkewEvensOutAndStays(t *testing.T) {
	for _, c := range []struct{ workers, buckets, hot int }{{2, 1024, 2}, {2, 1024, 512}, {4, 1024, 16}, {16, 1024, 64}, {8, 65536, 8192}} {
		s, load := simulate(c.workers, c.buckets), skew(c.workers, c.hot, 2000)
		loads := s.run(5*time.Second, load)
		if mean := 2000 * float64(c.hot) / float64(c.workers); slices.Max(loads) > hotAbove*mean {
			t.Errorf("%+v: after 5 s the loads are %v", c, loads)
		}
		clear(s.moves)
		if s.run(20*time.Second, load); len(s.moves) > 0 {
			t.Errorf("%+v: %d buckets moved on a balanced node", c, len(s.moves))
		}
	}
}

func TestDamping(t *testing.T) {
	for name, load := range map[string]func(int) float64{
		"below the floor": skew(2, 40, 20),
		"one huge flow":   skew(2, 1, 1e6),
		"a mild skew":     func(b int) float64 { return float64(120 - 30*(b%2)) },
		"three equal flows": func(b int) float64 {
			return map[bool]float64{true: 1e5}[b < 3]
		},
	} {
		s := simulate(2, 1024)
		if s.run(time.Minute, load); len(s.moves) > 0 {
			t.Errorf("%s: %d buckets moved", name, len(s.moves))
		}
	}
}

func TestHugeFlowKeepsItsWorkerToItself(t *testing.T) {
	s := simulate(2, 1024)
	loads := s.run(time.Minute, func(b int) float64 { return 100 + skew(2, 1, 200_000)(b) })
	if s.moves[0] > 0 || loads[0] > 212_000 {
		t.Errorf("its bucket moved %d times, and the loads are %v", s.moves[0], loads)
	}
	for b, n := range s.moves {
		if n > 1 {
			t.Fatalf("bucket %d moved %d times", b, n)
		}
	}
}

func TestAutomaticMovesHonourPinsAndDrains(t *testing.T) {
	s := simulate(3, 64)
	s.drained[2] = true
	s.plan.buckets[0].Pinned, s.plan.buckets[3].Pinned = true, true
	loads := s.run(10*time.Second, skew(3, 4, 5000))
	if s.moves[0]+s.moves[3] > 0 || !slices.Equal(loads, []float64{10_000, 10_000, 0}) {
		t.Errorf("moves %v, loads %v", s.moves, loads)
	}
}

func TestRebalanceNeedsNoHotWorker(t *testing.T) {
	s, load := simulate(2, 1024), func(b int) float64 { return float64(120 - 30*(b%2)) }
	s.run(5*time.Second, load)
	labtest.Must(t, s.Move(s.rebalance()))
	if loads := s.run(0, load); slices.Max(loads) > 1.03*slices.Min(loads) {
		t.Errorf("the loads are %v", loads)
	}
}

func TestOperatorsCommands(t *testing.T) {
	n := newNode(3, 64)
	b := NewBalancer(n, 3, nil)
	wantCounts := func(after string, want ...int) {
		t.Helper()
		var got []int
		for _, w := range b.Plan().Workers {
			got = append(got, w.Buckets)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("after %s the workers have %v buckets, want %v", after, got, want)
		}
	}
	refused := func(what string, err error) {
		t.Helper()
		if err == nil {
			t.Fatalf("%s was not refused", what)
		}
	}
	refused("a bucket out of range", b.Move(64, 0, false))
	refused("a worker out of range", b.Move(0, -1, false))
	labtest.Must(t, b.Move(0, 1, true))
	refused("moving a pinned bucket", b.Move(0, 2, false))

	moved, pinned, err := b.Drain(1)
	if moved != 21 || pinned != 1 || err != nil {
		t.Fatalf("Drain: %d moved, %d pinned, %v", moved, pinned, err)
	}
	wantCounts("a drain", 32, 1, 31)
	refused("a move to a drained worker", b.Move(2, 1, false))
	labtest.Must(t, b.Unpin(0))
	wantCounts("an unpin", 32, 0, 32)

	n.failure = errors.New("stuck")
	_, _, err = b.Drain(0)
	refused("a drain whose moves fail", err)
	n.failure = nil
	_, _, err = b.Drain(2)
	labtest.Must(t, err)
	_, _, err = b.Drain(0)
	refused("draining the last worker", err)

	for _, w := range []int{1, 2, 2} {
		_, err = b.Enable(w)
		labtest.Must(t, err)
	}
	wantCounts("enabling all", 21, 22, 21)
	for bucket := range 64 {
		labtest.Must(t, b.Move(bucket, 2, false))
	}
	_, err = b.Rebalance()
	labtest.Must(t, err)
	wantCounts("a rebalance", 21, 21, 22)
}
