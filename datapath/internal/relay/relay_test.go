package relay

import (
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/spec"
)

var hello = []byte("hello")

func TestFlowsAreSmall(t *testing.T) {
	if size := unsafe.Sizeof(flow{}); size > 176 {
		t.Errorf("a flow has %d bytes", size)
	}
}

func TestPacketsAllocateNothing(t *testing.T) {
	for protocol, d := range map[spec.Protocol][]byte{
		spec.UDP: hello, spec.DNS: query(1), spec.QUIC: longHeader("client", "server"), spec.WireGuard: wgResponse("AAAA"), spec.IPsec: ike("respond!"),
	} {
		r := newRig(t, protocol, 500)
		r.service.Proxy, r.service.Filter.Limit = spec.ProxyEvery, spec.RateLimit{Packets: 1e6, Flows: 1e6, Burst: time.Second}
		r.apply()
		c, short := r.caller(1, 1), shortHeader("second")
		if n := testing.AllocsPerRun(100, func() { c.send(d).send(short).hear(d) }); n != 0 {
			t.Errorf("%s: %v allocations", protocol, n)
		}
	}
}

func TestFlowsLeaveADeadBackendForGood(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	busy, silent := r.caller(1, 1).send(hello), r.caller(1, 2).send(hello)
	inKernel := busy.prove(hello)
	r.service.Backends[0].Down = true
	if r.apply() {
		t.Error("a change of health visited the flows")
	}
	if r.table.Backends[inKernel.Slot].Generation == inKernel.Generation {
		t.Error("the kernel goes on forwarding")
	}
	busy.send(hello).wantOn(1, "while it is down")
	r.service.Backends[0].Down = false
	r.apply()
	busy.send(hello).wantOn(1, "once it is back")
	silent.send(hello).wantOn(0, "after sleeping through it")
	if len(r.kernel.flows) != 0 {
		t.Error("the old flow is still in the kernel")
	}
}

func TestAllBackendsDown(t *testing.T) {
	for failOpen, dropped := range map[bool]uint64{false: 2, true: 0} {
		r := newRig(t, spec.UDP, 9)
		c := r.caller(1, 1).send(hello)
		before := *c.flow()
		r.service.FailOpen = failOpen
		for i := range r.service.Backends {
			r.service.Backends[i].Down = true
		}
		r.apply()
		c.send(hello)
		r.caller(1, 2).send(hello)
		if r.drops[drop.NoBackend] != dropped || c.flow().replyKey != before.replyKey {
			t.Errorf("fail open %v: drops are %v, and the flow is %+v", failOpen, r.drops.Named(), c.flow())
		}
	}
}

func TestEvictionIsPaced(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	for port := range 400 {
		r.caller(1, port).send(hello)
	}
	r.service.Backends[0].Closed = true
	r.apply()
	r.caller(2, 1).send(hello).wantOn(1, "a new client")
	r.pass(5 * time.Second)
	r.service.Backends[0].Evict = 10 * time.Second
	for left := 400; left >= 0; left -= 80 {
		r.apply() // which does not start it again
		if got := r.Backends[0].Flows; got < left-40 || got > left+40 || left%400 == 0 && got != left {
			t.Errorf("%d flows are left, want about %d", got, left)
		}
		r.pass(2 * time.Second)
	}
}

func TestPinsMoveFlows(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	pinned, nested, other := r.caller(1, 1).send(hello), r.caller(2, 1).send(hello), r.caller(9, 1).send(hello)
	r.service.Pins = []spec.Pin{
		{Clients: netip.MustParsePrefix("127.1.0.0/29"), Backend: r.service.Backends[1].Address},
		{Clients: netip.MustParsePrefix("127.1.0.2/32"), Backend: r.service.Backends[2].Address},
	}
	r.service.Backends[1].Closed = true
	r.apply()
	pinned.send(hello).wantOn(1, "pinned")
	nested.send(hello).wantOn(2, "pinned by a longer prefix")
	other.wantOn(0, "not pinned")
	r.service.Backends[1].Down = true
	r.apply()
	pinned.send(hello).wantOn(0, "pinned to a dead backend")
}

func TestOffloadedFlows(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	c := r.caller(1, 1).send(hello)
	r.kernel.answer = spec.OffloadFull
	c.prove(hello)
	r.kernel.answer = spec.Offloaded
	if c.send(hello); len(r.kernel.flows) != 0 {
		t.Error("it was offered again at once")
	}
	in := c.prove(hello)
	for range 100 { // longer than the idle timeout
		in.counts.UpPackets++
		r.pass(time.Second)
	}
	if f := r.list()[0]; !f.Offloaded || f.Up.Packets != 118 || r.Backends[0].Up != f.Up {
		t.Errorf("the flow is %+v, and its backend %+v", f, r.Backends[0])
	}
	in.counts.Revoked = true
	if r.pass(time.Second); len(r.kernel.flows) != 0 || c.prove(hello) == nil {
		t.Error("a revoked flow must be removed, and may then return")
	}
	if r.pass(time.Minute); len(r.kernel.flows) != 0 || c.flow() != nil {
		t.Error("an idle flow is left")
	}

	r.service.Proxy = spec.ProxyFirst
	if r.apply(); c.send(hello).prove(hello) != nil || newRig(t, spec.DNS, 53).caller(1, 1).send(hello).prove(hello) != nil {
		t.Error("a PROXY or DNS flow is offloaded")
	}
}

func TestInstallsArePaced(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	for round := range provenPackets + 1 {
		for port := range 200 {
			r.caller(1, port).send(hello)
		}
		if round == 0 {
			r.pass(provenAge)
		}
	}
	if got := len(r.kernel.flows); got != offloadBudget/installCost {
		t.Errorf("%d flows were installed at one instant", got)
	}
}

func TestOnlySilentUnansweredFlowsGiveWay(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	answered, oneWay, silent := r.caller(1, 1).send(hello).hear(hello), r.caller(1, 2).send(hello), r.caller(1, 3).send(hello)
	r.pass(10 * time.Second)
	silent.wantOn(0, "with room to spare")
	for port := range 2000 {
		r.caller(2, port).send(hello)
	}
	for range restTime / time.Second {
		oneWay.send(hello)
		r.pass(time.Second)
	}
	answered.wantOn(0, "answered")
	oneWay.wantOn(0, "still sending")
	r.caller(3, 1).send(hello).wantOn(0, "a newcomer")
	if r.bucket.flows.used != 3 || r.drops[drop.FlowTableFull] != 1003 {
		t.Errorf("%d flows are left, with drops %v", r.bucket.flows.used, r.drops.Named())
	}
}

func TestFilters(t *testing.T) {
	r := newRig(t, spec.UDP, 9)
	prefixes := func(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }
	denied, blocked := r.caller(5, 1).send(hello), r.caller(6, 1).send(hello)
	r.service.Filter = spec.Filter{
		Allow: prefixes("127.1.0.0/28"), Deny: prefixes("127.1.0.5/32"), Exempt: prefixes("127.1.0.4/30"),
		Limit: spec.RateLimit{Packets: 100, Flows: 5, Burst: time.Second, Bits4: 32},
	}
	r.apply()
	r.Blocks = inet.NewPrefixes(map[netip.Prefix]bool{prefixes("127.1.0.6/32")[0]: true})
	r.KillBlocked(&r.bucket)
	denied.send(hello).wantOn(-1, "denied")
	blocked.send(hello).wantOn(-1, "blocked")
	r.caller(99, 1).send(hello).wantOn(-1, "not allowed")
	for i := range 150 {
		r.caller(1, 1).send(hello)
		r.caller(2, i%20).send(hello)
		r.caller(4, i).send(hello)
	}
	r.pass(100 * time.Millisecond)
	for range 20 {
		r.caller(1, 1).send(hello)
	}
	if got := r.caller(1, 1).flow().up.Packets; got != 110 || r.bucket.Live != 1+5+150 || r.drops[drop.Denied] != 2 || r.drops[drop.Blocked] != 1 {
		t.Errorf("%d packets and %d flows got in, with drops %v", got, r.bucket.Live, r.drops.Named())
	}
}
