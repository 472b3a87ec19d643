// Package journal is a worker's memory of what befell single clients: their
// drops, their ended flows and, during a trace, every decision. It has a fixed
// size, and a packet that is simply forwarded costs it one test of Tracing.
package journal

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"time"

	"weir/internal/clock"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

const (
	dropSets, dropWays = 1024, 4
	keptFlows          = 4096
	// Answered DNS queries end by the million, so they have a ring of their own.
	keptAnswers = 256
	// Each drop after the first keeps a client's entry for this much longer,
	// up to maxTenure, so that a flood of one-packet sources cannot push it out.
	tenure, maxTenure = time.Second, time.Minute
)

// Journal belongs to one worker. A nil *Journal keeps nothing.
type Journal struct {
	tap    *Tap
	worker int
	now    *clock.Instant
	seed   uint64

	drops          *[dropSets][dropWays]dropEntry
	flows, answers ring
}

// New makes the journal of a worker, whose time is at now.
func New(worker int, now *clock.Instant) *Journal {
	return &Journal{
		worker: worker, now: now, seed: rand.Uint64(), //nolint:gosec // the runtime seeds ChaCha8 from the system
		drops: new([dropSets][dropWays]dropEntry),
		flows: ring{all: make([]Ended, keptFlows)}, answers: ring{all: make([]Ended, keptAnswers)},
	}
}

type dropEntry struct {
	client  inet.IP
	port    uint16
	reason  drop.Reason
	packets uint64
	last    clock.Instant
}

func (e *dropEntry) worth() clock.Instant {
	return e.last + time.Duration(min(e.packets, uint64(maxTenure/tenure)))*tenure
}

// Drop remembers that packets from or for a client were dropped.
func (j *Journal) Drop(client *inet.Addr, why drop.Reason, packets int) {
	if j == nil {
		return
	}
	const odd = 0x9e3779b97f4a7c15
	le, h := binary.LittleEndian, j.seed
	for _, word := range [...]uint64{le.Uint64(client.IP[:]), le.Uint64(client.IP[8:]), uint64(client.Port)<<8 | uint64(why)} {
		h = (h ^ word) * odd
		h ^= h >> 32
	}
	set := &j.drops[h%dropSets]
	least := &set[0]
	for i := range set {
		e := &set[i]
		if e.client == client.IP && e.port == client.Port && e.reason == why {
			e.packets, e.last = e.packets+uint64(packets), *j.now
			return
		}
		if e.worth() < least.worth() {
			least = e
		}
	}
	*least = dropEntry{client.IP, client.Port, why, uint64(packets), *j.now}
}

// Ended is a flow that has ended.
type Ended struct {
	Service                 string
	Client, Listen, Backend inet.Addr
	Up, Down                stats.Traffic
	Started, At             clock.Instant
	Bucket                  uint16
	Choice                  stats.Choice
	Cause                   stats.Ending
}

type ring struct {
	all  []Ended // a power of two
	next int
}

// End remembers a flow in place of the oldest.
func (j *Journal) End(e *Ended) {
	if j == nil {
		return
	}
	r := &j.flows
	if e.Cause == stats.EndAnswered {
		r = &j.answers
	}
	r.all[r.next] = *e
	r.next = (r.next + 1) & (len(r.all) - 1)
}

// Recall adds what is remembered of the selected clients to h.
func (j *Journal) Recall(filter *stats.FlowFilter, h *stats.History) {
	for i := range dropSets * dropWays {
		e := &j.drops[i/dropWays][i%dropWays]
		if client := netip.AddrPortFrom(e.client.Netip(), e.port); e.packets > 0 && filter.Matches(client) {
			h.Drops = append(h.Drops, stats.ClientDrops{Client: client, Reason: e.reason, Packets: e.packets, Idle: *j.now - e.last})
		}
	}
	for _, all := range [][]Ended{j.flows.all, j.answers.all} {
		for i := range all {
			if e := &all[i]; e.At != 0 && filter.Matches(e.Client.Netip()) {
				h.Ended = append(h.Ended, stats.EndedFlow{Cause: e.Cause, Flow: stats.Flow{
					Service: e.Service, Client: e.Client.Netip(), Listen: e.Listen.Netip(), Backend: e.Backend.Netip(),
					Bucket: int(e.Bucket), Worker: j.worker, Age: e.At - e.Started, Idle: *j.now - e.At,
					Up: e.Up, Down: e.Down, Choice: e.Choice,
				}})
			}
		}
	}
}
