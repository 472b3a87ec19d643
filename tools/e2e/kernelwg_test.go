//go:build kernelwg

package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"weir/tools/internal/numbered"
	"weir/tools/internal/swarm"
)

// These tests need the kernel's WireGuard. "make test-kernel" runs them.

// addKernelClient is addClient with a device of the kernel's.
func (g *gateway) addKernelClient(port uint16, keys ...string) *client {
	r := g.r
	r.t.Helper()
	c := &client{wgDevice: newWGDevice(r, r.Clients), gateway: g, port: port, own: g.nextHost(), there: g.nextHost()}
	g.addPeer(c.key.Public(), prefixList(c.own), keys...)
	r.run(r.Clients, "ip", "link", "add", c.name, "type", "wireguard")
	c.wg("set", "private-key", r.keyFile(c.key), "listen-port", fmt.Sprint(port))
	r.must(r.Clients.SetUp(c.name))
	r.must(r.Clients.AddAddrs(c.name, host(c.own[0]), host(c.own[1])))
	c.set("allowed-ips", prefixList(c.there))
	c.route(c.there...)
	r.must(r.Node.AddAddrs("lo", host(c.there[0]), host(c.there[1])))
	r.echo(r.Node, at(echoPort, c.there...)...)
	return c
}

func TestKernelWireGuardInBothRoles(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		preshared := swarm.PrivateKey("preshared", 0)
		// The kernel knows no endpoint for the second, so only weir can initiate.
		caller := g.addKernelClient(1001, "PresharedKey = "+preshared.String())
		caller.set("endpoint", g.endpoint().String(), "preshared-key", r.keyFile(preshared))
		callee := g.addKernelClient(1002, fmt.Sprint("Endpoint = ", netip.AddrPortFrom(v6.Clients[0], 1002)))
		r.start(g.table())
		call := func(c *client) {
			r.run(r.Node, "ping", "-n", "-q", "-c", "1", "-w", "20", "-I", c.there[0].String(), c.own[0].String())
		}
		r.ping(r.Clients, caller.there[0])
		call(callee)

		for _, c := range []*client{caller, callee} {
			r.ping(r.Clients, c.there[1])
			for _, size := range []int{numbered.MinSize, 1372} {
				r.exchange(64, c.flows(numbered.Shape{Size: size, Window: 32, Train: 16})...)
			}
			if p := c.seen(); p.Handshakes != 1 {
				t.Errorf("%s shook hands %d times, want once", c.name, p.Handshakes)
			}
		}
		r.iperf(r.Clients, r.Node, netip.AddrPortFrom(caller.there[0], iperfPort))
		r.iperf(r.Clients, r.Node, netip.AddrPortFrom(callee.there[1], iperfPort), "-R")
		r.wantSteered()

		// Each renews its keys in the role that it has not had.
		callee.rekey()
		r.exchange(20, callee.flows(small)...)
		g.rekey()
		call(caller)
		r.exchange(20, caller.flows(small)...)
	})
}
