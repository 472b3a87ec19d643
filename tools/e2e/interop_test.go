package e2e

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"weir/internal/netlab"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
	"weir/tools/internal/swarm"
)

// In each test here, the other end is the wireguard-go binary.

func TestTunnelCarriesPingAndIperf(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		preshared := swarm.PrivateKey("preshared", 0)
		// One initiates over IPv4. The other is called by weir, over IPv6.
		caller, callee := g.addClient(g.endpoint(), "PresharedKey = "+preshared.String()), g.addClient(netip.AddrPort{})
		caller.set("preshared-key", r.keyFile(preshared))
		fmt.Fprintln(&g.file, "Endpoint =", netip.AddrPortFrom(v6.Clients[0], callee.port))
		r.start(g.table())
		r.ping(r.Clients, caller.there[0])
		r.run(r.Node, "ping", "-n", "-q", "-c", "1", "-w", "20", "-I", callee.there[0].String(), callee.own[0].String())

		for _, c := range []*client{caller, callee} {
			for _, there := range c.there {
				r.ping(r.Clients, there)
				r.iperf(r.Clients, r.Node, netip.AddrPortFrom(there, iperfPort))
				r.iperf(r.Clients, r.Node, netip.AddrPortFrom(there, iperfPort), "-R")
			}
			// Trains, for coalescing and segmentation at the TUN, up to the padding's edge.
			for _, size := range []int{numbered.MinSize, 100, 1371, 1372} {
				r.exchange(64, c.flows(numbered.Shape{Size: size, Window: 32, Train: 16})...)
			}
			r.exchange(4, c.flows(numbered.Shape{Size: 20_000, Window: 1})...)
			for i, own := range c.own {
				sender, receiver := r.listen(r.Node, c.there[i], 0), r.listen(r.Clients, own, 0)
				leg{"down", sender, receiver, receiver.addr(), sender.addr()}.carryTrain(random(40*1372+9), 1372)
			}

			// wireguard-go finishes one UDP checksum in 65,536 as zero, which IPv6 refuses.
			r.must(r.Clients.SetFeatures(c.name, false, netlab.TxChecksum))
			for _, there := range at(iperfPort, c.there...) {
				r.iperf(r.Clients, r.Node, there, "-u")
				r.iperf(r.Clients, r.Node, there, "-u", "-R")
			}
			if p := c.seen(); p.Handshakes > 1+c.retries() || p.Rx.Bytes == 0 || p.Tx.Bytes == 0 || time.Since(p.LastHandshake) > 2*time.Minute {
				t.Errorf("weir shows %+v, want one recent handshake and traffic both ways", p)
			}
		}
		r.wantSteered()
	})
}

func TestRekeyByEitherEnd(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		c := g.addClient(g.endpoint())
		r.start(g.table())
		flows := c.flows(small)
		// More rounds than a peer has slots for keys.
		const rounds = 4
		for range rounds {
			c.rekey()
			r.exchange(1, flows...)
			r.exchange(20, flows...)

			g.rekey()
			r.run(r.Node, "ping", "-n", "-q", "-c", "1", "-w", "20", "-I", c.there[0].String(), c.own[0].String())
			r.exchange(20, flows...)
		}
		if got := c.seen().Handshakes; got < 1+2*rounds || got > 1+2*rounds+c.retries() {
			t.Errorf("%d handshakes, want %d", got, 1+2*rounds)
		}
	})
}

func TestRoamingByEitherEnd(t *testing.T) {
	each(t, socketModes, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		// IPv6 first: going from IPv4 to IPv6, wireguard-go misaddresses a batch.
		c := g.addClient(vip(v6, g.port))
		r.start(g.table())
		flows := c.flows(small)
		// Enough ports that a hash of them would pick another worker.
		for i := range uint16(8) {
			f, port := []site.Family{v6, v4}[i/4], 4000+i
			c.setPort(port)
			c.set("endpoint", netip.AddrPortFrom(f.VIPs[i%2], g.port).String())
			r.exchange(20, flows...)
			if got := c.seen().Endpoint; got.Port() != port || !slices.Contains(f.Clients[:], got.Addr()) {
				t.Errorf("the endpoint is %s, want port %d of a client's %s address", got, port, f.Name)
			}
		}

		g.setPort(g.port + 100)
		r.run(r.Node, "ping", "-n", "-q", "-c", "1", "-w", "20", "-I", c.there[0].String(), c.own[0].String())
		r.exchange(20, flows...)
		g.wantOneHandshakeEach()
		r.wantSteered()
	})
}

// storm sends initiations from strangers until the responder asks for cookies,
// as it then does for a second.
func storm(s socket, to netip.AddrPort, strangers *swarm.Swarm) bool {
	var train []byte
	for i := range strangers.Len() {
		train = strangers.Initiation(train, i, time.Now())
	}
	for more := true; more; { // replies to the last storm
		_, more = s.poll(time.Millisecond)
	}
	for range 200 {
		for range 20 {
			_, _, _ = s.WriteMsgUDPAddrPort(train, numbered.Segment(device.MessageInitiationSize), to)
		}
		if d, ok := s.poll(20 * time.Millisecond); ok && d.payload[0] == device.MessageCookieReplyType {
			return true
		}
	}
	return false
}

// underLoad passes messages between an initiator and a responder, which it puts
// under load before each initiation. stop returns the handshake's messages.
func (r *rig) underLoad(middle, stormer socket, responder netip.AddrPort, key swarm.Key) (stop func() []string) {
	r.t.Helper()
	strangers, err := swarm.New("strangers", 50, key)
	r.must(err)
	var seen []string
	var initiator netip.AddrPort
	var running sync.WaitGroup
	running.Go(func() {
		for {
			d, ok := middle.poll(time.Minute)
			if !ok {
				return
			}
			switch d.payload[0] {
			case device.MessageInitiationType:
				if !storm(stormer, responder, strangers) {
					seen = append(seen, "(the responder was not under load)")
				}
				if mac2 := d.payload[len(d.payload)-16:]; bytes.Equal(mac2, make([]byte, 16)) {
					seen = append(seen, "initiation")
				} else {
					seen = append(seen, "initiation with cookie")
				}
			case device.MessageCookieReplyType:
				seen = append(seen, "cookie")
			case device.MessageResponseType:
				seen = append(seen, "response")
			}
			to := initiator
			if d.from != responder {
				initiator, to = d.from, responder
			}
			_, _ = middle.WriteToUDPAddrPort(d.payload, to)
		}
	})
	return func() []string {
		_ = middle.Close()
		running.Wait()
		return seen
	}
}

func TestCookieExchange(t *testing.T) {
	t.Parallel()
	// The initiator uses its cookie at the next retry, five seconds later.
	check := func(r *rig, ping func(), stop func() []string) {
		defer stop()
		ping()
		// Load may lapse, or fill the responder's queue, and so add a round.
		got := strings.Join(stop(), ", ")
		if !strings.Contains(got, "initiation, cookie, initiation with cookie") || !strings.HasSuffix(got, "initiation with cookie, response") {
			r.t.Errorf("the handshake went: %s", got)
		}
	}
	t.Run("weir responds", func(t *testing.T) {
		t.Parallel()
		r := newRig(t, tuned)
		g, middle := r.newGateway(0), r.listen(r.Clients, v4.Clients[1], 9)
		c := g.addClient(middle.addr())
		r.start(g.table())
		check(r, func() { r.ping(r.Clients, c.there[0]) },
			r.underLoad(middle, r.listen(r.Clients, v4.Clients[0], 9), g.endpoint(), g.key.Public()))
	})
	t.Run("weir initiates", func(t *testing.T) {
		t.Parallel()
		r := newRig(t, tuned)
		g, middle := r.newGateway(0), r.listen(r.Clients, v4.Clients[1], 9)
		c := g.addClient(netip.AddrPort{}, fmt.Sprint("Endpoint = ", middle.addr()))
		r.start(g.table())
		check(r, func() {
			r.run(r.Node, "ping", "-n", "-q", "-c", "1", "-w", "40", "-I", c.there[0].String(), c.own[0].String())
		}, r.underLoad(middle, r.listen(r.Clients, v4.Clients[0], 9), netip.AddrPortFrom(v4.Clients[0], c.port), c.key.Public()))
	})
}

func TestStockToolsManageARunningTunnel(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	g := r.newGateway(0)
	c := g.addClient(g.endpoint())
	r.start(g.table())
	flows := c.flows(small)

	fields := strings.Fields(strings.Split(g.wg("show", "dump"), "\n")[1])
	if fields[0] != c.public() || !strings.HasSuffix(fields[2], fmt.Sprint(":", c.port)) || slices.Contains(fields[4:7], "0") {
		t.Errorf("wg show gives %q, want the peer with its endpoint, handshake and traffic", fields)
	}

	saved := r.write("saved.conf", g.wg("showconf")+"\n")
	g.wg("syncconf", saved)
	r.exchange(10, flows...)
	g.wantOneHandshakeEach()

	control, err := wgctrl.New()
	r.must(err)
	defer control.Close()
	r.must(control.ConfigureDevice(g.name, wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: wgtypes.Key(c.key.Public()), Remove: true}}}))
	dev, err := control.Device(g.name)
	r.must(err)
	if len(dev.Peers) != 0 || dev.PublicKey.String() != g.public() || dev.ListenPort != int(g.port) {
		t.Errorf("wgctrl sees key %s, port %d and %d peers after removing the only one", dev.PublicKey, dev.ListenPort, len(dev.Peers))
	}
	revoked := r.listen(r.Clients, c.own[0], 0)
	revoked.send(at(echoPort, c.there...)[0], random(100))
	revoked.expectSilence()

	g.wg("setconf", saved)
	c.rekey()
	r.exchange(1, flows...)
	r.exchange(10, flows...)
}

func TestTunnelsRunBesideAService(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		first, second := r.newGateway(0), r.newGateway(1)
		openFirst, openSecond := first.addClients(2), second.addClients(2)
		r.start(first.table(), second.table(), r.echoService(v4))
		finish := r.load(slices.Concat(openFirst(), openSecond(), r.open(8, vip(v4, echoPort), small))...)
		r.eventually("traffic", func() bool { return first.peers()[0].Rx.Packets > 200 })
		r.wantSteered()

		r.shuffle(200)
		for _, worker := range []string{"0", "1", "0", "1"} {
			r.cli("worker", "drain", worker)
			r.cli("worker", "enable", worker)
		}
		finish()
		first.wantOneHandshakeEach()
		second.wantOneHandshakeEach()
		if drops := r.status().Drops; drops.Total() != drops["no_peer"] { // the kernel's own multicast
			t.Errorf("drops: %v", drops)
		}
	})
}
