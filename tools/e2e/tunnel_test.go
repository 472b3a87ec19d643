package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/device"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
	"weir/tools/internal/swarm"
)

var bothEnds = []mode{tuned, plain}

func TestUnknownIndexIsDropped(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		r.start(g.table())
		const count = 10
		for _, f := range site.Families {
			s := r.listen(r.Clients, f.Clients[0], 0)
			for i := range count {
				message := random(64 + 16*i)
				binary.LittleEndian.PutUint32(message, device.MessageTransportType)
				s.send(vip(f, g.port), message)
			}
			s.expectSilence()
		}
		r.eventually("the drops to be counted", func() bool { return r.status().Drops["unknown_index"] == 2*count })
		for _, w := range r.status().Workers {
			if r.mode.ebpf() && w.Drops["unknown_index"] != 0 {
				t.Errorf("XDP left %d of them to worker %d", w.Drops["unknown_index"], w.ID)
			}
		}
	})
}

func TestECNCrossesTheTunnel(t *testing.T) {
	const notECT, ect1, ect0, ce, dscp = 0, 1, 2, 3, 0xb8
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(2)
		r.start(g.table())
		for i, outer := range site.Families {
			s := r.wrap(r.dial(vip(outer, g.port)))
			_, err := s.Write(peers.Initiation(nil, i, time.Now()))
			r.must(err)
			if _, d := peers.receive(s); d.tos != 0x88 {
				t.Errorf("%s: the response has TOS %#x, want AF41", outer.Name, d.tos)
			}
			for inner, addr := range peers.addrs[i] {
				from, server := netip.AddrPortFrom(addr, 9), r.listen(r.Node, g.host(1)[inner], 0)
				for _, c := range []struct{ inner, outer, want byte }{
					{dscp | ect0, ce, dscp | ce}, {ect1, ce, ce}, {notECT, ce, notECT}, {ect0, dscp, ect0},
				} {
					payload := random(50)
					s.setTOS(c.outer)
					peers.send(s, i, r.udpPacket(from, server.addr(), c.inner, payload))
					if got := server.expect(payload).tos; got != c.want {
						t.Errorf("%s: TOS %#x inside %#x came out as %#x, want %#x", addr, c.inner, c.outer, got, c.want)
					}
				}
				for tos, want := range map[byte]byte{dscp: notECT, dscp | ect1: ect1, ect0: ect0, ce: ect0} {
					server.setTOS(tos)
					server.send(from, random(50))
					if _, d := peers.receive(s); d.tos != want {
						t.Errorf("%s: TOS %#x went out inside %#x, want %#x", addr, tos, d.tos, want)
					}
				}
			}
		}
	})
}

func TestTunnelRepliesFromTheAddressSpokenTo(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(1)
		r.start(g.table())
		r.echo(r.Node, at(echoPort, g.host(1)[0])...)
		peers.connect(netip.AddrPortFrom(v4.VIPs[1], g.port))
		request := r.udpPacket(at(9, peers.addrs[0]...)[0], at(echoPort, g.host(1)...)[0], 0, random(100))
		for _, f := range site.Families {
			s := r.listen(r.Clients, f.Clients[0], 0)
			for _, to := range at(g.port, f.VIPs[0], f.Front, f.VIPs[1]) {
				s.send(to, peers.Seal(nil, 0, request))
				if _, d := peers.receive(s); d.from != to {
					t.Errorf("the reply came from %s, want %s", d.from, to)
				}
			}
		}
	})
}

func TestFwMarkIsOnEveryPacket(t *testing.T) {
	each(t, bothEnds, func(_ *testing.T, r *rig) {
		g := r.newGateway(0, "FwMark = 0x51")
		open := g.addClients(2)
		allow := func(mark string) {
			for _, family := range []string{"-4", "-6"} {
				r.run(r.Node, "ip", family, "rule", "flush", "priority", "10")
				r.run(r.Node, "ip", family, "rule", "add", "priority", "10", "not", "fwmark", mark, "lookup", "100")
			}
		}
		// Without the mark, the node has no way to its clients.
		r.run(r.Node, "ip", "-4", "route", "add", "prohibit", "198.51.100.0/24", "table", "100")
		r.run(r.Node, "ip", "-6", "route", "add", "prohibit", "2001:db8:c::/64", "table", "100")
		allow("0x51")
		r.start(g.table())
		flows := open()
		r.exchange(20, flows...)

		g.wg("set", "fwmark", "0x52")
		allow("0x52")
		r.exchange(20, flows...)
	})
}

func TestPeerMayNotSendFromAnothersAddress(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(2)
		const a, b = 0, 1
		r.start(g.table())
		g.wg("set", "peer", peers.PublicKey(a).String(), "allowed-ips", "198.18.0.0/24,fd00::/64")
		s := peers.connect(g.endpoint())
		for family, ofB := range peers.addrs[b] {
			server, payload := r.listen(r.Node, g.host(1)[family], 0), random(50)
			send := func(peer int, from netip.Addr, payload []byte) {
				peers.send(s, peer, r.udpPacket(netip.AddrPortFrom(from, 9), server.addr(), 0, payload))
			}
			send(a, ofB, []byte("forged"))
			send(a, ofB.Next(), payload)
			server.expect(payload)
			send(b, ofB, payload)
			server.expect(payload)

			for to, want := range map[netip.Addr]int{ofB: b, ofB.Next(): a} {
				server.send(netip.AddrPortFrom(to, 9), payload)
				if m, _ := peers.receive(s); m.Peer != want || !bytes.Contains(m.Packet, payload) {
					t.Errorf("a packet for %s went to peer %d, want %d", to, m.Peer, want)
				}
			}
		}
		if got := g.peer(peers.PublicKey(a)).Drops; got["source_not_allowed"] != 2 || r.status().Drops["source_not_allowed"] != 2 {
			t.Errorf("the peer's drops are %v, want source_not_allowed twice, there and for the node", got)
		}
	})
}

func TestReplayedAndAlteredDataIsDropped(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(1)
		r.start(g.table())
		s, server, elsewhere := peers.connect(g.endpoint()), r.listen(r.Node, g.host(1)[0], 0), r.listen(r.Clients, v4.Clients[1], 0)
		payload := random(50)
		packet := r.udpPacket(at(9, peers.addrs[0]...)[0], server.addr(), 0, payload)
		message, altered := peers.Seal(nil, 0, packet), peers.Seal(nil, 0, packet)
		altered[40]++
		_, err := s.Write(message)
		r.must(err)
		server.expect(payload)

		r.shuffle(1) // the window moves with its peer
		elsewhere.send(g.endpoint(), message)
		elsewhere.send(g.endpoint(), altered)
		r.eventually("the drops to be counted", func() bool { return g.peers()[0].Drops.Total() == 2 })
		if p := g.peers()[0]; p.Drops["replay"] != 1 || p.Drops["bad_tag"] != 1 || p.Endpoint != s.addr() {
			t.Errorf("drops %v and endpoint %s, want a replay, a bad tag and still %s", p.Drops, p.Endpoint, s.addr())
		}
		server.expectSilence()
	})
}

// memory reads a line of weir's /proc/PID/status, in KiB.
func (r *rig) memory(name string) int {
	r.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.weir.PID()))
	r.must(err)
	kib, err := strconv.Atoi(string(regexp.MustCompile(name + `:\s*(\d+) kB`).FindSubmatch(status)[1]))
	r.must(err)
	return kib
}

// ringsWithBuffers counts weir's io_urings that have a registered buffer.
func (r *rig) ringsWithBuffers() (rings int) {
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", r.weir.PID()))
	registered := regexp.MustCompile(`UserBufs:\s*[1-9]`)
	for _, file := range files {
		if info, _ := os.ReadFile(file); registered.Match(info) {
			rings++
		}
	}
	return rings
}

func TestTunnelWithAndWithoutLockedMemory(t *testing.T) {
	t.Parallel()
	for _, enough := range []bool{true, false} {
		t.Run(fmt.Sprint("enough=", enough), func(t *testing.T) {
			r := newRig(t, tuned)
			if !enough { // room for the rings alone
				r.setup = append(r.setup, without(unix.CAP_IPC_LOCK, unix.CAP_SYS_RESOURCE))
				r.wrapper = []string{labtest.NeedProgram(t, "prlimit"), "--memlock=" + strconv.Itoa(2<<20)}
			}
			g := r.newGateway(0)
			c := g.addClient(g.endpoint())
			r.start(g.table())
			r.exchange(64, c.flows(numbered.Shape{Size: 1200, Window: 32, Train: 16})...)
			r.iperf(r.Clients, r.Node, netip.AddrPortFrom(c.there[0], iperfPort))
			fallbacks, rings := fmt.Sprint(r.status().Fallbacks), r.ringsWithBuffers()
			if strings.Contains(fallbacks, "registered buffers") == enough || (rings == 2) != enough {
				t.Errorf("%d rings have registered buffers, and the fallbacks are %s", rings, fallbacks)
			}
		})
	}
}

func TestPeersOnNarrowAndWidePaths(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		var clients []*client
		for _, f := range site.Families {
			// The kernel picks a client's address for wireguard-go; the VIP tells them apart.
			r.run(r.Clients, "ip", "route", "add", f.VIPs[0].String(), "via", f.Front.String(), "src", f.Clients[0].String())
			r.run(r.Clients, "ip", "route", "add", f.VIPs[1].String(), "via", f.Front.String(), "src", f.Clients[1].String())
			r.must(r.Node.SetRoutes(netlab.Route{To: host(f.Clients[0]), Dev: site.Front, MTU: 1280}))
			for _, endpoint := range at(g.port, f.VIPs[:]...) {
				clients = append(clients, g.addClient(endpoint))
			}
		}
		r.start(g.table())
		for _, c := range clients {
			r.iperf(r.Clients, r.Node, netip.AddrPortFrom(c.there[0], iperfPort), "-R")
			r.exchange(32, c.flows(numbered.Shape{Size: 1372, Window: 16, Train: 16})...)
			if p := c.seen(); p.Drops["too_big"] != 0 {
				t.Errorf("the peer at %s has drops %v", p.Endpoint, p.Drops)
			}
		}
	})
}

func TestEditingOnePeerDisturbsNoOther(t *testing.T) {
	each(t, bothEnds, func(_ *testing.T, r *rig) {
		g := r.newGateway(0)
		open, peers := g.addClients(2), g.addCrowd(200)
		r.start(g.table())
		s := peers.connect(g.endpoint())
		finish := r.load(open()...)
		edited, added := peers.PublicKey(0).String(), swarm.PrivateKey("added", 0).Public().String()
		for i := range 3 {
			g.wg("set", "peer", edited, "allowed-ips", fmt.Sprintf("198.18.32.%d/32", i), "preshared-key", r.keyFile(swarm.PrivateKey("preshared", i)))
			r.cli("peer", "add", "--allowed-ips", "198.19.0.0/24", added)
			g.wg("syncconf", r.write("sync.conf", g.wg("showconf")+"\n"))
			r.cli("peer", "remove", added)
		}
		r.cli("peer", "remove", edited)
		finish()

		server := r.listen(r.Node, g.host(1)[0], 0)
		for i := 1; i < peers.Len(); i++ {
			payload := random(50)
			peers.send(s, i, r.udpPacket(at(9, peers.addrs[i]...)[0], server.addr(), 0, payload))
			server.expect(payload)
		}
		g.wantOneHandshakeEach()
	})
}

func TestListingPeersDoesNotStallForwarding(t *testing.T) {
	t.Parallel()
	const idle = 16_000
	r := newRig(t, tuned)
	g := r.newGateway(0)
	open := g.addClients(1)
	for range idle {
		g.addPeer(swarm.Key(random(32)), prefixList(g.nextHost()))
	}
	r.start(g.table())
	flows := open()
	finish := r.load(flows...)
	if byWG, byWeir := strings.Count(g.wg("show", "dump"), "\n"), len(g.peers()); byWG != idle+1 || byWeir != idle+1 {
		t.Errorf("wg lists %d peers and weir %d, want %d", byWG, byWeir, idle+1)
	}

	// Not even for a reader that stops half-way.
	conn, err := net.Dial("unix", "/var/run/wireguard/"+g.name+".sock")
	r.must(err)
	defer conn.Close()
	_, err = conn.Write([]byte("get=1\n\n"))
	r.must(err)
	_, err = io.CopyN(io.Discard, conn, 100_000)
	r.must(err)
	before := flows[0].Answered()
	r.eventually("traffic to go on", func() bool { return flows[0].Answered() > before+1000 })
	finish()
}

func TestSlowEgressCostsCountedDropsAndNoMemory(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(1)
		r.start(g.table())
		s, sender := peers.connect(g.endpoint()), r.listen(r.Node, g.host(1)[0], 0)
		to := at(9, peers.addrs[0]...)[0]
		sender.send(to, random(10))
		peers.receive(s)
		r.tbf(r.Node, site.Front, "10mbit")

		train := random(40 * 1300)
		flood := func(mib int) {
			for sent := 0; sent < mib<<20; sent += len(train) {
				sender.sendTrain(to, train, 1300)
			}
		}
		flood(64) // touches every buffer
		before := r.memory("VmRSS")
		flood(256)
		r.eventually("drops to be counted", func() bool {
			drops := r.status().Drops
			return drops["send_full"]+drops["tun_full"] > 100
		})
		if grown := r.memory("VmRSS") - before; grown > 32<<10 {
			t.Errorf("weir grew by %d KiB under 256 MiB that it could not send", grown)
		}

		r.run(r.Node, "tc", "qdisc", "delete", "dev", site.Front, "root")
		for more := true; more; {
			_, more = s.poll(300 * time.Millisecond)
		}
		payload := random(100)
		sender.send(to, payload)
		for m, _ := peers.receive(s); !bytes.Contains(m.Packet, payload); m, _ = peers.receive(s) {
			continue
		}
	})
}

func TestHeavyPeersAreSpreadOut(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	r.settings["rebalance"] = "true"
	g := r.newGateway(0)
	open := g.addClients(6)
	r.start(g.table())
	r.skew(open())
	g.wantOneHandshakeEach()
}

func TestManyPeersBehindOneAddressReconnect(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	g := r.newGateway(0)
	open := g.addClients(1)
	peers := g.addCrowd(2000)
	r.start(g.table())
	finish, s := r.load(open()...), r.wrap(r.dial(g.endpoint()))
	// All at once, and again every five seconds, as after the gateway's restart.
	for waiting, round := peers.Len(), 1; waiting > 0; round++ {
		if round > 12 {
			t.Fatalf("%d peers are still out after a minute", waiting)
		}
		for i := range peers.Len() {
			if !peers.Live(i) {
				_, err := s.Write(peers.Initiation(nil, i, time.Now()))
				r.must(err)
			}
		}
		for retry := time.Now().Add(device.RekeyTimeout); waiting > 0 && time.Now().Before(retry); {
			if d, ok := s.poll(time.Until(retry)); ok {
				if m, err := peers.Receive(d.payload); err == nil && m.Kind == swarm.Response {
					peers.send(s, m.Peer, nil)
					waiting--
				}
			}
		}
		t.Logf("after round %d, %d peers are waiting", round, waiting)
	}
	finish()
	r.eventually("weir to see every peer's handshake", func() bool {
		return !slices.ContainsFunc(g.peers(), func(p node.Peer) bool { return p.Handshakes == 0 })
	})
	g.wantOneHandshakeEach()
	if drops := r.status().Drops; drops["handshake_rate"] != 0 {
		t.Errorf("valid peers met the limit on their address: %v", drops)
	}
}

func TestTunnelGoesWithTheDaemon(t *testing.T) {
	each(t, []mode{tuned, plain, polled}, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		c := g.addClient(g.endpoint())
		r.start(g.table())
		flows := c.flows(small)
		r.stop(syscall.SIGKILL)
		r.start(g.table())
		c.rekey()
		r.exchange(1, flows...)

		r.stop(syscall.SIGTERM)
		_, linkErr := r.Node.Link(g.name)
		_, socketErr := os.Stat("/var/run/wireguard/" + g.name + ".sock")
		if slices.Contains([]error{linkErr, socketErr}, nil) {
			t.Errorf("the interface (%v) or its socket (%v) is left", linkErr, socketErr)
		}
	})
}
