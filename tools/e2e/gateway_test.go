package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/swarm"
)

const wgPort = 51820

// gateway is one of weir's tunnels. Its addresses inside are host 1 of
// 198.18.N.0 and fd00:N::, where N is 64 times its number on the node.
type gateway struct {
	wgDevice
	number  int
	port    uint16
	file    strings.Builder
	hosts   int                // addresses given out
	clients map[string]*client // by public key
}

// newGateway begins a wg-quick file, with more keys for its [Interface].
func (r *rig) newGateway(number int, keys ...string) *gateway {
	r.t.Helper()
	g := &gateway{wgDevice: newWGDevice(r, r.Node), number: number, port: wgPort + uint16(number), hosts: 1, clients: map[string]*client{}}
	own := g.host(1)
	fmt.Fprintf(&g.file, "[Interface]\nPrivateKey = %s\nListenPort = %d\nAddress = %s/18, %s/64\n%s\n",
		g.key, g.port, own[0], own[1], strings.Join(keys, "\n"))
	return g
}

// host is the nth address inside the tunnel, in IPv4 and in IPv6.
func (g *gateway) host(n int) []netip.Addr {
	n += g.number << 14
	return []netip.Addr{
		netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}),
		netip.MustParseAddr(fmt.Sprintf("fd00:%d::%x", g.number<<6, n)),
	}
}

func (g *gateway) nextHost() []netip.Addr {
	g.hosts++
	return g.host(g.hosts)
}

func prefixList(addrs []netip.Addr) string { return host(addrs[0]) + "," + host(addrs[1]) }

func (g *gateway) addPeer(key swarm.Key, allowed string, keys ...string) {
	fmt.Fprintf(&g.file, "[Peer]\nPublicKey = %s\nAllowedIPs = %s\n%s\n", key, allowed, strings.Join(keys, "\n"))
}

// table writes the file and returns the [[tunnel]] that names it.
func (g *gateway) table() string {
	return fmt.Sprintf("[[tunnel]]\nconfig = %q\n", g.r.write(g.name+".conf", g.file.String()))
}

func (g *gateway) endpoint() netip.AddrPort { return vip(v4, g.port) }

func (g *gateway) peers() []node.Peer {
	g.r.t.Helper()
	return ask[[]node.Peer](g.r, "peer", "list", "--tunnel", g.name)
}

func (g *gateway) peer(key swarm.Key) node.Peer {
	g.r.t.Helper()
	return ask[node.Peer](g.r, "peer", "show", "--tunnel", g.name, key.String())
}

// wantOneHandshakeEach checks that no peer had to shake hands again.
func (g *gateway) wantOneHandshakeEach() {
	g.r.t.Helper()
	for _, p := range g.peers() {
		if p.Handshakes > 1+g.clients[p.PublicKey].retries() {
			g.r.t.Fatalf("peer %s shook hands %d times, want once", p.PublicKey, p.Handshakes)
		}
	}
}

// client is a wireguard-go peer of a gateway. All run in one namespace, so each
// has its own addresses on the node to talk to: they select its device.
type client struct {
	wgDevice
	gateway    *gateway
	process    server
	port       uint16
	own, there []netip.Addr // IPv4 and IPv6
}

// addClient starts wireguard-go, and adds it to the file with more keys. With
// a valid endpoint it can initiate.
func (g *gateway) addClient(endpoint netip.AddrPort, keys ...string) *client {
	r := g.r
	r.t.Helper()
	c := &client{wgDevice: newWGDevice(r, r.Clients), gateway: g, own: g.nextHost(), there: g.nextHost()}
	c.port = uint16(1000*(1+g.number) + g.hosts%1000)
	g.addPeer(c.key.Public(), prefixList(c.own), keys...)
	g.clients[c.public()] = c
	c.process = r.wireguardGo(c.wgDevice, c.port, c.own...)
	c.set("allowed-ips", prefixList(c.there))
	if endpoint.IsValid() {
		c.set("endpoint", endpoint.String())
	}
	c.route(c.there...)
	r.must(r.Node.AddAddrs("lo", host(c.there[0]), host(c.there[1])))
	r.echo(r.Node, at(echoPort, c.there...)...)
	return c
}

// retries counts the initiations that wireguard-go has repeated. It arms the
// timer for that after sending, so a quick response may fail to stop it.
func (c *client) retries() int {
	if c == nil {
		return 0
	}
	return strings.Count(c.process.printed(), "Handshake did not complete")
}

// set changes what the client knows of its gateway.
func (c *client) set(args ...string) {
	c.r.t.Helper()
	c.wg("set", append([]string{"peer", c.gateway.public()}, args...)...)
}

// seen is the client as its gateway sees it.
func (c *client) seen() node.Peer {
	c.r.t.Helper()
	return c.gateway.peer(c.key.Public())
}

// flows opens a numbered flow of each family through the tunnel.
func (c *client) flows(shape numbered.Shape) (flows []*numbered.Flow) {
	c.r.t.Helper()
	for _, to := range at(echoPort, c.there...) {
		flow := numbered.NewFlow(c.r.dial(to), shape)
		c.r.exchange(1, flow)
		flows = append(flows, flow)
	}
	return flows
}

// addClients adds n clients, and returns a function that opens their flows
// once weir runs.
func (g *gateway) addClients(n int) (open func() []*numbered.Flow) {
	g.r.t.Helper()
	var clients []*client
	for i := range n {
		clients = append(clients, g.addClient([]netip.AddrPort{vip(v4, g.port), vip(v6, g.port)}[i%2]))
	}
	return func() (flows []*numbered.Flow) {
		g.r.t.Helper()
		for _, c := range clients {
			flows = slices.Concat(flows, c.flows(small))
		}
		return flows
	}
}

// rekey makes a device drop its keys, as a change of private key does, so that
// it initiates with its next packet.
func (d wgDevice) rekey() {
	d.r.t.Helper()
	time.Sleep(50 * time.Millisecond) // the least between a peer's initiations is 20 ms
	d.wg("set", "private-key", d.r.keyFile(swarm.PrivateKey(d.name, 1)))
	d.wg("set", "private-key", d.r.keyFile(d.key))
}

func (d wgDevice) setPort(port uint16) {
	d.r.t.Helper()
	d.wg("set", "listen-port", strconv.Itoa(int(port)))
}

// crowd is many light peers of a gateway, whose packets the test makes itself.
type crowd struct {
	*swarm.Swarm
	r       *rig
	gateway *gateway
	addrs   [][]netip.Addr
}

func (g *gateway) addCrowd(n int) *crowd {
	g.r.t.Helper()
	s, err := swarm.New(fmt.Sprint(g.name, " from ", g.hosts), n, g.key.Public())
	g.r.must(err)
	c := &crowd{Swarm: s, r: g.r, gateway: g}
	for i := range n {
		c.addrs = append(c.addrs, g.nextHost())
		g.addPeer(s.PublicKey(i), prefixList(c.addrs[i]))
	}
	return c
}

// connect makes every peer shake hands, through a socket that it returns.
func (c *crowd) connect(to netip.AddrPort) socket {
	c.r.t.Helper()
	s := c.r.wrap(c.r.dial(to))
	ctx, cancel := context.WithTimeout(c.r.t.Context(), time.Minute)
	defer cancel()
	c.r.must(c.Connect(ctx, s.UDPConn))
	return s
}

// send sends an IP packet as peer i, on a socket from connect.
func (c *crowd) send(s socket, i int, packet []byte) {
	c.r.t.Helper()
	_, err := s.Write(c.Seal(nil, i, packet))
	c.r.must(err)
}

// receive returns the next message that is not a keepalive, and its datagram.
func (c *crowd) receive(s socket) (swarm.Message, datagram) {
	c.r.t.Helper()
	for {
		d := s.receive()
		m, err := c.Receive(d.payload)
		c.r.must(err)
		if m.Kind != swarm.Data || len(m.Packet) > 0 {
			return m, d
		}
	}
}

// tbf limits what the node sends on dev, with a queue that never overflows.
func (r *rig) tbf(ns *netlab.NS, dev, rate string) {
	r.t.Helper()
	r.run(ns, "tc", "qdisc", "add", "dev", dev, "root", "tbf", "rate", rate, "burst", "128k", "limit", "1g")
}
