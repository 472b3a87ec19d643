package daemon

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

// The limits of a sample, which keep its cost the same on a node of any size.
const (
	sampleBuckets = 256
	sampleTalkers = 16_384
	sampleTime    = 250 * time.Millisecond
	topTalkers    = 16 // with the workers, and as many offloaded
)

func (d *daemon) Talkers(first []int) (api.Talkers, error) {
	for _, id := range first {
		if err := d.checkBucket(id); err != nil {
			return api.Talkers{}, err
		}
	}
	plan := d.balancer.Plan().Buckets
	buckets := chooseBuckets(plan, first)
	start, before := time.Now(), map[stats.TalkerID]stats.Traffic{}
	for _, t := range d.node.Talkers(buckets) {
		before[t.TalkerID] = t.Traffic
	}
	time.Sleep(sampleTime)
	elapsed, after := time.Since(start).Seconds(), d.node.Talkers(buckets)

	result := api.Talkers{Talkers: []api.Talker{}, Sampled: len(after)}
	for _, b := range plan {
		result.Total += b.Flows + b.Peers
	}
	worked := map[int]uint64{} // packets, by bucket
	for i := range after {
		t := &after[i]
		if old := before[t.TalkerID]; old.Packets <= t.Packets && old.Bytes <= t.Bytes { // or else it began again
			t.Packets, t.Bytes = t.Packets-old.Packets, t.Bytes-old.Bytes
		}
		if !t.Offloaded {
			worked[t.Bucket] += t.Packets
		}
	}
	after = slices.DeleteFunc(after, func(t stats.Talker) bool { return t.Packets == 0 })
	slices.SortFunc(after, func(a, b stats.Talker) int { return cmp.Compare(b.Packets, a.Packets) })
	listed := map[bool]int{}
	for _, t := range after {
		if listed[t.Offloaded]++; listed[t.Offloaded] > topTalkers {
			continue
		}
		talker := d.nameTalker(&t)
		talker.PacketsPerSecond, talker.BytesPerSecond = rate(float64(t.Packets)/elapsed), rate(float64(t.Bytes)/elapsed)
		if !t.Offloaded {
			talker.LoadPerSecond = rate(plan[t.Bucket].Rate * float64(t.Packets) / float64(worked[t.Bucket]))
		}
		result.Talkers = append(result.Talkers, talker)
	}
	return result, nil
}

// chooseBuckets takes first, and then the hottest and a random bucket by turns:
// offloaded flows are no load, so only chance finds them.
func chooseBuckets(plan []stats.PlanBucket, first []int) (chosen []int) {
	random := rand.Perm(len(plan)) //nolint:gosec // a sample, not a secret
	hottest := slices.Clone(random)
	slices.SortFunc(hottest, func(a, b int) int { return cmp.Compare(plan[b].Rate, plan[a].Rate) })
	room, taken := sampleTalkers, map[int]bool{}
	take := func(id int) {
		if size := plan[id].Flows + plan[id].Peers; size > 0 && size <= room && len(chosen) < sampleBuckets && !taken[id] {
			chosen, room, taken[id] = append(chosen, id), room-size, true
		}
	}
	take(hottest[0])
	for _, id := range first {
		if room > sampleTalkers/2 {
			take(id)
		}
	}
	for i := range plan {
		take(hottest[i])
		take(random[i])
	}
	return chosen
}

func (d *daemon) nameTalker(t *stats.Talker) api.Talker {
	talker := api.Talker{Client: t.Endpoint, Bucket: t.Bucket, Worker: t.Worker, Offloaded: t.Offloaded}
	if t.Peer == (spec.Key{}) {
		talker.Service = t.Name
		return talker
	}
	talker.Tunnel, talker.PublicKey = t.Name, wgconf.FormatKey(t.Peer)
	if peers, err := d.Peers(api.PeerSelector{Tunnel: t.Name, Peer: talker.PublicKey}); err == nil {
		for p := range peers {
			talker.Name = p.Name
		}
	}
	return talker
}
