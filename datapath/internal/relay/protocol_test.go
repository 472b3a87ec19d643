package relay

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"weir/datapath/internal/engine"
	"weir/internal/inet"
	"weir/internal/spec"
	"weir/internal/stats"
)

func padded(head string, size int) []byte {
	return append([]byte(head), make([]byte, size-len(head))...)
}

func wgResponse(sender string) []byte { return padded("\x02\x00\x00\x00"+sender, 92) }
func wgData(receiver string) []byte   { return padded("\x04\x00\x00\x00"+receiver, 32) }
func shortHeader(to string) []byte    { return padded("\x40"+to, 50) }
func ike(responder string) []byte     { return padded("initiate"+responder, 28) }
func query(id byte) []byte            { return []byte{0, id, 11: 0} }
func answer(id byte) []byte           { return []byte{0, id, 0x80, 11: 0} }

func longHeader(to, from string) []byte {
	return padded(fmt.Sprintf("\xc0\x00\x00\x00\x01%c%s%c%s", len(to), to, len(from), from), 100)
}

func TestWireGuardFollowsOnlyTheBackendsIndex(t *testing.T) {
	r := newRig(t, spec.WireGuard, 51820)
	r.service.IdleTimeout = time.Hour
	home := r.caller(1, 1).send(wgResponse("mine")).hear(wgResponse("AAAA"))
	before := home.flow().replyKey
	r.prefer, r.service.Backends[0].Closed = 1, true
	r.apply()
	r.caller(9, 1).send(hello).hear(wgResponse("AAAA")) // another backend draws the same index
	if away := r.caller(2, 1).send(wgData("AAAA")).wantOn(0, "after roaming"); away.flow().replyKey == before || home.flow().replyKey != before {
		t.Error("the new address shares the old flow, or has changed it")
	}
	r.caller(2, 2).send(wgData("mine")).wantOn(1, "with an index that a client announced")
	r.caller(2, 2).send(wgData("AAAA")).wantOn(1, "on a flow that exists")
	if in := home.prove(wgData("AAAA")); forwards(in.Down, wgResponse("BBBB")) || !forwards(in.Down, wgData("mine")) || !forwards(in.Up, wgData("AAAA")) {
		t.Errorf("the guards are %+v", in)
	}
	r.pass(180 * time.Second)
	r.caller(3, 1).send(wgData("AAAA")).wantOn(0, "as the key expires")
	r.pass(time.Minute)
	r.caller(3, 2).send(wgData("AAAA")).wantOn(1, "after that")
}

func TestQUICLearnsConnectionIDs(t *testing.T) {
	r := newRig(t, spec.QUIC, 443)
	home := r.caller(1, 1).send(longHeader("12345678", "")).hear(longHeader("", "first"))
	r.prefer = 1
	r.caller(1, 2).send(shortHeader("first")).wantOn(0, "with the handshake's ID")
	in := home.prove(shortHeader("first"))
	if !forwards(in.Up, shortHeader("first")) || forwards(in.Up, shortHeader("other")) || forwards(in.Down, longHeader("", "again")) {
		t.Errorf("the guards are %+v", in)
	}
	for i := range 5000 { // more than the table holds
		home.send(shortHeader(fmt.Sprintf("%05d", i)))
	}
	if !forwards(in.Up, shortHeader("04999")) {
		t.Errorf("the guard is %+v", in.Up)
	}
	thief := r.caller(6, 6).send(longHeader("12345678", "")).hear(longHeader("", "thief"))
	for i := range 2 * keptCIDs {
		thief.send(shortHeader("04999")).send(shortHeader(fmt.Sprintf("x%04d", i)))
	}
	for range 300 { // all in the kernel
		in.counts.UpPackets++
		r.pass(time.Second)
	}
	r.caller(1, 3).send(shortHeader("04999")).wantOn(0, "with the latest ID").hear(shortHeader("")).send(shortHeader("later"))
	r.caller(1, 4).send(shortHeader("later")).wantOn(0, "after a second rebinding")
	r.caller(1, 5).send(shortHeader("04998")).wantOn(1, "with a retired ID")
}

func TestQUICLBNeedsNoState(t *testing.T) {
	r := newRig(t, spec.QUIC, 443)
	r.service.QUICLB = []spec.QUICLB{{ServerIDLength: 2, NonceLength: 4}}
	r.service.Backends[2].ServerID = "id"
	r.apply()
	r.caller(1, 1).send(longHeader("\x06idnonc", "")).wantOn(2, "a long header")
	r.caller(1, 2).send(shortHeader("\x06nononc")).wantOn(0, "no such server")
	r.service.Backends[2].Closed = true
	r.apply()
	r.caller(1, 3).send(shortHeader("\x06idnonc")).wantOn(2, "migrating during a drain")
	r.caller(1, 4).send(longHeader("\x06idnonc", "")).wantOn(0, "connecting during a drain")
	r.service.Backends[2].Evict = time.Second
	r.apply()
	r.caller(1, 5).send(shortHeader("\x06idnonc")).wantOn(0, "after the drain's deadline")
}

func TestIPsecPortsMeet(t *testing.T) {
	r := newRig(t, spec.IPsec, 500, 4500)
	r.service.UpstreamAddresses = []netip.Addr{netip.MustParseAddr("127.3.0.1"), netip.MustParseAddr("127.3.0.2")}
	r.apply()
	natt := func(host byte, port int) caller { return caller{r, r.caller(host, port).addr, r.Listeners[1]} }
	marked, esp := append(make([]byte, 4), ike("respond!")...), padded("SPI!", 40)
	first := r.caller(1, 500).send(ike("")).hear(ike("respond!"))
	r.service.Backends[0].Closed = true
	r.apply()
	for port := range 10 {
		f := natt(1, port).send(esp).wantOn(0, "ESP from the same address").flow()
		if f.backend.Port != 4500 || f.source != first.flow().source {
			t.Errorf("it goes from %v to %v", f.source.Netip(), f.backend.Netip())
		}
	}
	moved := natt(2, 1).send(marked).wantOn(0, "the same IKE SA from another address").hear(marked)
	if in := moved.prove(esp); forwards(in.Down, marked) || !forwards(in.Down, esp) {
		t.Errorf("the guard is %+v", in.Down)
	}
	r.caller(1, 501).send(ike("")).wantOn(1, "a new IKE SA during a drain").hear(ike("another!"))
	r.service.Backends[0].Closed = false
	r.apply()
	natt(1, 99).send(esp).wantOn(1, "the ESP of that SA")
}

func TestDNSFlowEndsWithItsLastAnswer(t *testing.T) {
	r := newRig(t, spec.DNS, 53)
	c := r.caller(1, 1).send(query(0)).send(query(2)).send(query(1))
	c.hear(answer(1)).hear(query(2)).hear(answer(2)).wantOn(0, "with a query open").hear(answer(0)).wantOn(-1, "with none")
	if r.bucket.flows.used != 0 || r.Budget.flows.Load() != 0 {
		t.Error("its port rests")
	}
	c.send(query(0)).send(query(1)).send(query(2)).hear(answer(1)).hear(answer(1)).hear(answer(1)).wantOn(0, "after duplicates")
}

func TestProxyHeader(t *testing.T) {
	f := flow{client: inet.AddrFrom(netip.MustParseAddrPort("192.0.2.1:54321")), local: inet.IPv4([4]byte{203, 0, 113, 10}), port: 53}
	if got := hex.EncodeToString(appendProxyHeader(nil, &f)); got != "0d0a0d0a000d0a515549540a"+"2112000cc0000201cb00710ad4310035" {
		t.Errorf("got %s", got)
	}
}

// Whatever a stranger and its backend say, another client's flow stays as it is.
func FuzzStranger(f *testing.F) {
	rigs := []*rig{newRig(f, spec.WireGuard, 1), newRig(f, spec.QUIC, 2), newRig(f, spec.IPsec, 500), newRig(f, spec.DNS, 3)}
	for i, d := range [][]byte{wgResponse("AAAA"), longHeader("", "first"), ike("respond!"), query(1)} {
		rigs[i].caller(1, 1).send(d).hear(d)
		rigs[i].prefer = 1
		f.Add(d, uint8(0))
		f.Add(d, uint8(7))
	}
	f.Add(wgData("AAAA"), uint8(0))
	f.Add(shortHeader("first"), uint8(0))
	f.Add([]byte{}, uint8(0))
	f.Fuzz(func(t *testing.T, d []byte, segment uint8) {
		for _, r := range rigs {
			victim, stranger := r.caller(1, 1), r.caller(1, 2)
			before := *victim.flow()
			p := engine.Packet{Data: d, Segment: len(d), Remote: stranger.addr}
			if segment > 0 {
				p.Segment = min(len(d), int(segment))
			}
			r.FromClient(&r.bucket, stranger.to, stranger.hash(), &p)
			stranger.hear(d).send(d)
			if id, ok := r.bucket.findClient(stranger.hash(), &stranger.addr, &stranger.to.Addr); ok {
				r.end(&r.bucket, id, stats.EndKilled)
				r.forget(&r.bucket, id)
			}
			if after := victim.flow(); after == nil || *after != before {
				t.Fatalf("%+v became %+v", before, after)
			}
		}
	})
}
