package relay

import (
	"time"

	"weir/internal/clock"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Offloader has the kernel forward flows.
type Offloader interface {
	Install(f *spec.Offload) (spec.OffloadHandle, spec.OffloadResult)
	Counts(h spec.OffloadHandle) spec.OffloadCounts
	SetGuards(h spec.OffloadHandle, up, down *spec.Guard)
	Remove(h spec.OffloadHandle) spec.OffloadCounts
}

const (
	// A flow is long-lived once it has lasted provenAge and carried provenPackets.
	provenAge     = time.Second
	provenPackets = 8
	// A flow that the kernel refused is offered again after one of these.
	retryFull  = time.Second
	retryUnfit = 5 * time.Second
	// offloadIdle is how long a silent flow keeps its room in the kernel.
	offloadIdle = 30 * time.Second

	// In each window a worker may install 64 flows, or take back 256 that can
	// wait: about a millisecond of system calls.
	offloadWindow = 8 * time.Millisecond
	offloadBudget = 256
	installCost   = 4
)

// offloaded is a flow that the kernel forwards.
type offloaded struct {
	id       uint32
	handle   spec.OffloadHandle
	up, down stats.Traffic // of the kernel's totals, what the flow's include
}

// offloading is a Relay's state for offload.
type offloading struct {
	request   spec.Offload // here, so that it is not allocated
	budget    int
	windowEnd clock.Instant
}

func (r *Relay) spend(cost int) bool {
	if *r.Now >= r.windowEnd {
		r.budget, r.windowEnd = offloadBudget, *r.Now+offloadWindow
	}
	r.budget -= cost
	return r.budget >= 0
}

// offer hands the kernel a flow whose time has come, if it is fit. last is the
// client's latest datagram, if that is at hand.
func (r *Relay) offer(b *Bucket, id uint32, last []byte) {
	f, now := b.flows.at(id), *r.Now
	backend := &r.table.Backends[f.slot]
	s := backend.Service
	switch {
	case r.Offloader == nil || f.slot >= spec.BackendSlots || f.client.IP.Is4() != f.backend.IP.Is4():
		f.offerAt = clock.Never
		return
	case s.protocol == dns || s.want.Proxy != spec.ProxyOff || backend.down:
		f.offerAt = now + retryUnfit
		return
	case f.up.Packets+f.down.Packets < provenPackets || !r.spend(installCost):
		return
	}
	r.request = spec.Offload{
		Client: f.client, Listen: inet.Addr{IP: f.local, Port: f.port},
		Upstream: inet.Addr{IP: f.source, Port: b.upstreams[f.upstream].port}, Backend: f.backend,
		Slot: uint16(f.slot), Generation: backend.Generation, Answered: f.answered(),
	}
	r.request.Up, r.request.Down = s.guards(f, last)
	switch handle, result := r.Offloader.Install(&r.request); result {
	case spec.Offloaded:
		b.offloads = append(b.offloads, offloaded{id: id, handle: handle})
		f.offload, f.offerAt = uint32(len(b.offloads)), clock.Never
		if r.Journal.Tracing() {
			r.trace(f, nil, &stats.Event{Action: stats.Offloaded})
		}
	case spec.OffloadFull:
		f.offerAt = now + retryFull
	case spec.OffloadUnfit:
		f.offerAt = now + retryUnfit
	}
}

// credit adds what the kernel has forwarded since it was last asked.
func (r *Relay) credit(b *Bucket, o *offloaded, c spec.OffloadCounts) {
	f := b.flows.at(o.id)
	up := stats.Traffic{Packets: c.UpPackets - o.up.Packets, Bytes: c.UpBytes - o.up.Bytes}
	down := stats.Traffic{Packets: c.DownPackets - o.down.Packets, Bytes: c.DownBytes - o.down.Bytes}
	o.up.Add(up)
	o.down.Add(down)
	f.up.Add(up)
	f.down.Add(down)
	r.Backends[f.slot].Up.Add(up)
	r.Backends[f.slot].Down.Add(down)
	if up.Packets+down.Packets > 0 {
		f.seen = max(f.seen, *r.Now-c.Idle)
	}
}

// takeBack removes a flow from the kernel.
func (r *Relay) takeBack(b *Bucket, f *flow) {
	o, last := &b.offloads[f.offload-1], len(b.offloads)-1
	r.credit(b, o, r.Offloader.Remove(o.handle))
	*o = b.offloads[last]
	b.flows.at(o.id).offload = f.offload
	b.offloads = b.offloads[:last]
	f.offload, f.offerAt = 0, *r.Now+retryFull
	if r.Journal.Tracing() {
		r.trace(f, nil, &stats.Event{Action: stats.Recalled})
	}
}

// Collect brings the bucket's offloaded flows up to date, and takes back those
// that the kernel no longer forwards.
func (r *Relay) Collect(b *Bucket) {
	for i := len(b.offloads) - 1; i >= 0; i-- {
		o := &b.offloads[i]
		f, counts := b.flows.at(o.id), r.Offloader.Counts(o.handle)
		r.credit(b, o, counts)
		if s := r.table.Backends[f.slot].Service; s != nil && counts.Idle < renewEvery {
			r.renew(s, f)
		}
		if (counts.Revoked || *r.Now-f.seen > offloadIdle) && r.spend(1) {
			r.takeBack(b, f)
		}
	}
}
