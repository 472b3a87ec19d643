package e2e

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
)

// load runs flows in the background. finish ends them; nothing may have gone wrong.
func (r *rig) load(flows ...*numbered.Flow) (finish func()) {
	stop := numbered.Start(r.t.Context(), flows...)
	r.t.Cleanup(func() { stop() })
	return func() {
		r.t.Helper()
		report := stop()
		r.t.Logf("%d numbered datagrams", report.Sent)
		r.must(report.Err())
	}
}

func (r *rig) buckets() []node.Bucket {
	r.t.Helper()
	return ask[[]node.Bucket](r, "bucket", "list")
}

// busyBuckets are those with a flow or a peer.
func (r *rig) busyBuckets() []node.Bucket {
	r.t.Helper()
	return slices.DeleteFunc(r.buckets(), func(b node.Bucket) bool { return b.Flows+b.Peers == 0 })
}

// shuffle moves the busy buckets in turn, each time to the next worker.
func (r *rig) shuffle(moves int) {
	r.t.Helper()
	before, busy := r.status(), r.busyBuckets()
	for i := range moves {
		b := &busy[i%len(busy)]
		b.Worker = (b.Worker + 1) % len(before.Workers)
		r.must(r.weir.Move(b.ID, b.Worker))
	}
	if got := r.busyBuckets(); !slices.Equal(got, busy) {
		r.t.Errorf("after the moves the buckets are %v, want %v", got, busy)
	}
	if got := r.status().BucketMoves - before.BucketMoves; got != moves {
		r.t.Errorf("%d moves were counted, want %d", got, moves)
	}
}

// The flows also check that the backend keeps seeing one source address and port.
func TestMovesLoseAndReorderNothing(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		r.settings["workers"] = "3" // so that a move has a bystander
		r.settings["buckets"] = "16"
		r.start(r.echoService(v4), r.echoService(v6))
		finish := r.load(slices.Concat(
			r.open(8, vip(v4, echoPort), small),
			r.open(8, vip(v6, echoPort), small),
			r.open(2, vip(v4, echoPort), numbered.Shape{Size: 1200, Window: 16, Train: 8}))...)
		if r.mode == tuned {
			r.shuffle(1000)
		} else {
			r.shuffle(100)
		}
		// A drain moves many buckets at once.
		for worker := 0; r.status().BucketMoves < 300 || worker < 3; worker++ {
			r.cli("worker", "drain", strconv.Itoa(worker%3))
			r.cli("worker", "enable", strconv.Itoa(worker%3))
		}
		finish()
		r.wantDrops(nil)
	})
}

func TestFlowsSpreadAndAreCounted(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4))
		flows := r.open(100, vip(v4, echoPort), small)
		r.exchange(10, flows...)
		listed := r.flows()
		if len(listed) != len(flows) {
			t.Fatalf("%d flows are listed, want %d", len(listed), len(flows))
		}
		for _, f := range flows {
			got := listed[slices.IndexFunc(listed, func(l node.Flow) bool { return l.Client == f.Client() })]
			want := node.Traffic{Packets: f.Answered(), Bytes: f.Answered() * f.Size}
			if got.Up != want || got.Down != want || got.Backend != f.Path.To || got.Upstream.Port() != f.Path.From.Port() {
				t.Fatalf("listed as %+v, want %v each way by %v", got, want, f.Path)
			}
		}
		for _, w := range r.status().Workers {
			if w.Flows < 20 {
				t.Errorf("worker %d has %d of 100 flows", w.ID, w.Flows)
			}
		}
		for _, b := range ask[[]node.Backend](r, "backend", "list") {
			if b.Flows < 8 {
				t.Errorf("backend %s has %d of 100 flows", b.Address, b.Flows)
			}
		}
		r.wantSteered()
	})
}

func TestPinnedFlowStaysOnItsWorker(t *testing.T) {
	each(t, []mode{tuned, plain}, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4))
		flow := r.open(1, vip(v4, echoPort), small)[0]
		client, other := flow.Client().String(), 1-r.flows()[0].Worker
		r.cli("flow", "pin", client, "--worker", strconv.Itoa(other))
		r.cli("worker", "drain", strconv.Itoa(other))
		r.exchange(10, flow)
		if got := r.flows()[0].Worker; got != other {
			t.Errorf("the pinned flow is on worker %d, want %d", got, other)
		}
		r.cli("flow", "unpin", client)
		r.cli("worker", "drain", strconv.Itoa(other))
		r.exchange(10, flow)
		if got := r.flows()[0].Worker; got == other {
			t.Errorf("the unpinned flow is still on drained worker %d", got)
		}
		r.wantSteered()
	})
}

// skew puts every busy bucket on worker 0, pins one, and runs the flows until
// the node has spread them by itself.
func (r *rig) skew(flows []*numbered.Flow) {
	r.t.Helper()
	busy := r.busyBuckets()
	for _, b := range busy {
		r.must(r.weir.Move(b.ID, 0))
	}
	r.cli("bucket", "move", strconv.Itoa(busy[0].ID), "--to", "0", "--pin")

	finish, began := r.load(flows...), time.Now()
	r.eventually("the load to even out", func() bool {
		time.Sleep(200 * time.Millisecond)
		w := r.status().Workers
		return w[1].Load > 0 && min(w[0].Load, w[1].Load) > (w[0].Load+w[1].Load)/3
	})
	if took := time.Since(began); took > 10*time.Second {
		r.t.Errorf("the load evened out after %v, want at most 10s", took)
	}
	finish()
	if b := r.buckets()[busy[0].ID]; b.Worker != 0 || !b.Pinned {
		r.t.Errorf("the pinned bucket is now %+v", b)
	}
}

func TestSkewedLoadEvensOut(t *testing.T) {
	each(t, []mode{tuned, plain}, func(_ *testing.T, r *rig) {
		r.settings["rebalance"] = "true"
		r.start(r.echoService(v4))
		r.skew(r.open(32, vip(v4, echoPort), small))
	})
}
