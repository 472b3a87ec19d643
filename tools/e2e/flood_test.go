package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/tools/internal/node"
	"weir/tools/internal/site"
)

// wantRefused sends ten datagrams, which must all be dropped for reason: in
// the kernel, where weir is attached.
func (r *rig) wantRefused(client socket, to netip.AddrPort, reason string) {
	r.t.Helper()
	want := r.status().Drops[reason] + 10
	for i := range 10 {
		client.send(to, random(100+i))
	}
	r.eventually("ten more to be "+reason, func() bool { return r.status().Drops[reason] == want })
	for _, w := range r.status().Workers {
		if r.mode.ebpf() && w.Drops[reason] != 0 {
			r.t.Errorf("%d %s packets reached a worker", w.Drops[reason], reason)
		}
	}
}

func TestBlocksAndPrefixes(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		tables := []string{g.table()}
		for _, f := range site.Families {
			tables = append(tables, service(f.Name, at(9, f.VIPs[0]), at(9, f.Backends[0]), "allow = "+list(f.Clients[:]...), "deny = "+quote(f.Clients[1])))
		}
		r.start(tables...)
		for _, f := range site.Families {
			r.wantRefused(r.listen(r.Clients, f.Clients[1], 0), vip(f, 9), "denied")
			up, down := r.call(r.listen(r.Clients, f.Clients[0], 0), vip(f, 9), r.listen(r.Backends, f.Backends[0], 9))
			if out := r.cli("block", "add", f.Clients[0].String()); !strings.HasSuffix(out, "killed 1 flow\n") {
				t.Errorf("block add printed %q", out)
			}
			r.wantRefused(up.sender, up.to, "blocked")
			r.wantRefused(up.sender, vip(f, g.port), "blocked")
			down.sender.send(down.to, random(10))
			down.receiver.expectSilence()
			r.must(up.receiver.Close())
		}

		r.stop(syscall.SIGKILL)
		r.start(tables...)
		r.wantRefused(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, 9), "blocked")
		r.cli("block", "remove", v4.Clients[0].String())
		r.cli("block", "add", v6.Clients[0].String(), "--ttl", "100ms")
		r.eventually("the block to lapse", func() bool { return len(ask[[]struct{}](r, "block", "list")) == 0 })
		for _, f := range site.Families {
			r.listen(r.Clients, f.Clients[0], 0).send(vip(f, 9), nil)
		}
		r.eventually("both clients to get in", func() bool { return len(r.flows()) == 2 })
	})
}

func TestRateLimitHoldsForOffloadedFlows(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		const rate, flood = 200, 1000
		r.start(service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0]), fmt.Sprintf("rate_limit = { packets = %d, exempt = %s }", rate, quote(v4.Clients[1]))))
		backend := r.listen(r.Backends, v4.Backends[0], 9)
		exempt, _ := r.call(r.listen(r.Clients, v4.Clients[1], 0), vip(v4, 9), backend)
		limited, _ := r.callWhile(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, 9), backend, func() { time.Sleep(2 * time.Second / rate) })
		for range flood {
			exempt.carry(random(10))
		}
		before, _ := r.relayed()
		began, passed := time.Now(), 0
		for i := range flood {
			limited.sender.send(limited.to, random(10+i%2))
			if i%200 == 199 { // so that no queue overflows
				r.eventually("each datagram to be relayed or counted", func() bool {
					up, _ := r.relayed()
					passed = up - before
					return passed+r.status().Drops["rate_limited"] == i+1
				})
			}
		}
		if most := rate + int(time.Since(began).Seconds()*rate) + 10; passed < rate/2 || passed > most {
			t.Errorf("%d of %d datagrams passed, want %d to %d", passed, flood, rate/2, most)
		}
	})
}

// residentKiB is weir's private memory.
func (r *rig) residentKiB() (kib int) {
	r.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.weir.PID()))
	r.must(err)
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	_, err = fmt.Sscan(rest, &kib)
	r.must(err)
	return kib
}

func TestFloodOfNewFlows(t *testing.T) {
	// With steering, or the bounded hand-off queues would still be filling their pages.
	each(t, poolModes[1:], func(t *testing.T, r *rig) {
		r.settings["max_flows"] = "2000"
		r.start(r.echoService(v4))
		older := r.open(8, vip(v4, echoPort), small)
		sent := 0
		flood := func(sources int) {
			for range sources / 200 {
				var packets [][]byte
				for range 200 {
					sent++
					from := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, byte(sent >> 16), byte(sent >> 8), byte(sent)}), 4000)
					packets = append(packets, r.udpPacket(from, vip(v4, echoPort), 0, []byte("too short for an echo")))
				}
				r.inject(v4.VIPs[0], packets...)
				r.exchange(1, older...)
			}
		}
		flood(4000)
		memory, logged := r.residentKiB(), len(r.weir.Log())
		flood(36_000)
		if grown, log := r.residentKiB()-memory, r.weir.Log()[logged:]; grown > 4096 || len(log) > 2000 {
			t.Errorf("memory grew by %d KiB, and the log by:\n%s", grown, log)
		}
		var s node.Status
		r.eventually("the unanswered flows to give way", func() bool {
			s = r.status()
			return s.Flows < 1750
		})
		if s.Drops["flow_table_full"] == 0 {
			t.Errorf("the table never filled: drops are %v", s.Drops)
		}
		r.exchange(10, append(older, r.open(1, vip(v4, echoPort), small)...)...)
	})
}
