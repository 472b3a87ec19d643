package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

// The largest UDP payloads.
const (
	max4 = 65507
	max6 = 65527
)

// crossings starts a service from each family to each, and calls them all.
func (r *rig) crossings() (legs []leg) {
	r.t.Helper()
	var services []string
	var calls []func()
	for _, front := range site.Families {
		for _, back := range site.Families {
			port := uint16(1000 + len(services))
			name := front.Name + "-" + back.Name
			backend := r.listen(r.Backends, back.Backends[0], port)
			services = append(services, service(name, at(port, front.VIPs[0]), at(port, back.Backends[0])))
			calls = append(calls, func() {
				up, down := r.call(r.listen(r.Clients, front.Clients[0], 0), vip(front, port), backend)
				up.name, down.name = name+" up", name+" down"
				legs = append(legs, up, down)
			})
		}
	}
	r.start(services...)
	for _, call := range calls {
		call()
	}
	return legs
}

func TestDatagramsCrossUnchanged(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		drops := node.Drops{}
		for _, l := range r.crossings() {
			t.Log(l.name)
			// Around each family's limit for one frame, and far beyond.
			for _, size := range []int{0, 1, 2, 127, 1452, 1453, 1472, 1473, 3000, 9000, 65493, 65494, max4, 0} {
				l.carry(random(size))
			}
			switch {
			case l.to.Addr().Is6() && l.from.Addr().Is6():
				l.carry(random(max6))
			case l.to.Addr().Is6(): // it fits no IPv4 packet, and must not be cut to fit
				l.sender.send(l.to, random(max4+1))
				drops["too_big"]++
				l.carry(random(10))
			}

			l.carryTrain(random(50*1200), 1200)
			l.carryTrain(random(10*500+7), 500)
			l.carryTrain(random(40*1452), 1452)
			l.carryTrain(random(60), 1)

			for _, tos := range []byte{0x01, 0x02, 0x03, 0xb8, 0xff, 0} {
				l.sender.setTOS(tos)
				l.sender.sendTrain(l.to, make([]byte, 200), 100)
				l.sender.send(l.to, make([]byte, 100))
				for range 3 {
					if got := l.arrives(make([]byte, 100)).tos; got != tos {
						t.Errorf("%s: TOS %#02x arrived as %#02x", l.name, tos, got)
					}
				}
			}
		}
		r.wantDrops(drops)
		r.wantSteered()
	})
}

// Datagrams that wait together may leave in one send only if that changes
// neither their boundaries nor their TOS.
func TestBacklogKeepsBoundariesAndTOS(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		backlog := []struct {
			size int
			tos  byte
		}{{100, 0}, {100, 0}, {100, 2}, {100, 2}, {40, 2}, {100, 2}, {200, 2}, {0, 2}, {0, 2}, {200, 2}, {200, 3}, {2000, 3}, {2000, 3}, {1, 0}}
		for _, l := range r.crossings() {
			var sent [][]byte
			r.whileStalled(func() {
				for _, d := range backlog {
					sent = append(sent, random(d.size))
					l.sender.setTOS(d.tos)
					l.sender.send(l.to, sent[len(sent)-1])
				}
			})
			for i, d := range backlog {
				if got := l.arrives(sent[i]).tos; got != d.tos {
					t.Errorf("%s: datagram %d has TOS %d, want %d", l.name, i, got, d.tos)
				}
			}
		}
	})
}

func TestReversedFragmentsArriveOnce(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		for _, l := range r.crossings() {
			if l.to.Addr() != v4.VIPs[0] && l.to.Addr() != v6.VIPs[0] {
				continue
			}
			payload := random(3000)
			pieces := r.fragments(l.sender.addr(), l.to, payload)
			slices.Reverse(pieces)
			r.inject(l.to.Addr(), pieces...)
			l.arrives(payload)
			l.carry(random(10)) // and not a second copy
		}
		r.wantDrops(nil)
		r.wantSteered()
	})
}

func TestWildcardRepliesFromTheAddressSpokenTo(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.start(service("v4", at(53, v4.Any), at(53, v4.Backends[0])), service("v6", at(53, v6.Any), at(53, v6.Backends[0])))
		for _, f := range site.Families {
			client, backend := r.listen(r.Clients, f.Clients[0], 0), r.listen(r.Backends, f.Backends[0], 53)
			var downs []leg
			for _, listen := range at(53, f.VIPs[0], f.VIPs[1], f.Front) {
				_, down := r.call(client, listen, backend)
				downs = append(downs, down)
			}
			for _, down := range downs {
				down.carry(random(100))
			}
		}
		if got := r.status().Flows; got != 6 {
			t.Errorf("two clients of three addresses each make %d flows, want 6", got)
		}
		r.wantSteered()
	})
}

const side = "side"

// addSideLink lays a second cable from the node to ns, and returns the far
// end's addresses, IPv4 first.
func (r *rig) addSideLink(ns *netlab.NS) []netip.Addr {
	r.t.Helper()
	r.must(netlab.Veth{
		A: netlab.End{NS: r.Node, Name: side, Addrs: []string{"203.0.113.129/25", "2001:db8:5::1/64"}},
		B: netlab.End{NS: ns, Name: side, Addrs: []string{"203.0.113.130/25", "2001:db8:5::2/64"}},
	}.Create())
	r.must(ns.SetFeatures(side, true, netlab.GRO))
	return []netip.Addr{netip.MustParseAddr("203.0.113.130"), netip.MustParseAddr("2001:db8:5::2")}
}

func host(addr netip.Addr) string { return netip.PrefixFrom(addr, addr.BitLen()).String() }

// wantSideLink checks that l's datagrams leave the node by the side link.
func (r *rig) wantSideLink(l leg, far *netlab.NS) {
	r.t.Helper()
	const count, size = 20, 1000
	before := r.link(far, side).Statistics.RxBytes
	for range count {
		l.carry(random(size))
	}
	r.eventually(fmt.Sprintf("the side link to count the datagrams for %s", l.receiver.addr()), func() bool {
		return r.link(far, side).Statistics.RxBytes-before >= count*size
	})
}

// The client's packets come in by one link, and its route leads out by another.
func TestReplyFollowsTheRouteToTheClient(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		gateways := r.addSideLink(r.Clients)
		r.start(service("v4", at(53, v4.VIPs[0]), at(53, v4.Backends[0])), service("v6", at(53, v6.Any), at(53, v6.Backends[0])))
		for i, f := range site.Families {
			r.must(r.Node.SetRoutes(netlab.Route{To: host(f.Clients[1]), Via: gateways[i].String()}))
			_, down := r.call(r.listen(r.Clients, f.Clients[1], 0), vip(f, 53), r.listen(r.Backends, f.Backends[0], 53))
			r.wantSideLink(down, r.Clients)
		}
	})
}

func TestUpstreamAddressesAreUsed(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4, "upstream_addresses = "+list(v4.VIPs[1])), r.echoService(v6, "upstream_addresses = "+list(v6.VIPs[1])))
		for _, f := range site.Families {
			flow := r.open(1, vip(f, echoPort), small)[0]
			r.exchange(20, flow)
			if got := flow.Path.From.Addr(); got != f.VIPs[1] {
				t.Errorf("the backend heard from %s, want %s", got, f.VIPs[1])
			}
		}
	})
}

// When a path's MTU falls below a train's datagrams, the kernel refuses to
// segment for it.
func TestRefusedTrainIsSentAgainSingly(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		delete(r.settings, "interfaces") // XDP on a veth would take the trains apart
		r.settings["buckets"] = "2"      // so that paths share sockets
		const size, count = 1400, 20
		var services []string
		for _, f := range site.Families {
			services = append(services,
				service("narrow-"+f.Name, at(1, f.VIPs[0]), at(1, f.Backends[0])),
				service("wide-"+f.Name, at(2, f.VIPs[0]), at(2, f.Backends[1])))
		}
		r.start(services...)
		for _, f := range site.Families {
			narrowUp, narrowDown := r.call(r.listen(r.Clients, f.Clients[0], 0), vip(f, 1), r.listen(r.Backends, f.Backends[0], 1))
			wideUp, wideDown := r.call(r.listen(r.Clients, f.Clients[1], 0), vip(f, 2), r.listen(r.Backends, f.Backends[1], 2))
			narrowUp.carryTrain(random(count*size), size)
			narrowDown.carryTrain(random(count*size), size)

			r.must(r.Node.SetRoutes(
				netlab.Route{To: host(f.Backends[0]), Dev: site.Back, MTU: 1280},
				netlab.Route{To: host(f.Clients[0]), Dev: site.Front, MTU: 1280}))
			for range 3 {
				narrowUp.carryTrain(random(count*size), size)
				narrowDown.carryTrain(random(count*size), size)
			}

			for _, l := range []leg{wideUp, wideDown} {
				r.must(numbered.SetOption(l.receiver.UDPConn, unix.SOL_UDP, unix.UDP_GRO, 1))
				l.sender.sendTrain(l.to, random(count*size), size)
				if got := len(l.receiver.receive().payload); got != count*size {
					t.Errorf("%s %s: a train for another path arrived in pieces, the first of %d bytes", f.Name, l.name, got)
				}
			}
		}
		r.wantDrops(nil)
	})
}
