package e2e

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"

	"weir/tools/internal/node"
	"weir/tools/internal/quicfile"
	"weir/tools/internal/site"
)

const unprobed = `health = "none"`

// wantOneBackend checks that a service has at least some flows, all on one backend.
func wantOneBackend(t *testing.T, flows []node.Flow, least int) {
	t.Helper()
	if len(flows) < least || slices.ContainsFunc(flows, func(f node.Flow) bool { return f.Backend.Addr() != flows[0].Backend.Addr() }) {
		t.Fatalf("want %d flows on one backend: %+v", least, flows)
	}
}

func TestWireGuardRoamsToItsOwnBackend(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		near, far := netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("198.18.0.1")
		client, server := newWGDevice(r, r.Clients), newWGDevice(r, r.Backends)
		twin := newWGDevice(r, r.Backends)
		twin.key = server.key
		r.wireguardGo(client, 1000, near)
		for i, d := range []wgDevice{server, twin} {
			r.wireguardGo(d, wgPort+uint16(i))
			d.wg("set", "peer", client.public(), "allowed-ips", host(near))
		}
		r.must(r.Backends.AddAddrs("lo", host(far)))
		r.start(service("vpn", at(wgPort, v4.VIPs[0]), append(at(wgPort, v4.Backends[0]), at(wgPort+1, v4.Backends[0])...), `protocol = "wireguard"`))
		client.wg("set", "peer", server.public(), "allowed-ips", host(far), "endpoint", fmt.Sprint(vip(v4, wgPort)), "persistent-keepalive", "60")
		client.route(far)
		r.eventually("a handshake", func() bool { return len(r.flows()) > 0 })
		chosen := []wgDevice{server, twin}[r.flows()[0].Backend.Port()-wgPort]
		chosen.route(near)
		r.settle(at(1000, v4.Clients[0]), func() { r.ping(r.Clients, far) })

		client.rekey() // the new index crosses a flow that is offloaded
		r.ping(r.Clients, far)
		const moves = 10
		for i := range uint16(moves) {
			if i == moves/2 {
				r.run(r.Clients, "ip", "route", "add", host(v4.VIPs[0]), "via", v4.Front.String(), "src", v4.Clients[1].String())
			}
			client.setPort(1001 + i)
			r.ping(r.Clients, far)
		}
		flows := r.flows()
		if len(flows) <= moves || len(r.flows("--client", v4.Clients[1].String())) == 0 || slices.ContainsFunc(flows, func(f node.Flow) bool { return f.Backend != flows[0].Backend }) {
			t.Errorf("want all on one backend: %+v", flows)
		}
	})
}

func TestForgedIndexTakesNothingFromItsOwner(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		r.start(service("vpn", at(wgPort, v4.VIPs[0]), at(wgPort, v4.Backends[0]), `protocol = "wireguard"`))
		up, down := r.call(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, wgPort), r.listen(r.Backends, v4.Backends[0], wgPort))
		message := func(kind byte, size int) []byte { return append([]byte{kind, 0, 0, 0, 1, 2, 3, 4}, random(size-8)...) }
		down.carry(message(2, 92))
		forger, forged := r.listen(r.Clients, v4.Clients[1], 0), message(4, 32)
		forger.send(up.to, forged)
		if from := up.receiver.expect(forged).from; from == up.from {
			t.Errorf("the forgery reached the backend from the owner's %s", from)
		}
		down.carry(message(4, 100))
		up.carry(message(4, 100))
		forger.expectSilence()
	})
}

// rebinding is a socket behind a NAT that can forget its mapping.
type rebinding struct {
	net.PacketConn // the first
	r              *rig
	current        atomic.Pointer[net.UDPConn]
}

func (r *rig) newRebinding() *rebinding {
	first := r.listen(r.Clients, v4.Clients[0], 0).UDPConn
	b := &rebinding{PacketConn: first, r: r}
	b.current.Store(first)
	return b
}

func (b *rebinding) rebind(addr netip.Addr) {
	b.r.must(b.current.Swap(b.r.listen(b.r.Clients, addr, 0).UDPConn).Close())
}

func (b *rebinding) WriteTo(p []byte, to net.Addr) (int, error) {
	_, _ = b.current.Load().WriteTo(p, to) // lost, if the mapping has just gone
	return len(p), nil
}

func (b *rebinding) ReadFrom(p []byte) (int, net.Addr, error) {
	for {
		conn := b.current.Load()
		if n, from, err := conn.ReadFrom(p); err == nil || conn == b.current.Load() {
			return n, from, err
		}
	}
}

// lbIDs makes QUIC-LB connection IDs of one AES block, or in clear.
type lbIDs struct {
	server byte
	block  cipher.Block
}

func (lbIDs) ConnectionIDLen() int { return 1 + aes.BlockSize }

func (g lbIDs) GenerateConnectionID() (quic.ConnectionID, error) {
	id := append([]byte{aes.BlockSize, g.server}, random(aes.BlockSize-1)...)
	if g.block != nil {
		g.block.Encrypt(id[1:], id[1:])
	}
	return quic.ConnectionIDFromBytes(id), nil
}

// quicCall is a connection through weir to one of three quic-go servers.
type quicCall struct {
	r      *rig
	ctx    context.Context
	nat    *rebinding
	conn   *quic.Conn
	stream *quic.Stream
}

// callQUIC gives server i the connection IDs of ids(i), which may be nil.
func (r *rig) callQUIC(ids func(i int) quic.ConnectionIDGenerator, table string) *quicCall {
	identity, err := quicfile.NewIdentity()
	r.must(err)
	for i, addr := range v4.Backends {
		stop, err := identity.ServeWith(r.listen(r.Backends, addr, 443).UDPConn, ids(i))
		r.must(err)
		r.t.Cleanup(stop)
	}
	r.start(table)
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	r.t.Cleanup(cancel)
	c := &quicCall{r: r, ctx: ctx, nat: r.newRebinding()}
	c.conn, err = identity.Dial(ctx, &quic.Transport{Conn: c.nat}, vip(v4, 443))
	r.must(err)
	r.t.Cleanup(func() { _ = c.conn.CloseWithError(0, "") })
	c.stream, err = c.conn.OpenStreamSync(ctx)
	r.must(err)
	r.settle([]netip.AddrPort{c.nat.LocalAddr().(*net.UDPAddr).AddrPort()}, func() { c.echo(100) })
	return c
}

func (c *quicCall) echo(size int) {
	c.r.t.Helper()
	c.r.must(c.stream.SetDeadline(time.Now().Add(patience)))
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { _, _ = c.stream.Write(make([]byte, size)) }) // the read notices a failure
	_, err := io.ReadFull(c.stream, make([]byte, size))
	c.r.must(err)
}

func TestQUICSurvivesRebinding(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		c := r.callQUIC(func(int) quic.ConnectionIDGenerator { return nil },
			service("quic", at(443, v4.VIPs[0]), at(443, v4.Backends[:]...), `protocol = "quic"`))
		for range 16_000 { // after 5,000 to 15,000 packets quic-go takes another connection ID
			c.echo(1)
		}
		for _, addr := range []netip.Addr{v4.Clients[0], v4.Clients[1]} {
			c.nat.rebind(addr)
			c.echo(100_000)
		}
		wantOneBackend(t, r.flows(), 3)
	})
}

func TestQUICMigratesUnderQUICLB(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		var block cipher.Block
		key, lb := random(aes.BlockSize), "server_id_length = 1, nonce_length = 15"
		if r.mode != poolModes[1] {
			block, _ = aes.NewCipher(key)
			lb += ", key = " + quote(hex.EncodeToString(key))
		}
		table := fmt.Sprintf("[[service]]\nname = 'quic'\nprotocol = 'quic'\nlisten = %s\nquic_lb = { %s }\nbackends = [", quote(vip(v4, 443)), lb)
		for i, addr := range at(443, v4.Backends[:]...) {
			table += fmt.Sprintf("{ address = %s, server_id = '%02x' },", quote(addr), i)
		}
		c := r.callQUIC(func(i int) quic.ConnectionIDGenerator { return lbIDs{byte(i), block} }, table+"]\n")
		c.nat.rebind(v4.Clients[0])
		c.echo(100_000)

		path, err := c.conn.AddPath(&quic.Transport{Conn: r.listen(r.Clients, v4.Clients[1], 0).UDPConn})
		r.must(err)
		r.must(path.Probe(c.ctx))
		r.must(path.Switch())
		c.echo(100_000)
		wantOneBackend(t, r.flows(), 3)
		if moved := r.flows("--client", v4.Clients[1].String()); moved[0].Up.Bytes < 90_000 {
			t.Errorf("the new path carried %+v", moved)
		}
	})
}

func TestIPsecPortsReachOneBackendFromOneAddress(t *testing.T) {
	each(t, poolModes[:1], func(t *testing.T, r *rig) {
		r.start(service("ipsec", append(at(500, v4.VIPs[0]), vip(v4, 4500)), at(500, v4.Backends[:]...),
			`protocol = "ipsec"`, "upstream_addresses = "+list(v4.Back, v4.VIPs[1])))
		const calls = 40
		for i := range calls {
			r.listen(r.Clients, v4.Clients[0], 0).send(vip(v4, []uint16{500, 4500}[i%2]), random(100))
		}
		r.eventually("the flows", func() bool { return len(r.flows()) == calls })
		flows := r.flows()
		wantOneBackend(t, flows, calls)
		for _, f := range flows {
			if f.Backend.Port() != f.Listen.Port() || f.Upstream.Addr() != flows[0].Upstream.Addr() {
				t.Errorf("%+v goes to another port, or from another address than %s", f, flows[0].Upstream)
			}
		}
	})
}

func TestOnlyQUICIsNeverFragmented(t *testing.T) {
	each(t, poolModes, func(_ *testing.T, r *rig) {
		var listen [2][]netip.AddrPort
		var tables []string
		for i, protocol := range []string{"wireguard", "quic"} {
			for _, f := range site.Families {
				port := uint16(1 + i)
				listen[i] = append(listen[i], vip(f, port))
				tables = append(tables, service(protocol+f.Name, at(port, f.VIPs[0]), at(port, f.Backends[0]), "protocol = "+quote(protocol), unprobed))
			}
		}
		for _, dev := range []string{site.Front, site.Back} {
			r.must(r.Node.SetMTU(dev, 1400))
		}
		r.must(r.Clients.SetMTU(site.Eth, 1400))
		r.must(r.Backends.SetMTU(site.Eth, 1400))
		r.start(tables...)
		tooBig := 0
		for i := range listen {
			for j, f := range site.Families {
				up, down := r.call(r.listen(r.Clients, f.Clients[0], 0), listen[i][j], r.listen(r.Backends, f.Backends[0], listen[i][j].Port()))
				for _, l := range []leg{up, down} {
					if large := random(1420); i == 0 {
						l.carry(large)
					} else {
						l.sender.send(l.to, large)
						tooBig++
					}
					l.carry(random(1352))
				}
			}
		}
		r.wantDrops(node.Drops{"too_big": tooBig})
	})
}
