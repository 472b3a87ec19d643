package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
)

const nobody = 65534

// giveAway prepares r for a weir that runs as nobody: the files so far become
// that user's, and /dev/net/tun is open to all, as udev makes it.
func (r *rig) giveAway() {
	r.t.Helper()
	r.binary = publicCopy(r.t)
	r.write("weir.toml", "")
	files, _ := filepath.Glob(filepath.Join(r.dir, "*"))
	for _, path := range append(files, r.dir) {
		labtest.Need(r.t, "root, to become another user", os.Chown(path, nobody, nobody))
	}
	tun := filepath.Join(r.dir, "tun")
	labtest.Need(r.t, "the right to make a device node", unix.Mknod(tun, unix.S_IFCHR, int(unix.Mkdev(10, 200))))
	r.must(os.Chmod(tun, 0o666))
	r.setup = append(r.setup, func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		return unix.Mount(tun, "/dev/net/tun", "", unix.MS_BIND, "")
	})
}

// asNobody is a wrapper that leaves a program only these capabilities.
func asNobody(t *testing.T, capabilities string) []string {
	t.Helper()
	return []string{
		labtest.NeedProgram(t, "setpriv"), fmt.Sprint("--reuid=", nobody), fmt.Sprint("--regid=", nobody), "--clear-groups", "--no-new-privs",
		"--pdeathsig=KILL", "--bounding-set=-all" + capabilities, "--inh-caps=-all" + capabilities, "--ambient-caps=-all" + capabilities,
	}
}

// wantCredentials checks lines of weir's /proc/PID/status.
func (r *rig) wantCredentials(lines ...string) {
	r.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.weir.PID()))
	r.must(err)
	for _, line := range lines {
		if !strings.Contains(string(status), line) {
			r.t.Errorf("weir's status lacks %q:\n%s", line, status)
		}
	}
}

// giveAwayPins has weir pin its maps in a bpffs that belongs to nobody.
func (r *rig) giveAwayPins() {
	pins := filepath.Join(r.dir, "pins")
	r.must(os.Mkdir(pins, 0o700))
	unmount, err := netlab.MountBPF(pins)
	r.must(err)
	r.t.Cleanup(unmount)
	r.must(os.Chown(pins, nobody, nobody))
	r.pinDir = filepath.Join(pins, "weir")
}

// without keeps capabilities from a program that root starts.
func without(capabilities ...uintptr) func() error {
	return func() error {
		for _, c := range capabilities {
			// An older kernel refuses a capability that it does not have.
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
				return err
			}
		}
		return nil
	}
}

// withOnly is like without, for every capability but these.
func withOnly(kept ...uintptr) func() error {
	var others []uintptr
	for c := range uintptr(unix.CAP_LAST_CAP + 1) {
		if !slices.Contains(kept, c) {
			others = append(others, c)
		}
	}
	return without(others...)
}

func TestOrdinaryUserWithThreeCapabilities(t *testing.T) {
	each(t, offloadModes[:2], func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		c := g.addClient(g.endpoint())
		tables := []string{g.table(), r.echoService(v4), service("low", at(9, v6.VIPs[0]), at(9, v6.Backends[0]))}
		r.giveAway()
		r.giveAwayPins()
		r.wrapper = append(asNobody(t, ",+bpf,+net_admin,+net_bind_service"), "env", "WEIR_UAPI_DIR="+r.dir)
		r.start(tables...)
		r.wantCredentials(fmt.Sprint("Uid:\t", nobody), "CapEff:\t0000008000001400")

		up, down := r.call(r.listen(r.Clients, v6.Clients[0], 0), vip(v6, 9), r.listen(r.Backends, v6.Backends[0], 9))
		r.wantInKernel(up)
		r.wantInKernel(down)
		r.exchange(50, slices.Concat(r.open(4, vip(v4, echoPort), small), c.flows(small))...)
		r.wantSteered()
		r.shuffle(4)
		r.exchange(50, c.flows(small)...)

		s := r.status()
		if s.Engine != "uring" || s.Steering != "ebpf" || s.PinDir != r.pinDir {
			t.Errorf("engine %s, steering %s and pins in %q; want uring, ebpf and %s", s.Engine, s.Steering, s.PinDir, r.pinDir)
		}
		for _, f := range s.Fallbacks {
			if strings.Contains(f.Cause, "permi") {
				t.Errorf("fell back for want of privilege: %+v", f)
			}
		}
	})
}

// newContainer makes a user namespace in which nobody is root, and a network
// namespace that belongs to it. enter is a wrapper that joins the first.
func newContainer(t *testing.T) (ns *netlab.NS, enter []string) {
	t.Helper()
	ids := []syscall.SysProcIDMap{{HostID: nobody, Size: 1}}
	cmd := exec.Command("sleep", "3600")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET, UidMappings: ids, GidMappings: ids, GidMappingsEnableSetgroups: true}
	here := labtest.Here(t)
	holder, err := here.Start(cmd)
	labtest.Need(t, "user namespaces, and root to map another user", err)
	t.Cleanup(func() { _ = holder.Stop(syscall.SIGKILL) })
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", holder.PID()))
	labtest.Must(t, err)
	defer file.Close()
	labtest.Must(t, here.Do(func() (err error) {
		if err = unix.Setns(int(file.Fd()), unix.CLONE_NEWNET); err == nil {
			ns, err = netlab.Current()
		}
		return err
	}))
	t.Cleanup(ns.Close)
	labtest.Must(t, errors.Join(ns.Sysctl("net/ipv6/conf/all/accept_dad", "0"), ns.Sysctl("net/ipv6/conf/default/accept_dad", "0"), ns.SetUp("lo")))
	return ns, []string{labtest.NeedProgram(t, "nsenter"), "--user", "--target", strconv.Itoa(holder.PID()), labtest.NeedProgram(t, "setpriv"), "--pdeathsig=KILL"}
}

// cgroupOf is the directory of this process's cgroup for a controller.
func cgroupOf(t *testing.T, controller string) (dir string, version int) {
	t.Helper()
	groups, err := os.ReadFile("/proc/self/cgroup")
	labtest.Must(t, err)
	for line := range strings.Lines(string(groups)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if slices.Contains(strings.Split(parts[1], ","), controller) {
			return filepath.Join("/sys/fs/cgroup", controller, parts[2]), 1
		} else if parts[1] == "" {
			dir = filepath.Join("/sys/fs/cgroup", parts[2])
		}
	}
	return dir, 2
}

// limited is a wrapper that moves a program to new children of this process's
// cgroups, with 0.9 CPUs and so much memory.
func limited(t *testing.T, memory string) (wrapper []string) {
	t.Helper()
	children := map[string]string{} // version 2 has one for all controllers
	for controller, limits := range map[string][2][2]string{
		"cpu":    {{"cpu.cfs_quota_us", "90000"}, {"cpu.max", "90000 100000"}},
		"memory": {{"memory.limit_in_bytes", memory}, {"memory.max", memory}},
	} {
		parent, version := cgroupOf(t, controller)
		if children[parent] == "" {
			dir, err := os.MkdirTemp(parent, "weir-test-") //nolint:usetesting // it is a cgroup
			labtest.Need(t, "the right to make a cgroup", err)
			t.Cleanup(func() {
				labtest.Eventually(t, "the cgroup to empty", func() bool { return unix.Rmdir(dir) == nil })
			})
			labtest.Must(t, os.Chmod(dir, 0o755)) // weir reads its limits
			children[parent] = dir
			wrapper = append(wrapper, "sh", "-c", `echo $$ >"$0" && exec "$@"`, filepath.Join(dir, "cgroup.procs"))
		}
		limit := limits[version-1]
		labtest.Need(t, "the "+controller+" controller in a child cgroup", os.WriteFile(filepath.Join(children[parent], limit[0]), []byte(limit[1]), 0))
	}
	return wrapper
}

func TestUnprivilegedContainer(t *testing.T) {
	t.Parallel()
	const memory = "268435456"
	container, enter := newContainer(t)
	r := newRigOn(t, mode{"auto", "auto", "auto"}, container)
	r.settings = map[string]string{"interfaces": list("front")}
	g := r.newGateway(0)
	c := g.addClient(g.endpoint())
	tables := []string{g.table(), r.echoService(v4)}
	r.giveAway()
	r.wrapper = append(limited(t, memory), enter...)
	r.start(tables...)
	r.wantCredentials(fmt.Sprint("Uid:\t", nobody))
	r.exchange(200, slices.Concat(r.open(8, vip(v4, echoPort), small), c.flows(small))...)

	s := ask[struct {
		node.Status
		MaxFlows int `json:"max_flows"`
	}](r, "status")
	if len(s.Workers) != 1 || s.MaxFlows != 327_680 || s.Steering != "hash" {
		t.Errorf("%d workers, max_flows %d and %s steering; want 1, 327680 and hash", len(s.Workers), s.MaxFlows, s.Steering)
	}
	for _, feature := range []string{"eBPF steering", "eBPF on front"} {
		if !slices.ContainsFunc(s.Fallbacks, func(f node.Fallback) bool { return f.Feature == feature && f.Cause != "" }) {
			t.Errorf("the fallbacks lack %s: %+v", feature, s.Fallbacks)
		}
	}
	if want := "cgroup_cpus=1 cgroup_memory=" + memory + " gomemlimit=208037479"; !strings.Contains(r.weir.Log(), want) {
		t.Errorf("the log lacks %q", want)
	}
}
