package e2e

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/site"
)

func TestDnsdistSeesTheClient(t *testing.T) {
	each(t, poolModes[:2], func(t *testing.T, r *rig) {
		config := r.write("dnsdist.conf", fmt.Sprintf(`
setSecurityPollSuffix("")
setLocal("%s:53")
setACL({"0.0.0.0/0", "::/0"})
setProxyProtocolACL({"%s"})
addAction(AllRule(), LuaAction(function(dq)
	local seen = dq.remoteaddr:toStringWithPort() .. "-" .. dq.localaddr:toStringWithPort()
	return DNSAction.Spoof, seen:gsub("[^%%w]", "_") .. ".example"
end))`, v4.Backends[0], v4.Back))
		r.spawn(r.Backends, exec.Command(labtest.NeedProgram(t, "dnsdist"), "--supervised", "--disable-syslog", "-C", config), "Listening on")
		r.start(service("dns", at(53, v4.VIPs[0], v6.VIPs[0]), at(53, v4.Backends[0]), `protocol = "dns"`, "proxy_protocol = true", unprobed))
		for _, f := range site.Families {
			client := netip.AddrPortFrom(f.Clients[1], 5300)
			want := strings.NewReplacer(".", "_", ":", "_", "[", "_", "]", "_").Replace(fmt.Sprint(client, "_", vip(f, 53))) + ".example.\n"
			if got := r.run(r.Clients, "dig", "-r", "-b", fmt.Sprint(client.Addr(), "#5300"), "@"+f.VIPs[0].String(), "+short", "+timeout=20", "who.example", "CNAME"); got != want {
				t.Errorf("dnsdist saw %q, want %q", got, want)
			}
		}
		if left := r.flows(); len(left) != 0 {
			t.Errorf("answered queries have flows: %+v", left)
		}
	})
}

func proxyHeader(client, listen netip.AddrPort) []byte {
	kind := []byte{0x21, 0x22, 0, 36}
	if client.Addr().Is4() {
		kind = []byte{0x21, 0x12, 0, 12}
	}
	ports := binary.BigEndian.AppendUint32(nil, uint32(client.Port())<<16|uint32(listen.Port()))
	return slices.Concat([]byte("\r\n\r\n\x00\r\nQUIT\n"), kind, client.Addr().AsSlice(), listen.Addr().AsSlice(), ports)
}

func TestProxyHeaderOnEveryDatagramOrTheFirst(t *testing.T) {
	each(t, poolModes, func(_ *testing.T, r *rig) {
		r.start(service("every", at(1, v4.VIPs[0], v6.VIPs[0]), at(1, v4.Backends[0]), "proxy_protocol = true"),
			service("first", at(2, v4.Any, v6.Any), at(2, v4.Backends[0]), `proxy_protocol = "first"`))
		lost := r.listen(r.Clients, v4.Clients[0], 0)
		lost.send(vip(v4, 1), []byte("nobody listens yet"))
		r.eventually("the first datagram to be relayed", func() bool { up, _ := r.relayed(); return up == 1 })
		every, first := r.listen(r.Backends, v4.Backends[0], 1), r.listen(r.Backends, v4.Backends[0], 2)
		lost.send(vip(v4, 1), nil)
		every.expect(proxyHeader(lost.addr(), vip(v4, 1)))

		for _, f := range site.Families {
			for _, backend := range []socket{every, first} {
				client, to := r.listen(r.Clients, f.Clients[0], 0), vip(f, backend.addr().Port())
				header := proxyHeader(client.addr(), to)
				var d datagram
				for range 6 { // more than the worker has room to copy at once
					train := random(49*1200 + 7)
					client.sendTrain(to, train, 1200)
					for part := range slices.Chunk(train, 1200) {
						if d = backend.expect(slices.Concat(header, part)); backend == first {
							header = nil
						}
					}
				}
				leg{"down", backend, client, d.from, to}.carry(random(100))
			}
		}
		r.wantDrops(nil)
	})
}
