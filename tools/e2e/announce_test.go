package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/pop"
)

func TestPOPAnnouncesOnlyWhatAnswers(t *testing.T) {
	p := newPOP(t, 1)
	n := p.Nodes[0]
	p.route(pop.Dialled)
	p.probeTimeout = 400 * time.Millisecond
	p.configure(n, `hold_down = "1h"`, n.Neighbors(""))
	p.must(n.Start(built("weir")))

	// A slow start: the session is up long before the backends are.
	labtest.Eventually(t, "the session", func() bool { return p.await(n, "starting", "no healthy backend").Neighbors[0].State == "established" })
	p.wantPaths()
	stop := p.serve(pop.Backends[0])
	_, err := p.AwaitPaths(pop.VIP4, n)
	p.must(err)
	p.connect(pop.VIP4, 1) // one datagram, with no second try

	// All backends fail, and then one flaps.
	stop()
	p.await(n, "withdrawn", "service echo has no healthy backend")
	p.wantPaths()
	for range 2 {
		stop = p.serve(pop.Backends[1])
		p.await(n, "held", "hold-down")
		p.wantPaths()
		stop()
		p.await(n, "withdrawn", "")
	}
	p.serve(pop.Backends[1])
	if held := p.await(n, "held", "hold-down"); held.Withdrawals != 1 {
		t.Errorf("the router saw %d withdrawals, want 1", held.Withdrawals)
	}
	p.configure(n, `hold_down = "1s"`, `max_hold_down = "1s"`, n.Neighbors(""))
	p.cli(n, "reload")
	p.wantPaths(n)
}

func TestPOPStaysAnnouncedWhenOverloaded(t *testing.T) {
	p := newPOP(t, 1)
	n := p.Nodes[0]
	p.settings = "max_flows = 8\n"
	p.startAll(false)
	for began := time.Now(); time.Since(began) < 2*time.Second; time.Sleep(5 * time.Millisecond) {
		conn, err := p.Clients.DialUDP(netip.AddrPortFrom(pop.VIP4, pop.EchoPort))
		p.must(err)
		for range 100 {
			_, _ = conn.Write(make([]byte, 100))
		}
		p.must(conn.Close())
	}
	status, err := node.Ask[node.Status](n.Weir, "status")
	p.must(err)
	if prefix := p.await(n, "announced", ""); prefix.Withdrawals > 0 || status.Drops.Total() == 0 {
		t.Errorf("%d withdrawals with drops %v; want drops alone", prefix.Withdrawals, status.Drops)
	}
}

func TestPOPChecksTCPBesideWeir(t *testing.T) {
	p := newPOP(t, 1)
	n, web := p.Nodes[0], netip.AddrPortFrom(pop.VIP4, pop.EchoPort)
	p.settings, p.probeTimeout = "interfaces = [\"front\"]\n", 400*time.Millisecond
	p.route(pop.Dialled)
	stop := p.serve(pop.Backends...)
	p.configure(n, `hold_down = "0s"`, `stay_announced = true`, n.Neighbors(""),
		fmt.Sprintf(`checks = [{ probe = "tcp", address = %q, interval = "100ms" }, { probe = "http", address = %[1]q, interval = "100ms" }]`, web))
	p.must(n.Start(built("weir")))
	p.await(n, "starting", "the tcp check of "+web.String()+" fails")

	var listener net.Listener
	p.must(n.Do(func() (err error) {
		listener, err = net.Listen("tcp", web.String())
		return err
	}))
	var broken atomic.Bool
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if broken.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})}
	go server.Serve(listener) //nolint:errcheck // until Close
	defer server.Close()
	p.wantPaths(n)
	p.must(p.Clients.Do(func() error {
		conn, err := net.DialTimeout("tcp", web.String(), patience)
		if err != nil {
			return err
		}
		defer conn.Close()
		fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
		reply, err := io.ReadAll(conn)
		if !strings.Contains(string(reply), "200 OK") {
			return fmt.Errorf("TCP to the virtual address gave %q", reply)
		}
		return err
	}))

	stop()
	p.await(n, "announced", "stay_announced")
	broken.Store(true)
	p.await(n, "withdrawn", "the http check")
	p.wantPaths()
}

// speaker waits until the node has one, and returns its process ID.
func (p *popRig) speaker(n *pop.Node) (pid int) {
	p.t.Helper()
	labtest.Eventually(p.t, "a speaker", func() bool {
		status, err := node.Ask[node.AnycastStatus](n.Weir, "status")
		p.must(err)
		pid = status.Anycast.SpeakerPID
		return pid > 0
	})
	return pid
}

func TestPOPSessionsAndAttributes(t *testing.T) {
	p := newPOP(t, 1)
	n := p.Nodes[0]
	const password = "correct horse"
	p.serve(pop.Backends...)
	var err error
	p.router, err = p.StartRouter(func(_ *pop.Node, family int) string {
		// eBGP that the node opens, and iBGP that the router does.
		return fmt.Sprintf("password %q; ", password) + []string{
			pop.Dialled + "ttl security on;", "connect delay time 1; connect retry time 1; local as 65001; neighbor as 65001;",
		}[family]
	})
	p.must(err)
	p.must(os.WriteFile(filepath.Join(n.Dir, "secret"), []byte(password+"\n"), 0o600))
	configure := func(keys ...string) {
		p.configure(n, append(keys, `asn = 65001`, `listen = ":179"`, `drain_delay = "1h"`,
			`communities = ["65000:100", "no-export"]`, `large_communities = "4200000000:1:2"`, `local_pref = 150`,
			fmt.Sprintf(`neighbors = [{ address = %q, asn = 65000, password = %q, ttl_security = true }, { address = %q, asn = 65001, password_file = "secret", passive = true }]`,
				n.Gateway[0], password, n.Gateway[1]))...)
	}
	configure("med = 7", "prepend = 2")
	p.must(n.Start(built("weir"), withOnly(unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE)))
	p.wantRoute(pop.VIP4, "as_path: 65001 65001 65001\n", "med: 7", "(65000,100) (65535,65281)", "(4200000000, 1, 2)", "next_hop: "+n.Own[0].String())
	p.wantRoute(pop.VIP6, "as_path: \n", "med: 7", "local_pref: 150", "(65000,100)", "next_hop: "+n.Own[1].String())

	configure("med = 9")
	if out := p.cli(n, "reload"); !strings.Contains(out, "med, prepend") {
		t.Errorf("weir reload printed:\n%s", out)
	}
	p.wantRoute(pop.VIP4, "as_path: 65001\n", "med: 9")
	configure(`router_id = "192.0.2.99"`)
	if _, err := n.Weir.Run("reload"); err == nil || !strings.Contains(err.Error(), "router_id needs a restart") {
		t.Errorf("a reload of router_id gave %v", err)
	}
	p.cli(n, "node", "drain")
	p.wantRoute(pop.VIP4, "(65535,0)", "med: 9")
	p.wantRoute(pop.VIP6, "(65535,0)", "local_pref: 0")
	p.cli(n, "node", "enable")
	if log := n.Weir.Log(); strings.Count(log, "a BGP session is") != 2 {
		t.Error("a session did not last through the reloads and the drain")
	}

	pid := p.speaker(n)
	argv, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	p.must(err)
	if all := string(argv) + n.Weir.Log() + p.cli(n, "status", "--json") + p.cli(n, "anycast", "list"); strings.Contains(all, password) {
		t.Errorf("the password shows in:\n%s", all)
	}
	p.must(syscall.Kill(pid, syscall.SIGKILL))
	labtest.Eventually(t, "a new speaker", func() bool { return p.speaker(n) != pid })
	p.wantPaths(n)
}

func TestPOPKernelTableWithBIRD(t *testing.T) {
	p := newPOP(t, 1)
	labtest.NeedTUN(t)
	n := p.Nodes[0]
	p.serve(pop.Backends...)
	p.route(pop.Dialled)
	snippet, err := os.ReadFile(filepath.Join(moduleRoot, "docs/bird-kernel-table.conf"))
	p.must(err)
	config := fmt.Sprintf("router id %v;\nprotocol device {}\nprotocol direct { ipv4; ipv6; }\n%s", n.Own[0], snippet)
	for family, channel := range []string{"ipv4", "ipv6"} {
		config += fmt.Sprintf("protocol bgp { local as 65001; neighbor %v as 65000; connect delay time 1; %s { import none; export filter weir_routes; }; }\n", n.Gateway[family], channel)
	}
	host, err := p.StartBIRD(n.NS, "host", config)
	p.must(err)
	defer func() {
		if t.Failed() {
			t.Log(host.Log(), host.Ask("show route all table all"), host.Ask("show protocols"))
		}
	}()
	p.configure(n, `kernel_table = 100`, `drain_delay = "1h"`)
	p.must(n.Start(built("weir"), withOnly(unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE)))
	p.wantPaths(n)
	p.connect(pop.VIP4, 1)
	p.connect(pop.VIP6, 1)
	if routes := p.router.Ask("show route count where source = RTS_BGP"); !strings.Contains(routes, "Total: 2 of") {
		t.Errorf("the router has more than the two prefixes:\n%s", routes)
	}

	p.cli(n, "node", "drain")
	p.wantRoute(pop.VIP4, "(65535,0)")
	p.wantRoute(pop.VIP6, "(65535,0)")
	p.cli(n, "node", "enable")
	p.wantRoute(pop.VIP4, "local_pref: 100")
	p.wantRoute(pop.VIP6, "local_pref: 100")

	// The speaker gets no chance to delete its routes.
	pid := p.speaker(n)
	n.Weir.Signal(syscall.SIGSTOP)
	p.must(syscall.Kill(pid, syscall.SIGKILL))
	n.Weir.Signal(syscall.SIGKILL)
	t.Logf("dropped after %v", p.wantPaths())
}

func TestPOPDemo(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	_, err := pop.FindBIRD()
	labtest.Need(t, "BIRD 2", err)
	cmd := demo(t)
	cmd.Args = append(cmd.Args, "--pop")
	if unix.Chown(cmd.Path, nobody, nobody) == nil { // or else the tests have no root either
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := labtest.NS(t).Run(cmd); err != nil || !strings.Contains(out.String(), " 0 lost") || !strings.Contains(out.String(), "Done in") {
		t.Fatalf("weir demo --pop: %v\n%s", err, &out)
	}
	wantGone(t, cmd.Path)
}
