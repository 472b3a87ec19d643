package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/pop"
	"weir/tools/internal/site"
)

// upgrade must succeed.
func (r *rig) upgrade() {
	r.t.Helper()
	r.must(r.weir.Upgrade())
}

// transfer streams random bytes by TCP through the tunnel until stop is called,
// which checks that they all arrived.
func (c *client) transfer() (stop func()) {
	r := c.r
	r.t.Helper()
	var listener net.Listener
	var sender net.Conn
	r.must(r.Node.Do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(c.there[0], 0).String())
		return err
	}))
	defer listener.Close()
	r.must(r.Clients.Do(func() (err error) {
		sender, err = net.DialTimeout("tcp", listener.Addr().String(), patience)
		return err
	}))
	receiver, err := listener.Accept()
	r.must(err)
	r.t.Cleanup(func() { _, _ = sender.Close(), receiver.Close() })
	sent, got, quit, done := sha256.New(), sha256.New(), make(chan struct{}), make(chan error)
	go func() {
		defer sender.Close()
		// Paced, so that no queue overflows and every loss is a fault.
		for tick := time.Tick(5 * time.Millisecond); ; {
			select {
			case <-quit:
				return
			case <-tick:
			}
			if _, err := io.MultiWriter(sent, sender).Write(random(8 << 10)); err != nil {
				return
			}
		}
	}()
	go func() {
		_, err := io.Copy(got, receiver)
		done <- err
	}()
	return func() {
		r.t.Helper()
		close(quit)
		r.must(receiver.SetReadDeadline(time.Now().Add(patience)))
		r.must(<-done)
		if !slices.Equal(sent.Sum(nil), got.Sum(nil)) {
			r.t.Error("the transfer arrived changed")
		}
	}
}

func TestUpgradesInARowLoseNothing(t *testing.T) {
	each(t, bothEnds, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		c := g.addClient(g.endpoint())
		delete(r.settings, "interfaces") // loading XDP would take most of the time
		r.start(r.echoService(v4), r.echoService(v6), g.table())
		shape := numbered.Shape{Size: 128, Window: 2}
		flows := slices.Concat(r.open(2, vip(v4, echoPort), shape), r.open(2, vip(v6, echoPort), shape), c.flows(shape))
		stopTransfer, stop := c.transfer(), numbered.Start(t.Context(), flows...)
		defer stop()
		var files int
		for i := range map[mode]int{tuned: 20, plain: 5}[r.mode] {
			r.upgrade()
			open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.weir.PID()))
			r.must(err)
			if i == 0 {
				files = len(open)
			} else if len(open) > files+3 { // a few come and go
				t.Fatalf("%d descriptors after upgrade %d, and %d after the first", len(open), i+1, files)
			}
		}
		report := stop()
		r.must(report.Err())
		stopTransfer()
		g.wantOneHandshakeEach()
		// no_peer is the kernel's own IPv6 multicast on the new interface.
		if s := r.status(); s.Drops.Total() > s.Drops["no_peer"] || s.In.Packets < 2*report.Sent {
			t.Errorf("%d packets in for %d round trips, and drops %v", s.In.Packets, report.Sent, s.Drops)
		}
	})
}

func TestUpgradeKeepsAThousandFlowsOnTheirPaths(t *testing.T) {
	each(t, []mode{tuned}, func(t *testing.T, r *rig) {
		r.install(built("weir"))
		r.start(r.echoService(v4))
		flows := r.open(1000, vip(v4, echoPort), small)
		list := func() (paths []string) {
			for _, f := range r.flows() {
				paths = append(paths, fmt.Sprint(f.Client, f.Upstream, f.Backend, f.Worker))
			}
			return slices.Sorted(slices.Values(paths))
		}
		before := list()

		replacement := filepath.Join(r.dir, "weir-2")
		content, err := os.ReadFile(built("weir"))
		r.must(err)
		r.must(os.WriteFile(replacement, content, 0o700))
		r.install(replacement)
		upgraded := make(chan error, 1)
		go func() { upgraded <- r.weir.Upgrade() }()
		for len(upgraded) == 0 {
			r.exchange(1, flows...)
		}
		r.must(<-upgraded)
		r.exchange(1, flows...)

		if running, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", r.weir.PID())); running != replacement {
			t.Errorf("%s runs, want %s", running, replacement)
		}
		if after := list(); !slices.Equal(before, after) {
			t.Errorf("the %d flows differ from the %d before", len(after), len(before))
		}
		r.wantSteered()
	})
}

func TestUpgradeLeavesFlowsInTheKernel(t *testing.T) {
	each(t, offloadModes[:2], func(t *testing.T, r *rig) {
		r.start(r.echoService(v4), r.echoService(v6))
		flows := slices.Concat(r.open(2, vip(v4, echoPort), small), r.open(2, vip(v6, echoPort), small))
		before, interfaces := r.workerPackets(), r.status().Interfaces
		stop := numbered.Start(t.Context(), flows...)
		defer stop()
		r.upgrade()
		r.upgrade()
		r.must(stop().Err())
		if after := r.workerPackets(); after != before || !slices.Equal(interfaces, r.status().Interfaces) {
			t.Errorf("the workers got %d packets, and the interfaces are %v; want none and %v", after-before, r.status().Interfaces, interfaces)
		}
		r.stop(syscall.SIGTERM)
		if xdp := r.link(r.Node, site.Front).Xdp; xdp != nil && xdp.Attached {
			t.Error("XDP is left")
		}
	})
}

func TestUpgradeKeepsWhatRunsAndIgnoresTheFiles(t *testing.T) {
	each(t, []mode{tuned}, func(t *testing.T, r *rig) {
		hooks := filepath.Join(r.dir, "hooks")
		g := r.newGateway(0, "PostUp = echo up >>"+hooks, "PostDown = echo down >>"+hooks)
		g.addPeer(g.addCrowd(1).PublicKey(0), "100.64.0.0/24, ::/0", "Endpoint = 192.0.2.99:1")
		r.settings["metrics"] = quote(metricsAddress)
		dead := netip.AddrPortFrom(v4.Backends[0], 9)
		r.start(r.echoService(v4), service("dead", at(9, v4.VIPs[0]), []netip.AddrPort{dead}, probing(`probe = "tcp"`)), g.table()+"run_hooks = true\n")
		r.awaitHealth("dead", "down")
		r.edit("weir.toml", `name = "dead"`, `name = "gone"`)
		r.cli("reload")
		r.awaitHealth("gone", "down")
		r.cli("backend", "drain", fmt.Sprintf("%s/%s", v4.Name, at(echoPort, v4.Backends[0])[0]))
		r.cli("block", "add", "192.0.2.64/26")
		r.cli("bucket", "move", "5", "--to", "1", "--pin")
		r.cli("worker", "drain", "1")
		view := func() string {
			s := ask[struct {
				Started string   `json:"started_at"`
				Pins    string   `json:"pin_dir"`
				Drained []string `json:"drained_backends"`
			}](r, "status")
			pins, err := os.ReadDir(r.pinDir)
			r.must(err)
			return fmt.Sprintln(s, pins, r.pool("gone")[0].Health, ask[[]node.Bucket](r, "bucket", "list")[5],
				ask[[]struct{ Drained bool }](r, "worker", "list"), ask[[]struct{ Prefix string }](r, "block", "list"), g.wg("showconf"),
				r.run(r.Node, "ip", "-6", "rule"), r.run(r.Node, "ip", "route", "show", "dev", g.name), r.link(r.Node, g.name).Index)
		}
		before, names := view(), []string{"weir.toml", g.name + ".conf"}
		for _, name := range names {
			r.must(os.Rename(filepath.Join(r.dir, name), filepath.Join(r.dir, name+".away")))
			r.write(name, "half an edit")
		}
		r.upgrade()
		r.upgrade()
		if after := view(); after != before {
			t.Errorf("after the upgrades:\n%s\nbefore:\n%s", after, before)
		}
		if status, _ := r.get(metricsAddress, "/healthz"); status != 200 {
			t.Errorf("/healthz gave %d", status)
		}
		if _, err := r.weir.Run("run", "--listen", "127.0.0.1:7", "--backend", "127.0.0.1:9"); err == nil || !strings.Contains(err.Error(), fmt.Sprint("process ", r.weir.PID())) {
			t.Errorf("a second daemon gave %v, want the new process named", err)
		}

		for _, name := range names {
			r.must(os.Rename(filepath.Join(r.dir, name+".away"), filepath.Join(r.dir, name)))
		}
		if out := r.cli("reload"); out != "reloaded with 0 changes\n" {
			t.Errorf("a reload of the same files: %s", out)
		}
		weir := r.weir
		r.stop(syscall.SIGTERM)
		if ran, _ := os.ReadFile(hooks); string(ran) != "up\ndown\n" {
			t.Errorf("the hooks wrote %q, want each once", ran)
		}
		for _, path := range []string{weir.RunDir(), r.pinDir, "/var/run/wireguard/" + g.name + ".sock"} {
			if _, err := os.Stat(path); err == nil {
				t.Errorf("%s is left", path)
			}
		}
		if rules := r.run(r.Node, "ip", "-6", "rule"); strings.Contains(rules, "fwmark") {
			t.Errorf("policy rules are left:\n%s", rules)
		}
	})
}

func TestServiceManagerFollowsTheDaemon(t *testing.T) {
	each(t, []mode{plain}, func(t *testing.T, r *rig) {
		manager, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: filepath.Join(r.dir, "notify")})
		r.must(err)
		defer manager.Close()
		expect := func(want string) {
			t.Helper()
			message := make([]byte, 256)
			r.must(manager.SetReadDeadline(time.Now().Add(patience)))
			n, err := manager.Read(message)
			if err != nil || !strings.HasPrefix(string(message[:n]), want) {
				t.Fatalf("the manager got %q (%v), want %q", message[:n], err, want)
			}
		}
		const ready, reloading = "READY=1", "RELOADING=1\nMONOTONIC_USEC="
		r.wrapper = []string{"env", "NOTIFY_SOCKET=" + manager.LocalAddr().String()}
		r.start(r.echoService(v4))
		expect(ready)
		r.weir.Signal(syscall.SIGHUP)
		expect(reloading)
		expect(ready)
		r.weir.Signal(syscall.SIGUSR2)
		expect(reloading)
		r.must(r.weir.Follow())
		expect(fmt.Sprintf("MAINPID=%d\n%s", r.weir.PID(), ready))
		expect(ready)
		r.stop(syscall.SIGTERM)
		expect("STOPPING=1")
	})
}

func TestOrdinaryUserUpgrades(t *testing.T) {
	each(t, offloadModes[1:2], func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		c := g.addClient(g.endpoint())
		tables := []string{g.table(), service("high", at(7000, v4.VIPs[0]), at(echoPort, v4.Backends[0]))}
		r.echo(r.Backends, at(echoPort, v4.Backends[0])...)
		r.giveAway()
		r.giveAwayPins()
		r.wrapper = append(asNobody(t, ",+bpf,+net_admin"), "env", "WEIR_UAPI_DIR="+r.dir)
		r.start(tables...)
		stop := numbered.Start(t.Context(), slices.Concat(r.open(2, vip(v4, 7000), small), c.flows(small))...)
		defer stop()
		r.upgrade()
		r.upgrade()
		r.must(stop().Err())
		g.wantOneHandshakeEach()
		r.wantCredentials(fmt.Sprint("Uid:\t", nobody), "CapEff:\t0000008000001000")
		if s := r.status(); s.Engine != "uring" || s.Steering != "ebpf" || s.PinDir != r.pinDir {
			t.Errorf("engine %s, steering %s and pins in %q; want uring, ebpf and %s", s.Engine, s.Steering, s.PinDir, r.pinDir)
		}
	})
}

func TestRouterKeepsTheRouteThroughUpgrades(t *testing.T) {
	p := newPOP(t, 1)
	p.startAll(true)
	n := p.Nodes[0]
	p.must(n.AwaitBFD())
	view := func() []string {
		return regexp.MustCompile(`Import (updates|withdraws): +\d+`).FindAllString(p.router.Ask("show protocols all"), -1)
	}
	before := view()
	stop := pop.Load(p.connect(pop.VIP4, 8))
	for range 3 {
		p.must(n.Weir.Upgrade())
	}
	_, err := stop()
	p.must(err)
	if prefix := p.await(n, "announced", ""); prefix.Withdrawals != 0 || len(before) == 0 || !slices.Equal(view(), before) {
		t.Errorf("%d withdrawals; the router shows\n%s\nand showed\n%s", prefix.Withdrawals, view(), before)
	}
	p.must(n.Weir.Stop(syscall.SIGTERM))
	p.wantPaths()
	if p.hasAddress(n, pop.VIP4) {
		t.Error("the virtual address is left")
	}
}
