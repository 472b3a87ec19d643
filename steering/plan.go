package steering

import (
	"cmp"
	"math"
	"slices"
	"time"

	"weir/internal/spec"
	"weir/internal/stats"
)

// The damping of automatic moves.
const (
	smoothing = time.Second // time constant of a bucket's rate
	loadFloor = 1000        // per second; no worker below it is hot
	// A worker is hot once it is hotAbove times the mean for hotFor, and is then
	// relieved down to settleAt times the mean.
	hotAbove = 1.25
	hotFor   = time.Second
	settleAt = 1.05
	minGain  = 0.05             // a batch lowers its busiest donor by this fraction, or is not made
	cooldown = 10 * time.Second // between automatic moves of one bucket
)

// plan decides which worker gets which bucket. It does no I/O and reads no clock.
type plan struct {
	buckets  []bucketState
	drained  []bool
	sampled  time.Time
	hotSince time.Time // zero: no worker is hot
}

type bucketState struct {
	stats.PlanBucket
	rests time.Time // no automatic move before this
}

// observe takes in the buckets' owners and counters.
func (p *plan) observe(now time.Time, buckets []stats.Bucket) {
	if len(p.buckets) != len(buckets) {
		p.buckets = make([]bucketState, len(buckets))
		p.sampled = now
	}
	elapsed := now.Sub(p.sampled).Seconds()
	// The weight shrinks with the interval, so a sample may come at any time.
	weight := 1 - math.Exp(-elapsed/smoothing.Seconds())
	for i, seen := range buckets {
		b := &p.buckets[i]
		if elapsed > 0 && seen.Load >= b.Load {
			b.Rate += weight * (float64(seen.Load-b.Load)/elapsed - b.Rate)
			if b.Rate < 0.01 {
				b.Rate = 0
			}
		}
		b.Bucket = seen
	}
	p.sampled = now
}

// moved records moves that were carried out.
func (p *plan) moved(now time.Time, moves []spec.Move) {
	for _, m := range moves {
		p.buckets[m.Bucket].Worker = m.To
		p.buckets[m.Bucket].rests = now.Add(cooldown)
	}
}

func (p *plan) workers() []stats.PlanWorker {
	workers := make([]stats.PlanWorker, len(p.drained))
	for w := range workers {
		workers[w].Drained = p.drained[w]
	}
	for _, b := range p.buckets {
		workers[b.Worker].Buckets++
		workers[b.Worker].Rate += b.Rate
	}
	return workers
}

// automatic returns the moves, often none, that the load calls for: at most a
// quarter of the buckets at a time.
func (p *plan) automatic(now time.Time) []spec.Move {
	d := p.draft()
	if top := d.workers[d.busiest(nil)].Rate; top < loadFloor || top < hotAbove*d.mean() {
		p.hotSince = time.Time{}
		return nil
	}
	if p.hotSince.IsZero() {
		p.hotSince = now
	}
	if now.Sub(p.hotSince) < hotFor {
		return nil
	}
	before := slices.Clone(d.workers)
	d.level(settleAt, max(1, len(p.buckets)/4), func(b *bucketState) bool { return !now.Before(b.rests) })
	for w, was := range before {
		if was.Rate >= max(loadFloor, hotAbove*d.mean()) && d.workers[w].Rate <= was.Rate*(1-minGain) {
			return d.batch
		}
	}
	return nil
}

// rebalance returns the moves that even out load and, with the buckets that
// carry next to none, the number of buckets.
func (p *plan) rebalance() []spec.Move {
	d := p.draft()
	d.evacuate()
	if d.workers[d.busiest(nil)].Rate < loadFloor {
		d.evenCounts(math.Inf(1))
		return d.batch
	}
	d.level(1.01, len(p.buckets), func(*bucketState) bool { return true })
	d.evenCounts(0.01 * d.mean() / float64(len(p.buckets)))
	return d.batch
}

// evacuate returns the moves that take unpinned buckets off drained workers.
func (p *plan) evacuate() []spec.Move {
	d := p.draft()
	d.evacuate()
	return d.batch
}

// refill returns the moves that give worker its share of the buckets, taken
// evenly from the busy and the quiet ones of the workers that have most.
func (p *plan) refill(worker int) []spec.Move {
	d := p.draft()
	for {
		from := d.best(func(w int) bool { return w != worker && len(d.movable[w]) > 0 }, func(a, b stats.PlanWorker) int { return b.Buckets - a.Buckets })
		if from < 0 || d.workers[from].Buckets <= d.workers[worker].Buckets+1 {
			return d.batch
		}
		// The bucket whose rate is nearest to an even part of what is missing.
		missing := max(1, len(p.buckets)/d.enabled()-d.workers[worker].Buckets)
		i := d.search(from, (d.mean()-d.workers[worker].Rate)/float64(missing))
		d.move(from, min(i, len(d.movable[from])-1), worker)
	}
}

// A draft is a plan with moves tried out on it. No bucket moves twice.
type draft struct {
	*plan
	workers []stats.PlanWorker
	movable [][]int // each worker's unpinned buckets, by rising rate
	batch   []spec.Move
}

func (p *plan) draft() *draft {
	d := &draft{plan: p, workers: p.workers(), movable: make([][]int, len(p.drained))}
	for i, b := range p.buckets {
		if !b.Pinned {
			d.movable[b.Worker] = append(d.movable[b.Worker], i)
		}
	}
	for _, list := range d.movable {
		slices.SortStableFunc(list, func(a, b int) int { return cmp.Compare(p.buckets[a].Rate, p.buckets[b].Rate) })
	}
	return d
}

// move moves the i'th movable bucket of one worker to another.
func (d *draft) move(from, i, to int) {
	bucket := d.movable[from][i]
	d.movable[from] = slices.Delete(d.movable[from], i, i+1)
	d.workers[from].Buckets--
	d.workers[from].Rate -= d.buckets[bucket].Rate
	d.workers[to].Buckets++
	d.workers[to].Rate += d.buckets[bucket].Rate
	d.batch = append(d.batch, spec.Move{Bucket: bucket, To: to})
}

// search counts the movable buckets of worker whose rate is below rate.
func (d *draft) search(worker int, rate float64) int {
	i, _ := slices.BinarySearchFunc(d.movable[worker], rate, func(b int, rate float64) int { return cmp.Compare(d.buckets[b].Rate, rate) })
	return i
}

func (p *plan) enabled() (n int) {
	for _, drained := range p.drained {
		if !drained {
			n++
		}
	}
	return n
}

func (d *draft) mean() (sum float64) {
	for _, w := range d.workers {
		if !w.Drained {
			sum += w.Rate
		}
	}
	return sum / float64(d.enabled())
}

// best returns the enabled worker that sorts first among those that ok, if
// given, accepts, or -1.
func (d *draft) best(ok func(worker int) bool, order func(a, b stats.PlanWorker) int) int {
	best := -1
	for i, w := range d.workers {
		if !w.Drained && (ok == nil || ok(i)) && (best < 0 || order(w, d.workers[best]) < 0) {
			best = i
		}
	}
	return best
}

func (d *draft) busiest(ok func(worker int) bool) int {
	return d.best(ok, func(a, b stats.PlanWorker) int { return cmp.Compare(b.Rate, a.Rate) })
}

func (d *draft) idlest() int {
	return d.best(nil, func(a, b stats.PlanWorker) int { return cmp.Or(cmp.Compare(a.Rate, b.Rate), a.Buckets-b.Buckets) })
}

func (d *draft) emptiest() int {
	return d.best(nil, func(a, b stats.PlanWorker) int { return a.Buckets - b.Buckets })
}

// level moves up to limit buckets from workers above target times the mean to
// the idlest. A bucket moves only if its rate is at most half the gap between
// the two, or failing that, if it clearly lowers the higher of them: one huge
// flow stays where it is and its neighbours leave.
func (d *draft) level(target float64, limit int, may func(*bucketState) bool) {
	for w, list := range d.movable {
		d.movable[w] = slices.DeleteFunc(list, func(b int) bool { return !may(&d.buckets[b]) })
	}
	stuck := make([]bool, len(d.workers))
	for goal := target * d.mean(); len(d.batch) < limit; {
		from, to := d.busiest(func(w int) bool { return !stuck[w] }), d.idlest()
		if from < 0 || d.workers[from].Rate <= goal {
			return
		}
		list, top := d.movable[from], d.workers[from].Rate
		gap := top - d.workers[to].Rate
		switch i := d.search(from, gap/2); {
		case i < len(list) && d.buckets[list[i]].Rate <= gap-minGain*top &&
			(i == 0 || gap-d.buckets[list[i]].Rate > d.buckets[list[i-1]].Rate):
			d.move(from, i, to)
		case i > 0 && d.buckets[list[i-1]].Rate > top/1e5:
			d.move(from, i-1, to)
		default:
			stuck[from] = true
		}
	}
}

// evenCounts evens out the number of buckets, with those no busier than quiet.
func (d *draft) evenCounts(quiet float64) {
	for {
		from := d.best(func(w int) bool { return len(d.movable[w]) > 0 && d.buckets[d.movable[w][0]].Rate <= quiet },
			func(a, b stats.PlanWorker) int { return b.Buckets - a.Buckets })
		to := d.emptiest()
		if from < 0 || d.workers[from].Buckets <= d.workers[to].Buckets+1 {
			return
		}
		d.move(from, 0, to)
	}
}

// evacuate deals out the drained workers' buckets, the busiest first.
func (d *draft) evacuate() {
	for from, w := range d.workers {
		for i := len(d.movable[from]) - 1; w.Drained && i >= 0; i-- {
			to := d.emptiest()
			if d.buckets[d.movable[from][i]].Rate >= 1 {
				to = d.idlest()
			}
			d.move(from, i, to)
		}
	}
}
