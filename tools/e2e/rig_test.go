package e2e

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/site"
)

// patience is how long a packet that is on its way may take.
const patience = 20 * time.Second

var v4, v6 = site.V4, site.V6

// rig is a site and the weir on its node. Its methods end the test on failure.
type rig struct {
	site.Site
	t    *testing.T
	mode mode
	dir  string
	weir *node.Node

	// What start uses.
	settings map[string]string // [node], with values in TOML
	binary   string
	pinDir   string
	wrapper  []string
	setup    []func() error
}

func newRig(t *testing.T, m mode) *rig {
	t.Helper()
	return newRigOn(t, m, labtest.NS(t))
}

// newRigOn builds the site around a given namespace for the node.
func newRigOn(t *testing.T, m mode, ns *netlab.NS) *rig {
	t.Helper()
	r := &rig{t: t, mode: m, binary: built("weir"), Site: site.Site{Clients: labtest.NS(t), Node: ns, Backends: labtest.NS(t)}}
	r.settings = map[string]string{
		"workers": "2", "rebalance": "false",
		"engine": quote(m.engine), "steering": quote(m.steering), "offload": quote(m.offload),
	}
	// The path of t.TempDir can be too long for a socket, and /run is ours.
	var err error
	r.dir, err = os.MkdirTemp("/run", "test") //nolint:usetesting // see above
	r.must(err)
	t.Cleanup(func() { r.must(os.RemoveAll(r.dir)) })
	r.pinDir = filepath.Join("/sys/fs/bpf", filepath.Base(r.dir))

	for _, ns := range []*netlab.NS{r.Clients, r.Node, r.Backends} {
		// A namespace inherits this from the machine.
		r.must(ns.Sysctl("net/ipv4/conf/all/rp_filter", "0"))
		r.must(ns.Sysctl("net/ipv4/conf/default/rp_filter", "0"))
	}
	r.must(r.Wire())
	if m.engine == "uring" || m.engine == "sqpoll" {
		labtest.NeedURing(t)
	}
	if cpus := allowedCPUs(t); m.engine == "sqpoll" && len(cpus) > 1 {
		// A worker on its poller's CPU would wait a time slice for each packet.
		r.settings["cpus"], r.settings["poller_cpus"] = fmt.Sprint(cpus[:1]), fmt.Sprint(cpus[1:2])
	}
	if m.ebpf() {
		labtest.NeedBPF(t)
		r.settings["interfaces"] = list(site.Front, site.Back)
		// XDP on a veth takes trains apart; a NIC's GRO would make them.
		r.must(r.Node.SetFeatures(site.Front, true, netlab.GRO))
		r.must(r.Node.SetFeatures(site.Back, true, netlab.GRO))
	}
	if m.offload == "xdp" || m.offload == "tc" {
		r.readyForOffload()
	}
	return r
}

func allowedCPUs(t *testing.T) (cpus []int) {
	t.Helper()
	var set unix.CPUSet
	labtest.Must(t, unix.SchedGetaffinity(os.Getpid(), &set))
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// readyForOffload does what docs/bpf.md asks of an operator, and makes the node
// finish its checksums, which the receivers otherwise take on trust.
func (r *rig) readyForOffload() {
	r.must(r.Node.Forward())
	for _, dev := range []string{site.Front, site.Back} {
		r.must(r.Node.SetFeatures(dev, true, netlab.UDPGROForwarding))
		r.must(r.Node.SetFeatures(dev, false, netlab.TxChecksum))
	}
	for _, ns := range []*netlab.NS{r.Clients, r.Backends} {
		r.must(ns.SetFeatures(site.Eth, true, netlab.GRO))
	}
}

func (r *rig) must(err error) {
	r.t.Helper()
	labtest.Must(r.t, err)
}

func (r *rig) eventually(what string, done func() bool) {
	r.t.Helper()
	labtest.Eventually(r.t, what, done)
}

func quote[T any](value T) string { return fmt.Sprintf("%q", fmt.Sprint(value)) }

func list[T any](values ...T) string {
	var quoted []string
	for _, v := range values {
		quoted = append(quoted, quote(v))
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

// at gives each address a port.
func at(port uint16, addrs ...netip.Addr) (list []netip.AddrPort) {
	for _, addr := range addrs {
		list = append(list, netip.AddrPortFrom(addr, port))
	}
	return list
}

func vip(f site.Family, port uint16) netip.AddrPort { return netip.AddrPortFrom(f.VIPs[0], port) }

// service is a [[service]] table.
func service(name string, listen, backends []netip.AddrPort, keys ...string) string {
	return fmt.Sprintf("[[service]]\nname = %q\nlisten = %s\nbackends = %s\n%s\n", name, list(listen...), list(backends...), strings.Join(keys, "\n"))
}

// write makes a file and returns its path.
func (r *rig) write(name, text string) string {
	r.t.Helper()
	path := filepath.Join(r.dir, name)
	r.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// start runs weir with r.settings and the given tables.
func (r *rig) start(tables ...string) {
	r.t.Helper()
	config := "[node]\n"
	for _, key := range slices.Sorted(maps.Keys(r.settings)) {
		config += key + " = " + r.settings[key] + "\n"
	}
	r.must(r.launch("-c", r.write("weir.toml", config+strings.Join(tables, ""))))
}

// launch runs "weir run". Unless the test ends it, it must last, and then stop
// cleanly.
func (r *rig) launch(args ...string) error {
	weir, err := node.Start(r.Node, node.Config{
		Binary: r.binary, Dir: r.dir, Args: args,
		Env: []string{"WEIR_PIN_DIR=" + r.pinDir}, Wrapper: r.wrapper, Setup: r.setup,
	})
	if err != nil {
		return err
	}
	r.weir = weir
	r.t.Cleanup(func() {
		if r.weir != weir {
			return
		}
		if r.t.Failed() {
			weir.Signal(syscall.SIGCONT)
			status, err := weir.Run("status")
			r.t.Logf("weir status (%v):\n%s", err, status)
			r.logKernelDrops()
		}
		if err := weir.Stop(syscall.SIGTERM); err != nil {
			r.t.Errorf("after SIGTERM, weir ended with %v", err)
		}
		if r.t.Failed() {
			r.t.Logf("weir's log:\n%s", weir.Log())
		}
	})
	return nil
}

// logKernelDrops helps to tell weir's losses from those of the network around it.
func (r *rig) logKernelDrops() {
	faults := regexp.MustCompile(`(?m)^\w*(Err|Discard|NoRoute|NoPorts|Fail|Trunc)\w* +\d+`)
	for name, ns := range map[string]*netlab.NS{"clients": r.Clients, "node": r.Node, "backends": r.Backends} {
		var counters strings.Builder
		cmd := exec.Command("nstat", "--ignore", "--noupdate")
		cmd.Stdout = &counters
		_ = ns.Run(cmd)
		found := faults.FindAllString(counters.String(), -1)
		links, _ := ns.Netlink.LinkList()
		for _, link := range links {
			if s := link.Attrs().Statistics; s.RxDropped+s.TxDropped > 0 {
				found = append(found, fmt.Sprintf("%s dropped %d in and %d out", link.Attrs().Name, s.RxDropped, s.TxDropped))
			}
		}
		if len(found) > 0 {
			r.t.Log("the kernel of the", name, "counted:", strings.Join(strings.Fields(strings.Join(found, ", ")), " "))
		}
	}
}

// stop ends weir with SIGTERM or SIGKILL.
func (r *rig) stop(sig syscall.Signal) {
	r.t.Helper()
	if err := r.weir.Stop(sig); sig != syscall.SIGKILL {
		r.must(err)
	}
	r.weir = nil
}

// cli runs a weir command.
func (r *rig) cli(args ...string) string {
	r.t.Helper()
	out, err := r.weir.Run(args...)
	r.must(err)
	return out
}

func ask[T any](r *rig, args ...string) T {
	r.t.Helper()
	answer, err := node.Ask[T](r.weir, args...)
	r.must(err)
	return answer
}

func (r *rig) status() node.Status {
	r.t.Helper()
	return ask[node.Status](r, "status")
}

func (r *rig) flows(filter ...string) []node.Flow {
	r.t.Helper()
	return ask[[]node.Flow](r, append([]string{"flow", "list"}, filter...)...)
}

// relayed sums the traffic to the backends and from them.
func (r *rig) relayed() (up, down int) {
	r.t.Helper()
	for _, b := range ask[[]node.Backend](r, "backend", "list") {
		up += b.Up.Packets
		down += b.Down.Packets
	}
	return up, down
}

// wantDrops waits until exactly these drops have been counted.
func (r *rig) wantDrops(want node.Drops) {
	r.t.Helper()
	var got node.Drops
	r.eventually(fmt.Sprint("drops ", want), func() bool {
		got = r.status().Drops
		return got.Total() >= want.Total()
	})
	if !maps.Equal(got, want) {
		r.t.Errorf("drops are %v, want %v", got, want)
	}
}

// wantSteered checks that, with eBPF, every packet went straight to its owner.
func (r *rig) wantSteered() {
	r.t.Helper()
	if s := r.status(); r.mode.ebpf() && s.Handoffs != 0 {
		r.t.Errorf("%d of %d packets were handed off, want none", s.Handoffs, s.In.Packets)
	}
}

// run runs an installed program in ns and returns what it prints.
func (r *rig) run(ns *netlab.NS, program string, args ...string) string {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, labtest.NeedProgram(r.t, program), args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := ns.Run(cmd); err != nil {
		r.t.Fatalf("%s: %v\n%s%s", cmd, err, &stdout, &stderr)
	}
	return stdout.String()
}

// server is a program that runs beside a test.
type server struct {
	*netlab.Process
	printed func() string
}

// spawn runs a server until the test ends, and waits for it to print ready.
func (r *rig) spawn(ns *netlab.NS, cmd *exec.Cmd, ready string) server {
	r.t.Helper()
	log, err := os.CreateTemp(r.dir, "log")
	r.must(err)
	defer log.Close()
	printed := func() string {
		text, _ := os.ReadFile(log.Name())
		return string(text)
	}
	cmd.Stdout, cmd.Stderr = log, log
	p, err := ns.Start(cmd)
	r.must(err)
	r.t.Cleanup(func() {
		_ = p.Stop(syscall.SIGKILL)
		if text := printed(); r.t.Failed() {
			r.t.Logf("%s:\n%s", cmd, text[max(0, len(text)-700):])
		}
	})
	r.eventually(cmd.String()+" to start", func() bool { return strings.Contains(printed(), ready) })
	return server{p, printed}
}

func (r *rig) link(ns *netlab.NS, dev string) *netlink.LinkAttrs {
	r.t.Helper()
	link, err := ns.Link(dev)
	r.must(err)
	return link.Attrs()
}
