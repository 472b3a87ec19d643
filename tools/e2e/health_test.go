package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/numbered"
	"weir/tools/internal/quicfile"
	"weir/tools/internal/swarm"
)

// poolModes has one mode for each way in which a backend's flows are ended.
var poolModes = []mode{plain, {"uring", "ebpf", "xdp"}, {"uring", "ebpf", "tc"}}

// lockstep is traffic that cannot be reordered on its way into the kernel.
var lockstep = numbered.Shape{Size: 128, Window: 1}

// pooled is an element of "weir backend list".
type pooled struct {
	Service, Address, Health, State string
	Flows                           int
	Up                              struct{ Packets int }
	LastFailure                     string `json:"last_failure"`
	LookupFailure                   string `json:"lookup_failure"`
}

func (r *rig) pool(service string) []pooled {
	r.t.Helper()
	return ask[[]pooled](r, "backend", "list", "--service", service)
}

// awaitHealth waits until a service's backends have these healths, in order.
func (r *rig) awaitHealth(service string, want ...string) (backends []pooled) {
	r.t.Helper()
	r.eventually(fmt.Sprint(service, " to be ", want), func() bool {
		backends = r.pool(service)
		return slices.EqualFunc(backends, want, func(b pooled, health string) bool { return b.Health == health })
	})
	return backends
}

// probing is a health table that is quick, but patient with a busy machine.
func probing(keys ...string) string {
	return "health = { " + strings.Join(append(keys, `interval = "100ms"`, `timeout = "20s"`), ", ") + " }"
}

// serveHTTP answers /ready on port 8080 of addr, and returns its switch.
func (r *rig) serveHTTP(addr netip.Addr) (failing *atomic.Bool) {
	r.t.Helper()
	failing = new(atomic.Bool)
	var l net.Listener
	r.must(r.Backends.Do(func() (err error) {
		l, err = net.Listen("tcp", netip.AddrPortFrom(addr, 8080).String())
		return err
	}))
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if failing.Load() || request.URL.Path != "/ready" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})}
	go func() { _ = server.Serve(l) }()
	r.t.Cleanup(func() { _ = server.Close() })
	return failing
}

var byHTTP = probing(`probe = "http"`, "port = 8080", `path = "/ready"`)

func TestProbesAgainstRealServers(t *testing.T) {
	each(t, []mode{plain}, func(t *testing.T, r *rig) {
		alive, dead := v4.Backends[0], v4.Backends[1]
		r.spawn(r.Backends, exec.Command(labtest.NeedProgram(t, "turnserver"), "-n", "--stun-only", "--no-cli", "--no-tls", "--no-dtls", "--no-tcp",
			"--listening-ip="+alive.String(), "--relay-threads=1", "--log-file=stdout",
			"--pidfile="+filepath.Join(r.dir, "turn.pid"), "--userdb="+filepath.Join(r.dir, "turn.db")), "")
		r.spawn(r.Backends, exec.Command(labtest.NeedProgram(t, "dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts",
			"--bind-interfaces", "--listen-address="+alive.String(), "--address=/who.example/192.0.2.99"), "started")
		r.spawn(r.Backends, exec.Command(labtest.NeedProgram(t, "dnsdist"), "--supervised", "--disable-syslog", "-C", r.write("dnsdist.conf",
			fmt.Sprintf(`setSecurityPollSuffix("") setLocal("%v:54") setACL({"%v"}) setProxyProtocolACL({"%[2]v"}) addAction(AllRule(), SpoofAction("192.0.2.99"))`,
				alive, v4.VIPs[1]))), "Listening on")
		identity, err := quicfile.NewIdentity()
		r.must(err)
		stop, err := identity.Serve(r.listen(r.Backends, v6.Backends[0], 443).UDPConn)
		r.must(err)
		t.Cleanup(stop)
		server, prober := newWGDevice(r, r.Backends), swarm.PrivateKey("prober", 0)
		r.wireguardGo(server, wgPort)
		server.wg("set", "peer", prober.Public().String(), "preshared-key", r.keyFile(server.key))
		r.echo(r.Backends, at(echoPort, alive)...)
		r.serveHTTP(alive)
		filler := strings.Repeat("x", numbered.MinSize)

		cases := []struct {
			name     string
			backends []netip.AddrPort
			keys     string
			failure  string // of the first backend, if it is to be down too
		}{
			{"stun", at(3478, alive, dead), "protocol = 'stun'", ""},
			{"root", at(53, alive, dead), "protocol = 'dns'", ""},
			{"name", at(53, alive, dead), probing("probe = 'dns'", "name = 'who.example'"), ""},
			{"foreign", at(53, alive, dead), probing("probe = 'dns'", "name = 'other.example'"), "DNS answer REFUSED"},
			// dnsdist wants the header, and answers only that source.
			{"proxy", at(54, alive, dead), "protocol = 'dns'\nhealth.name = 'who.example'\nproxy_protocol = true\nupstream_addresses = " + list(v4.VIPs[1]), ""},
			{"quic", at(443, v6.Backends[:2]...), "protocol = 'quic'", ""},
			{"wireguard", at(wgPort, alive), "health = { probe = 'wireguard', public_key = " + quote(server.public()) +
				", private_key_file = " + quote(r.keyFile(prober)) + ", preshared_key_file = " + quote(r.keyFile(server.key)) + " }", ""},
			{"udp", at(echoPort, alive, dead), probing("probe = 'udp'", "send = '"+filler+"ping'", "expect_hex = '70 69 6e 67'"), ""},
			{"tcp", at(9, alive, dead), probing("probe = 'tcp'", "port = 8080"), ""},
			{"http", at(9, alive, dead), byHTTP, ""},
			{"path", at(9, alive, dead), probing("probe = 'http'", "port = 8080"), "HTTP status 503"},
		}
		tables := []string{service("bare", at(999, v4.VIPs[0]), at(9, dead))}
		for i, c := range cases {
			tables = append(tables, service(c.name, at(uint16(1000+i), v4.VIPs[0]), c.backends, c.keys))
		}
		r.start(tables...)
		r.awaitHealth("bare", "unchecked")
		for _, c := range cases {
			want := []string{"up", "down"}[:len(c.backends)]
			if c.failure != "" {
				want[0] = "down"
			}
			got := r.awaitHealth(c.name, want...)
			if c.failure != "" && got[0].LastFailure != c.failure || len(got) > 1 && got[1].LastFailure == "" {
				t.Errorf("%s: got %+v", c.name, got)
			}
		}
	})
}

// on returns the flows whose last reply came from backend.
func on(flows []*numbered.Flow, backend netip.Addr) []*numbered.Flow {
	return slices.DeleteFunc(slices.Clone(flows), func(f *numbered.Flow) bool { return f.Path.To.Addr() != backend })
}

// follow sends a datagram on each flow. It must return, by whatever path.
func (r *rig) follow(flows []*numbered.Flow) {
	r.t.Helper()
	for _, f := range flows {
		f.Path = numbered.Path{}
	}
	r.exchange(1, flows...)
}

func TestFlowsLeaveADeadBackendForGood(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		a, b, backup := v4.Backends[0], v4.Backends[1], v4.Backends[2]
		r.echo(r.Backends, at(echoPort, a, b, backup)...)
		failing := []*atomic.Bool{r.serveHTTP(a), r.serveHTTP(b), r.serveHTTP(backup)}
		r.start(fmt.Sprintf("[[service]]\nname = 'a'\nlisten = '%v'\nbackends = ['%v:7', '%v:7', { address = '%v:7', backup = true }]\nwhen_all_down = 'drop'\n%s\n",
			vip(v4, echoPort), a, b, backup, byHTTP))
		r.awaitHealth("a", "up", "up", "up")
		flows := r.open(32, vip(v4, echoPort), lockstep)
		leaving, staying := on(flows, a), on(flows, b)
		if len(leaving) == 0 || len(leaving)+len(staying) != len(flows) {
			t.Fatalf("of %d flows, the primaries have %d and %d", len(flows), len(leaving), len(staying))
		}

		failing[0].Store(true)
		r.awaitHealth("a", "down", "up", "up")
		r.follow(leaving)
		failing[0].Store(false)
		r.awaitHealth("a", "up", "up", "up")
		r.exchange(3, flows...) // by an unchanged path
		if n := len(on(flows, b)); n != len(flows) {
			t.Errorf("the survivor has %d of %d flows", n, len(flows))
		}

		failing[0].Store(true)
		failing[1].Store(true)
		r.awaitHealth("a", "down", "down", "up")
		if r.follow(flows); len(on(flows, backup)) != len(flows) {
			t.Errorf("the backup has %d of %d flows", len(on(flows, backup)), len(flows))
		}

		failing[2].Store(true)
		r.awaitHealth("a", "down", "down", "down")
		r.listen(r.Clients, v4.Clients[1], 0).send(vip(v4, echoPort), random(lockstep.Size))
		r.eventually("a drop", func() bool { return r.status().Drops["no_backend"] == 1 })
	})
}

func TestBackendsByName(t *testing.T) {
	each(t, []mode{plain}, func(t *testing.T, r *rig) {
		var records atomic.Pointer[[]netip.Addr] // nil: SERVFAIL
		resolver := &dns.Server{PacketConn: r.listen(r.Node, netip.MustParseAddr("127.0.0.1"), 53).UDPConn}
		resolver.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			answer := new(dns.Msg).SetReply(query)
			answer.Authoritative = true
			if addrs, q := records.Load(), query.Question[0]; addrs == nil || q.Name != "pool.example." {
				answer.Rcode = dns.RcodeServerFailure
			} else if q.Qtype == dns.TypeA {
				for _, a := range *addrs {
					answer.Answer = append(answer.Answer, &dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: a.AsSlice()})
				}
			}
			_ = w.WriteMsg(answer)
		})
		go func() { _ = resolver.ActivateAndServe() }()
		t.Cleanup(func() { _ = resolver.Shutdown() })
		r.wrapper = []string{
			labtest.NeedProgram(t, "unshare"), "--mount", "sh", "-c", `mount --bind "$0" /etc/resolv.conf && exec "$@"`,
			r.write("resolv.conf", "nameserver 127.0.0.1\n"),
		}
		r.echo(r.Backends, at(echoPort, v4.Backends[:]...)...)
		await := func(addrs ...netip.Addr) {
			records.Store(&addrs)
			r.eventually(fmt.Sprint("the backends ", addrs), func() bool {
				return slices.EqualFunc(r.pool("a"), addrs, func(b pooled, a netip.Addr) bool { return b.Address == a.String()+":7" })
			})
		}

		r.start(fmt.Sprintf("[[service]]\nname = 'a'\nlisten = '%v'\nbackends = 'pool.example:7'\nresolve_interval = '1s'\n", vip(v4, echoPort)))
		if got := r.pool("a"); len(got) != 1 || got[0].State != "unresolved" || got[0].LookupFailure == "" {
			t.Errorf("got %+v", got)
		}
		await(v4.Backends[:2]...)
		flows := r.open(32, vip(v4, echoPort), lockstep)
		records.Store(nil)
		r.eventually("a lookup to fail", func() bool { return r.pool("a")[0].LookupFailure != "" })
		r.exchange(1, flows...)

		r.cli("backend", "drain", "a/Pool.Example.:7")
		await(v4.Backends[1:]...)
		r.exchange(1, on(flows, v4.Backends[1])...)
		if got := r.pool("a"); got[0].State != "draining" || got[1].State != "drained" {
			t.Errorf("under a drain of the name, got %+v", got)
		}
	})
}
