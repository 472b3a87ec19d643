package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/site"
	"weir/tools/internal/swarm"
)

type explainedDrop struct {
	Reason, Advice string
	Packets        int
}

type explanation struct {
	Flows []struct {
		node.Flow
		ChosenBy string `json:"chosen_by"`
		GSOUp    string `json:"gso_up"`
	}
	Peers []struct {
		node.Peer
		FoundBy string `json:"found_by"`
	}
	Ended   []struct{ Cause string } `json:"ended_flows"`
	WouldGo []struct {
		Backend        netip.AddrPort
		Bucket, Worker int
		Drop           string
	} `json:"would_go"`
	Drops     []explainedDrop
	NodeDrops []explainedDrop `json:"node_drops"`
}

func (r *rig) explain(client fmt.Stringer) explanation {
	r.t.Helper()
	return ask[explanation](r, "explain", client.String())
}

// awaitDrops waits until explain blames a client for exactly count drops of a reason.
func (r *rig) awaitDrops(client fmt.Stringer, reason string, count int) {
	r.t.Helper()
	r.eventually(fmt.Sprintf("%d drops of %s as %s", count, client, reason), func() bool {
		return slices.ContainsFunc(r.explain(client).Drops, func(d explainedDrop) bool {
			return d.Reason == reason && d.Packets == count && d.Advice != ""
		})
	})
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in:\n%s", phrase, text[:min(len(text), 4000)])
		}
	}
}

func TestExplainFollowsARelayedClient(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4, `idle_timeout = "1h"`, "deny = "+list(v4.Clients[1])), service("lost", at(9, v6.VIPs[0]), at(9, netip.MustParseAddr("2001:db8:dead::1"))))
		client, listen := r.listen(r.Clients, v4.Clients[0], 0), vip(v4, echoPort)
		ping := func() explanation {
			client.send(listen, random(100))
			client.receive()
			return r.explain(client.addr())
		}
		would := r.explain(client.addr()).WouldGo[0]
		f := ping().Flows[0]
		if f.Backend != would.Backend || f.Bucket != would.Bucket || f.Worker != would.Worker || f.ChosenBy != "hash" || f.GSOUp != "on" || f.Down.Packets == 0 {
			t.Errorf("the forecast was %+v, and the flow is %+v", would, f)
		}

		other := at(echoPort, v4.Backends[0])[0]
		if other == f.Backend {
			other = at(echoPort, v4.Backends[1])[0]
		}
		r.cli("flow", "pin", v4.Clients[0].String(), "--backend", v4.Name+"/"+other.String())
		if f := ping().Flows[0]; f.Backend != other || f.ChosenBy != "pin" {
			t.Errorf("after a pin to %s the flow is %+v", other, f)
		}
		r.cli("flow", "kill", client.addr().String())
		ping()
		wantPhrases(t, r.cli("explain", v4.Clients[0].String()), "has 1 flow", "a pin of the client's prefix", "offload is off", "killed")
		r.edit("weir.toml", `"1h"`, `"1s"`)
		r.cli("reload")
		r.eventually("the flow to time out", func() bool { return len(r.explain(client.addr()).Flows) == 0 })
		if got := fmt.Sprint(r.explain(v4.Clients[0]).Ended); got != "[{idle} {killed} {reconfigured}]" {
			t.Errorf("the flows ended as %s", got)
		}

		// With eBPF the first is dropped in XDP; the second is refused when it is sent.
		denied, unlucky := r.listen(r.Clients, v4.Clients[1], 0), r.listen(r.Clients, v6.Clients[0], 0)
		for range 7 {
			denied.send(listen, random(50))
			unlucky.send(vip(v6, 9), random(50))
		}
		r.awaitDrops(denied.addr(), "denied", 7)
		r.awaitDrops(v6.Clients[0], "unreachable", 7)
		wantPhrases(t, r.cli("explain", v4.Clients[1].String()), "nowhere: dropped as denied", "denied  7", "weir reload")
		wantPhrases(t, r.cli("explain", unlucky.addr().String()), "never answered", "ip route get")
		if drops := r.explain(client.addr()).Drops; len(drops) > 0 {
			t.Errorf("a bystander has drops: %+v", drops)
		}
		for _, bad := range [][]string{{"explain", "nobody"}, {"explain", ""}, {"trace", "nobody"}, {"trace", "::1", "--for", "2h"}} {
			if out, err := r.weir.Run(bad...); err == nil {
				t.Errorf("weir %q succeeded: %s", bad, out)
			}
		}
	})
}

type traceEvent struct {
	Action, Where, Direction, Reason, Peer string
	Client                                 netip.AddrPort
	Packets, Skipped                       int
}

// trace runs weir trace during traffic and until its events are complete, and
// returns them and what tcpdump reads in its file.
func (r *rig) trace(client string, traffic func(tracer server), complete func([]traceEvent) bool) (events []traceEvent, dump string) {
	r.t.Helper()
	r.eventually("the last trace to end", func() bool {
		_, err := r.weir.Run("trace", client, "--for", "1ms")
		return err == nil
	})
	lines, capture := filepath.Join(r.dir, "trace.json"), filepath.Join(r.dir, "trace.pcap")
	tracer := r.spawn(r.Clients, exec.Command("sh", "-c", `exec "$@" >"$0"`, lines,
		built("weir"), "trace", client, "--for", "5m", "--json", "--pcap", capture, "--run-dir", r.weir.RunDir()), "tracing")
	if _, err := r.weir.Run("trace", client); err == nil || !strings.Contains(err.Error(), "another trace") {
		r.t.Errorf("a second trace ended with %v", err)
	}
	traffic(tracer)
	defer func() { r.t.Log("traced", tally(events)) }()
	r.eventually("the trace to be complete", func() bool {
		text, err := os.ReadFile(lines)
		r.must(err)
		events = nil
		for line := range strings.Lines(string(text)) {
			var e traceEvent
			if strings.HasSuffix(line, "\n") {
				r.must(json.Unmarshal([]byte(line), &e))
				events = append(events, e)
			}
		}
		return complete(events)
	})
	r.must(tracer.Stop(syscall.SIGINT))
	// From a pipe, as Debian's tcpdump becomes a user who may not open the file.
	return events, r.run(r.Clients, "sh", "-c", `"$0" -n -v -A -r - <"$1"`, labtest.NeedProgram(r.t, "tcpdump"), capture)
}

func endsInADrop(events []traceEvent) bool {
	return len(events) > 0 && events[len(events)-1].Action == "drop"
}

// tally sums the packets of events by place, action, and direction or reason.
func tally(events []traceEvent) map[string]int {
	sums := map[string]int{}
	for _, e := range events {
		sums[strings.Join(strings.Fields(e.Where+" "+e.Action+" "+e.Direction+" "+e.Reason), " ")] += max(1, e.Packets)
	}
	return sums
}

func TestTraceSeesWorkersAndKernel(t *testing.T) {
	each(t, []mode{plain, {"uring", "ebpf", "xdp"}, {"uring", "ebpf", "tc"}}, func(t *testing.T, r *rig) {
		ups, downs := r.calls()
		where := "worker"
		if r.mode.offloads() {
			where = r.mode.offload
		}
		for i, f := range site.Families {
			up, down, client := ups[i], downs[i], ups[i].sender.addr()
			events, dump := r.trace(client.String(), func(server) {
				for range 10 {
					up.carry([]byte("question"))
					down.carry(append([]byte("answer"), make([]byte, 1000)...))
					ups[1-i].carry([]byte("bystander"))
				}
				r.cli("block", "add", f.Clients[0].String())
				up.sender.send(up.to, []byte("too late"))
				r.awaitDrops(client, "blocked", 1)
			}, endsInADrop)
			r.cli("block", "remove", f.Clients[0].String())
			ups[i], _ = r.call(up.sender, up.to, up.receiver)
			got := tally(events)
			if got[where+" forward up"] != 10 || got[where+" forward down"] != 10 || got["worker end"] != 1 || got[where+" drop up blocked"] != 1 {
				t.Errorf("%s: traced %v", f.Name, got)
			}
			wantPhrases(t, dump, "question", "answer", "too late", fmt.Sprintf("%s.%d > %s.9", client.Addr(), client.Port(), up.to.Addr()))
			if strings.Contains(dump, "bystander") || strings.Contains(dump, "bad cksum") {
				t.Errorf("tcpdump read:\n%s", dump)
			}
		}
	})
}

func TestTraceSaysWhatItSkipped(t *testing.T) {
	each(t, []mode{plain, {"uring", "ebpf", "tc"}}, func(t *testing.T, r *rig) {
		const count = 4000
		r.start(r.echoService(v4))
		flow := r.open(1, vip(v4, echoPort), lockstep)[0]
		// A reader that has stopped costs the trace events, and the client nothing.
		events, _ := r.trace(flow.Client().String(), func(tracer server) {
			tracer.Signal(syscall.SIGSTOP)
			r.exchange(count, flow)
			tracer.Signal(syscall.SIGCONT)
		}, func(events []traceEvent) bool {
			total := 0
			for _, e := range events {
				total += max(1, e.Skipped)
			}
			return total >= 2*count
		})
		if !slices.ContainsFunc(events, func(e traceEvent) bool { return e.Action == "skip" }) {
			t.Errorf("none of %d events tells of skipped ones", len(events))
		}
	})
}

func TestExplainAndTraceAPeer(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(2)
		r.start(g.table())
		key, own, inside := peers.PublicKey(0), peers.addrs[0][0], at(echoPort, g.host(1)[0])[0]
		r.cli("peer", "add", key.String(), "--name", "mara", "--allowed-ips", prefixList(peers.addrs[0]))
		r.echo(r.Node, inside)

		var outer socket
		events, dump := r.trace("mara", func(server) {
			outer = peers.connect(g.endpoint())
			for i := range 2 {
				peers.send(outer, i, r.udpPacket(at(9, peers.addrs[i][0])[0], inside, 0, make([]byte, 100)))
				peers.receive(outer)
			}
			peers.send(outer, 0, r.udpPacket(at(9, peers.addrs[1][0])[0], inside, 0, []byte("forged")))
			r.awaitDrops(key, "source_not_allowed", 1)
		}, endsInADrop)
		got := tally(events)
		for _, want := range []string{"handshake up", "handshake down", "decrypt up", "encrypt down", "drop up source_not_allowed"} {
			if got["worker "+want] != 1 {
				t.Errorf("want one %q, but traced %v", want, got)
			}
		}
		wantPhrases(t, dump, fmt.Sprintf("%s.9 > %s.7", own, inside.Addr()), "forged")

		for client, by := range map[string]string{"mara": "name", key.String(): "key", own.String(): "allowed_ips", outer.addr().String(): "endpoint"} {
			e := ask[explanation](r, "explain", client)
			if len(e.Peers) == 0 || e.Peers[0].PublicKey != key.String() || e.Peers[0].FoundBy != by || len(e.Drops) != 1 {
				t.Errorf("%s is explained as %+v", client, e)
			}
		}
		wantPhrases(t, r.cli("explain", "mara"), key.String(), "source_not_allowed  1", "AllowedIPs")

		strangers, err := swarm.New("strangers", 1, g.key.Public())
		r.must(err)
		stranger := r.listen(r.Clients, v4.Clients[1], 0)
		stranger.send(g.endpoint(), strangers.Initiation(nil, 0, time.Now()))
		r.awaitDrops(v4.Clients[1], "unknown_peer", 1)
		nobody := g.host(999)[0]
		r.listen(r.Node, inside.Addr(), 0).send(at(9, nobody)[0], nil)
		r.awaitDrops(nobody, "no_peer", 1)
	})
}
