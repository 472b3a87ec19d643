package steering

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

func openUDP(t testing.TB, ns *netlab.NS, a netip.AddrPort) *net.UDPConn {
	t.Helper()
	conn, err := ns.ListenUDP(a)
	labtest.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// carries sends count datagrams of size bytes, as one train, and checks that
// they reach a socket intact and from the right address.
func carries(t *testing.T, sender *net.UDPConn, to netip.AddrPort, receiver *net.UDPConn, from netip.AddrPort, count, size int) {
	t.Helper()
	payload := make([]byte, count*size)
	for i := range payload {
		payload[i] = byte(i % 251)
	}
	raw, _ := sender.SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, min(count-1, 1)*size)
	})
	_, err := sender.WriteToUDPAddrPort(payload, to)
	if errors.Is(err, unix.EIO) { // Linux 6.1 sends no train without checksum offload
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, 0) })
		for datagram := range slices.Chunk(payload, size) {
			_, err = sender.WriteToUDPAddrPort(datagram, to)
		}
	}
	labtest.Must(t, err)
	labtest.Must(t, receiver.SetReadDeadline(time.Now().Add(20*time.Second)))
	for i := range count {
		buf := make([]byte, 2048)
		n, source, err := receiver.ReadFromUDPAddrPort(buf)
		if err != nil || source != from || !bytes.Equal(buf[:n], payload[i*size:][:size]) {
			t.Fatalf("datagram %d of %d: got %d bytes from %v, want %d from %v: %v", i, count, n, source, size, from, err)
		}
	}
}

func withoutTCX(t *testing.T) {
	attachTCX = func(link.TCXOptions) (link.Link, error) { return nil, ebpf.ErrNotSupported }
	t.Cleanup(func() { attachTCX = link.AttachTCX })
}

func TestOffloadOverVeth(t *testing.T) {
	for name, c := range map[string]struct {
		mode               spec.OffloadMode
		forwarding, clsact bool
	}{
		"xdp": {spec.OffloadXDP, true, false}, "tc": {spec.OffloadTC, true, false},
		"tc without forwarding": {spec.OffloadAuto, false, false}, "clsact": {spec.OffloadTC, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			if c.clsact {
				withoutTCX(t)
			}
			n := newNetwork(t, c.forwarding)
			// The node finishes every checksum in software, and the ends verify it.
			for _, dev := range []string{"front", "back"} {
				labtest.Must(t, n.node.SetFeatures(dev, false, netlab.TxChecksum))
			}
			k := n.attach(t, Config{Offload: c.mode, OffloadFlows: 8})
			for _, e := range []ends{flow4, flow6} {
				client, backend := openUDP(t, n.client, e.client), openUDP(t, n.backend, e.backend)
				h := install(t, k, e.offload())
				for _, senderFinishes := range []bool{false, true} {
					for _, ns := range []*netlab.NS{n.client, n.backend} {
						labtest.Must(t, ns.SetFeatures("eth0", false, netlab.RxChecksum))
						labtest.Must(t, ns.SetFeatures("eth0", !senderFinishes, netlab.TxChecksum))
					}
					for _, shape := range [][2]int{{1, 0}, {1, 1}, {1, 1452}, {40, 1200}} {
						carries(t, client, e.listen, backend, e.upstream, shape[0], shape[1])
						carries(t, backend, e.upstream, client, e.listen, shape[0], shape[1])
					}
				}
				const size = 2 * (1 + 1452 + 40*1200)
				got := k.Remove(h)
				if got.Idle = 0; got != (spec.OffloadCounts{UpPackets: 86, UpBytes: size, DownPackets: 86, DownBytes: size}) {
					t.Errorf("counted %+v", got)
				}
				carries(t, client, e.listen, openUDP(t, n.node, e.listen), e.client, 1, 10)
			}
		})
	}
}

func TestOffloadFollowsRoutesWithoutForwarding(t *testing.T) {
	for _, e := range []ends{flow4, flow6} {
		t.Run(e.client.String(), func(t *testing.T) {
			n := newNetwork(t, false)
			k := n.attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 8})
			install(t, k, e.offload())
			h := loadHook(t, k, "weir_tc")
			reply := frame{from: e.backend, to: e.upstream, payload: make([]byte, 1300)}.bytes()
			until := func(what string, want action) {
				t.Helper()
				labtest.Eventually(t, what, func() bool { got, _ := h.run(reply, 0); return got == want })
			}
			until("it is forwarded", forwarded)

			to := netlink.NewIPNet(e.client.Addr().AsSlice())
			for what, route := range map[string]*netlink.Route{
				"the route's MTU is heeded": {Dst: to, LinkIndex: device(t, n.node, "front").Attrs().Index, MTU: 1300},
				"a blackhole is heeded":     {Dst: to, Type: unix.RTN_BLACKHOLE},
			} {
				labtest.Must(t, netlink.RouteAdd(route))
				until(what, passed)
				labtest.Must(t, netlink.RouteDel(route))
				until("it is forwarded again", forwarded)
			}

			rule := netlink.NewRule()
			rule.Dst, rule.Table, rule.Priority = to, 100, 100
			labtest.Must(t, netlink.RuleAdd(rule))
			defer func() { labtest.Must(t, netlink.RuleDel(rule)) }()
			until("a routing rule ends offload", passed)
			if f := snapshot(t, k).Fallbacks; !slices.ContainsFunc(f, func(f stats.Fallback) bool { return strings.Contains(f.Cause, "rules") }) {
				t.Errorf("fallbacks: %v", f)
			}
		})
	}
}

func TestXDPDoesNotSendWhereFramesAreLost(t *testing.T) {
	_, err := listXDPFeatures()
	labtest.Need(t, "XDP feature flags", err)
	n := newNetwork(t, true)
	labtest.Must(t, n.backend.SetFeatures("eth0", false, netlab.GRO))
	k := n.attach(t, Config{Offload: spec.OffloadXDP, OffloadFlows: 8})
	install(t, k, flow4.offload())
	carries(t, openUDP(t, n.client, flow4.client), flow4.listen, openUDP(t, n.node, flow4.listen), flow4.client, 1, 10)
	if s := snapshot(t, k); s.Offload.Returned.Egress != 1 || len(s.Fallbacks) != 1 {
		t.Errorf("got %+v", s)
	}
}

func TestStaleNeighbourIsConfirmed(t *testing.T) {
	b := newBench(t, "weir_xdp", flow4)
	labtest.Must(t, b.node.Sysctl("net/ipv4/neigh/back/delay_first_probe_time", "0"))
	b.setNeighbour(t, "back", flow4.backend.Addr(), b.out[0].dstMAC, netlink.NUD_STALE)
	in, _ := b.up(nil)
	labtest.Eventually(t, "the neighbour is reachable", func() bool {
		b.run(in, 0)
		all, _ := netlink.NeighList(device(t, b.node, "back").Attrs().Index, netlink.FAMILY_V4)
		return slices.ContainsFunc(all, func(n netlink.Neigh) bool { return n.State == netlink.NUD_REACHABLE })
	})
}

func TestNewSourceAddressRevokesAFlow(t *testing.T) {
	b := newBench(t, "weir_tc", flow4)
	named := flow4.offload()
	named.Client.Port++
	named.Upstream = inet.AddrFrom(addrPort("192.0.2.1:20001"))
	bystander := install(t, b.k, named)
	labtest.Must(t, netlink.RouteAdd(&netlink.Route{
		Dst: netlink.NewIPNet(flow4.backend.Addr().AsSlice()), LinkIndex: device(t, b.node, "back").Attrs().Index, Src: flow4.listen.Addr().AsSlice(),
	}))
	labtest.Eventually(t, "the flow is revoked", func() bool { return b.k.Counts(b.handle).Revoked })
	if b.k.Counts(bystander).Revoked {
		t.Error("a flow that names its source was revoked")
	}
}

func nthFlow(n int, answered bool) *spec.Offload {
	f := flow4.offload()
	f.Client.Port, f.Upstream.Port, f.Answered = uint16(1000+n), uint16(30000+n), answered
	return f
}

func TestAnsweredFlowsHaveFirstClaim(t *testing.T) {
	k := newNetwork(t, false).attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 4})
	full := func(f *spec.Offload) bool { _, result := k.Install(f); return result == spec.OffloadFull }
	unanswered := install(t, k, nthFlow(0, false))
	answered := install(t, k, nthFlow(1, true))
	if !full(nthFlow(2, false)) {
		t.Error("an unanswered flow got into the second half of the table")
	}
	install(t, k, nthFlow(3, true))
	install(t, k, nthFlow(4, true))
	if !full(nthFlow(5, true)) || !full(nthFlow(6, true)) || !k.Counts(unanswered).Revoked || k.Counts(answered).Revoked {
		t.Fatal("a full table should refuse, and revoke the unanswered flow alone")
	}
	k.Remove(unanswered)
	labtest.Eventually(t, "there is room", func() bool { return !full(nthFlow(5, true)) })
}

func TestUnfitFlows(t *testing.T) {
	k := newNetwork(t, false).attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 4})
	for name, e := range map[string]ends{
		"mixed families":     {flow6.client, flow6.listen, flow4.upstream, flow4.backend},
		"link-local client":  {addrPort("[fe80::2]:1"), flow6.listen, flow6.upstream, flow6.backend},
		"local backend":      {flow4.client, flow4.listen, flow4.upstream, flow4.listen},
		"unroutable backend": {flow4.client, flow4.listen, flow4.upstream, addrPort("203.0.113.9:1")},
	} {
		if _, result := k.Install(e.offload()); result != spec.OffloadUnfit {
			t.Errorf("%s: result %d", name, result)
		}
	}
}

func TestWorkersShareTheTableAndAllocateNothing(t *testing.T) {
	k := newNetwork(t, false).attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 4096})
	cycle := func(f *spec.Offload) {
		h, result := k.Install(f)
		if result != spec.Offloaded || k.Counts(h).Revoked || k.Remove(h).Idle > time.Minute {
			t.Errorf("result %d", result)
		}
	}
	var workers sync.WaitGroup
	for w := range 4 {
		workers.Go(func() {
			for i := range 500 {
				cycle(nthFlow(500*w+i, true))
			}
		})
	}
	workers.Wait()
	k.watcher.stop()
	f := nthFlow(0, true)
	if n := testing.AllocsPerRun(100, func() { cycle(f) }); n > 0 {
		t.Errorf("%v allocations for each flow", n)
	}
	var key [12]byte
	if err := k.offload.flows4.NextKey(nil, &key); !errors.Is(err, ebpf.ErrKeyNotExist) || snapshot(t, k).Offload.Flows != 0 {
		t.Errorf("flows are left: %v", err)
	}
}

func TestClsactFilterDiesWithItsProcess(t *testing.T) {
	withoutTCX(t)
	n := newNetwork(t, true)
	filters := func() int {
		list, _ := netlink.FilterList(device(t, n.node, "front"), netlink.HANDLE_MIN_INGRESS)
		return len(list)
	}
	killed := n.attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 4})
	install(t, killed, flow4.offload())
	for _, a := range killed.attachments {
		labtest.Must(t, a.tc.(*clsact).programs.Close()) // as the end of the process would
	}
	client, worker := openUDP(t, n.client, flow4.client), openUDP(t, n.node, flow4.listen)
	labtest.Eventually(t, "packets reach the socket", func() bool {
		_, _ = client.WriteToUDPAddrPort([]byte("x"), flow4.listen)
		_ = worker.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		_, err := worker.Read(make([]byte, 1))
		return err == nil
	})
	next := n.attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 4})
	if got := filters(); got != 1 {
		t.Errorf("%d filters after a restart", got)
	}
	labtest.Must(t, next.Close())
	if got := filters(); got != 0 {
		t.Errorf("%d filters after Close", got)
	}
}
