package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

// whileStalled runs f while weir is stopped, as by a busy host.
func (r *rig) whileStalled(f func()) {
	r.t.Helper()
	r.weir.Signal(syscall.SIGSTOP)
	defer r.weir.Signal(syscall.SIGCONT)
	r.eventually("weir to stall", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", r.weir.PID()))
		return !slices.ContainsFunc(threads, func(path string) bool {
			stat, err := os.ReadFile(path)
			return err == nil && !strings.Contains(string(stat), ") T ") && !strings.Contains(string(stat), "(iou-")
		})
	})
	f()
}

func TestBurstIsCountedAndBothDirectionsRecover(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		// Far more than a socket's buffer or a worker's buffer ring holds.
		const burst = 30_000
		// The kernel counts a train that it drops as one datagram.
		r.must(r.Node.SetFeatures(site.Front, false, netlab.GRO))
		r.must(r.Node.SetFeatures(site.Back, false, netlab.GRO))
		r.start(service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0])))
		up, down := r.call(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, 9), r.listen(r.Backends, v4.Backends[0], 9))
		accounted := func() int {
			up, down := r.relayed()
			total := up + down + r.status().Drops.Total()
			for _, ns := range []*netlab.NS{r.Clients, r.Backends} {
				total += int(r.link(ns, site.Eth).Statistics.TxDropped) // never reached the node
			}
			return total
		}
		if r.mode.offloads() { // only a flow that is not offloaded yet fills a socket
			r.cli("flow", "kill", up.sender.addr().String())
			up.sender.send(up.to, nil)
			up.from = up.receiver.receive().from
			down.to = up.from
		}
		before := accounted()

		r.whileStalled(func() {
			payload := make([]byte, 100)
			for range burst {
				up.sender.send(up.to, payload)
				down.sender.send(down.to, payload)
			}
		})
		r.eventually("each datagram to be relayed or counted", func() bool { return accounted()-before >= 2*burst })
		drops := r.status().Drops
		if got := accounted() - before; got != 2*burst || drops["socket_full"] == 0 {
			t.Errorf("%d of %d datagrams are accounted for, with drops %v; want all, and some as socket_full", got, 2*burst, drops)
		}

		for _, l := range []leg{up, down} {
			for more := true; more; {
				_, more = l.receiver.poll(200 * time.Millisecond)
			}
			for range 100 {
				l.carry(random(200))
			}
		}
		r.wantDrops(drops)
	})
}

// oneShots sends one datagram from each of count new clients, and calls pace
// after each hundred.
func (r *rig) oneShots(count int, to netip.AddrPort, pace func()) {
	r.t.Helper()
	const batch, firstPort = 100, 2000
	for done := 0; done < count; done += batch {
		r.must(r.Clients.Do(func() error {
			for i := done; i < min(done+batch, count); i++ {
				conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: v4.Clients[1].AsSlice(), Port: firstPort + i}, net.UDPAddrFromAddrPort(to))
				if err != nil {
					return err
				}
				_, err = conn.Write(make([]byte, numbered.MinSize)) // an unanswered flow would give way
				_ = conn.Close()
				if err != nil {
					return err
				}
			}
			return nil
		}))
		pace()
	}
}

// overfill offers a node more clients than it has room for. Each must be served
// or counted under reason, and older flows must not notice. It returns the
// number of flows.
func (r *rig) overfill(clients int, reason string) int {
	r.t.Helper()
	r.start(r.echoService(v4))
	older := r.open(16, vip(v4, echoPort), small)
	r.oneShots(clients, vip(v4, echoPort), func() { r.exchange(1, older...) })
	var s node.Status
	r.eventually("each client to be served or counted", func() bool {
		s = r.status()
		return s.Flows+s.Drops.Total() >= len(older)+clients
	})
	r.wantDrops(node.Drops{reason: len(older) + clients - s.Flows})
	r.exchange(100, older...)

	r.cli("flow", "kill", v4.Clients[1].String())
	if got := len(r.flows()); got != len(older) {
		r.t.Errorf("%d flows are left after the kill, want the %d older ones", got, len(older))
	}
	return s.Flows
}

func TestFullFlowTableRefusesOnlyNewFlows(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.settings["max_flows"] = "200"
		if flows := r.overfill(1000, "flow_table_full"); flows != 200 {
			t.Errorf("the full table has %d flows, want 200", flows)
		}
		newcomer := r.listen(r.Clients, v4.Clients[0], 0)
		r.eventually("room, once the killed flows' ports have rested", func() bool {
			newcomer.send(vip(v4, echoPort), random(100))
			_, answered := newcomer.poll(200 * time.Millisecond)
			return answered
		})
	})
}

func TestExhaustedPortsRefuseOnlyNewFlows(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.settings["upstream_ports"] = quote("20000-20999")
		// Each port has room for a flow to each of three backends.
		if flows := r.overfill(20_000, "ports_exhausted"); flows < 2700 || flows > 3000 {
			t.Errorf("1,000 ports carry %d flows, want nearly 3,000", flows)
		}
	})
}

func TestOnlyIdleFlowsExpire(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		const timeout = 2 * time.Second
		r.start(service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0]), "idle_timeout = "+quote(timeout)))
		backend := r.listen(r.Backends, v4.Backends[0], 9)
		var busy []leg
		keepBusy := func() {
			for _, l := range busy {
				l.carry(random(10))
			}
		}
		call := func() (up, down leg) {
			client := r.listen(r.Clients, v4.Clients[0], 0)
			return r.callWhile(client, vip(v4, 9), backend, keepBusy)
		}
		// Traffic in either direction is enough to keep a flow.
		talker, _ := call()
		busy = append(busy, talker)
		_, listener := call()
		busy = append(busy, listener)
		idleUp, idleDown := call()
		since := time.Now()
		idleUp.carry(random(10))

		r.eventually("the idle flow to expire", func() bool {
			keepBusy()
			return len(r.flows("--client", idleUp.sender.addr().String())) == 0
		})
		if after := time.Since(since); after < timeout-50*time.Millisecond {
			t.Errorf("a flow expired after %v, want %v", after, timeout)
		}
		keepBusy()
		if got := r.status().Flows; got != len(busy) {
			t.Errorf("%d flows are left, want the %d busy ones", got, len(busy))
		}
		idleDown.sender.send(idleDown.to, []byte("late"))
		idleDown.receiver.expectSilence()
		r.call(idleUp.sender, vip(v4, 9), backend) // it may start again
	})
}

func TestOnlyTheBackendMayReply(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		r.start(service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0])))
		_, down := r.call(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, 9), r.listen(r.Backends, v4.Backends[0], 9))
		r.listen(r.Backends, v4.Backends[1], 9).send(down.to, []byte("another address"))
		r.listen(r.Backends, v4.Backends[0], 10).send(down.to, []byte("another port"))
		r.wantDrops(node.Drops{"unknown_reply": 2})
		down.carry(random(10))
	})
}

// The ICMP errors of one flow reach a socket that others share.
func TestClosedPortsHarmNoOtherFlow(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		r.settings["buckets"] = "2"
		r.start(r.echoService(v4), service("closed", at(9, v4.VIPs[0]), at(9, v4.Backends[0])))
		flows := r.open(8, vip(v4, echoPort), small)
		for range 50 {
			r.listen(r.Clients, v4.Clients[1], 0).send(vip(v4, 9), random(100))
			gone := r.listen(r.Clients, v4.Clients[1], 0)
			gone.send(vip(v4, echoPort), random(100))
			r.must(gone.Close())
			r.exchange(4, flows...)
		}
	})
}
