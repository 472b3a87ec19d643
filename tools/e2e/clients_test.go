package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/quicfile"
	"weir/tools/internal/site"
)

func TestDigAgainstDnsmasq(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		const queries = 60
		long := strings.Repeat(","+strings.Repeat("x", 250), 12)
		for _, addr := range v4.Backends {
			r.spawn(r.Backends, exec.Command(labtest.NeedProgram(t, "dnsmasq"),
				"--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--edns-packet-max=4096",
				"--bind-interfaces", "--listen-address="+addr.String(),
				"--address=/who.example/"+addr.String(), "--txt-record=long.example"+long), "started")
		}
		r.start(service("dns", at(53, v4.VIPs[0], v6.VIPs[0]), at(53, v4.Backends[:]...), `protocol = "dns"`))
		batch := r.write("queries", strings.Repeat("who.example\n", queries))
		for _, f := range site.Families {
			dig := func(args ...string) string {
				return r.run(r.Clients, "dig", append([]string{"-r", "@" + f.VIPs[0].String(), "+short", "+tries=1", "+timeout=20", "+ignore"}, args...)...)
			}
			answers, total := dig("-f", batch), 0
			for _, addr := range v4.Backends {
				n := strings.Count(answers, addr.String()+"\n")
				if total += n; n == 0 {
					t.Errorf("%s: backend %s answered nothing", f.Name, addr)
				}
			}
			if total != queries {
				t.Errorf("%s: %d of %d queries were answered:\n%s", f.Name, total, queries, answers)
			}
			if got := strings.Count(dig("+bufsize=4096", "long.example", "TXT"), "x"); got != 3000 {
				t.Errorf("%s: the long answer has %d of its 3,000 bytes", f.Name, got)
			}
		}
		r.wantDrops(nil)
		r.wantSteered()
	})
}

func TestQUICTransfer(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		identity, err := quicfile.NewIdentity()
		r.must(err)
		backends := at(443, v4.Backends[0], v6.Backends[0])
		for _, addr := range backends {
			conn, err := r.Backends.ListenUDP(addr)
			r.must(err)
			stop, err := identity.Serve(conn)
			r.must(err)
			t.Cleanup(stop)
		}
		r.start(service("quic", at(443, v4.VIPs[0], v6.VIPs[0]), backends, `protocol = "quic"`))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for _, f := range site.Families {
			for range 2 {
				r.must(identity.Transfer(ctx, r.listen(r.Clients, f.Clients[0], 0).UDPConn, vip(f, 443), 4<<20))
			}
		}
		r.wantSteered()
	})
}

func TestIperfThroughRelayedWireGuard(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		near, far := netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("198.18.0.1")
		client, server := newWGDevice(r, r.Clients), newWGDevice(r, r.Backends)
		r.start(service("vpn", at(wgPort, v4.VIPs[0]), at(wgPort, v4.Backends[0]), `protocol = "wireguard"`))
		r.wireguardGo(server, wgPort, far)
		r.wireguardGo(client, wgPort, near)
		server.wg("set", "peer", client.public(), "allowed-ips", host(near))
		client.wg("set", "peer", server.public(), "allowed-ips", host(far), "endpoint", fmt.Sprint(vip(v4, wgPort)))
		server.route(near)
		client.route(far)

		r.settle(at(wgPort, v4.Clients[0]), func() { r.ping(r.Clients, far) })
		r.iperf(r.Clients, r.Backends, netip.AddrPortFrom(far, iperfPort))
		r.iperf(r.Clients, r.Backends, netip.AddrPortFrom(far, iperfPort), "-R")
		r.wantSteered()
	})
}
