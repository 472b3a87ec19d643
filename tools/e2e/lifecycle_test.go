package e2e

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

func TestBinaryIsStatic(t *testing.T) {
	file, err := elf.Open(built("weir"))
	labtest.Must(t, err)
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		t.Error("weir needs a dynamic loader")
	}
}

var auto = mode{"auto", "auto", "auto"}

// launchFromFlags runs weir with no file, in front of an echo server.
func (r *rig) launchFromFlags(flags ...string) error {
	return r.launch(append(flags, "--listen", fmt.Sprint(":", echoPort), "--backend", at(echoPort, v4.Backends[0])[0].String())...)
}

func TestTwoFlagsGiveTheTunedPath(t *testing.T) {
	t.Parallel()
	labtest.NeedBPF(t)
	labtest.NeedURing(t)
	r := newRig(t, auto)
	r.echo(r.Backends, at(echoPort, v4.Backends[0])...)
	r.must(r.launchFromFlags())
	for _, f := range site.Families {
		r.exchange(100, r.open(8, vip(f, echoPort), small)...)
	}
	if s := r.status(); s.Engine != "uring" || s.Steering != "ebpf" || s.Handoffs != 0 {
		t.Errorf("engine %s, steering %s, %d hand-offs; want uring, ebpf and none", s.Engine, s.Steering, s.Handoffs)
	}
}

// forbid makes a system call fail with EPERM, as a container runtime does.
func forbid(call uint32) func() error {
	return func() error {
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
			{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		}
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			return fmt.Errorf("install a seccomp filter: %w", errno)
		}
		return nil
	}
}

func TestFallbacksAreAnnounced(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		feature       string
		call          uint32
		flag, by, use string
	}{
		{"io_uring", unix.SYS_IO_URING_SETUP, "--engine", "uring", "mmsg"},
		{"eBPF", unix.SYS_BPF, "--steering", "ebpf", "hash"},
	} {
		t.Run(c.feature, func(t *testing.T) {
			r := newRig(t, auto)
			r.setup = append(r.setup, forbid(c.call))
			if err := r.launchFromFlags(c.flag, c.by); err == nil || !strings.Contains(err.Error(), "exit status 1") {
				t.Fatalf("with %s %s: got %v, want exit status 1", c.flag, c.by, err)
			}

			r.echo(r.Backends, at(echoPort, v4.Backends[0])...)
			r.must(r.launchFromFlags("--workers", "2"))
			r.exchange(100, r.open(8, vip(v4, echoPort), small)...)
			s := r.status()
			i := slices.IndexFunc(s.Fallbacks, func(f node.Fallback) bool { return strings.Contains(f.Feature, c.feature) })
			if i < 0 || s.Engine != c.use && s.Steering != c.use {
				t.Fatalf("engine %s, steering %s, fallbacks %v; want %s in place of %s", s.Engine, s.Steering, s.Fallbacks, c.use, c.feature)
			}
			cause := s.Fallbacks[i].Cause
			if cause == "" || !strings.Contains(r.cli("status"), cause) || strings.Count(r.weir.Log(), cause) != 1 {
				t.Errorf("the cause %q must be in weir status, and in the log once", cause)
			}
		})
	}
}

func TestSIGTERMLeavesNothing(t *testing.T) {
	each(t, allModes, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4), r.echoService(v6))
		r.open(8, vip(v4, echoPort), small)
		weir := r.weir
		r.stop(syscall.SIGTERM)

		for _, path := range []string{weir.RunDir(), r.pinDir} {
			if _, err := os.Stat(path); err == nil {
				t.Errorf("%s is left", path)
			}
		}
		if sockets := r.run(r.Node, "ss", "--udp", "--all", "--numeric", "--no-header"); sockets != "" {
			t.Errorf("sockets are left:\n%s", sockets)
		}
		for _, dev := range []string{site.Front, site.Back} {
			if xdp := r.link(r.Node, dev).Xdp; xdp != nil && xdp.Attached {
				t.Errorf("XDP is left on %s", dev)
			}
		}
		if _, err := weir.Run("status"); err == nil || !strings.Contains(err.Error(), "exit status 1") {
			t.Errorf("weir status gave %v, want exit status 1", err)
		}
	})
}

func TestStartsAgainAfterSIGKILL(t *testing.T) {
	each(t, allModes, func(_ *testing.T, r *rig) {
		config := r.echoService(v4)
		r.start(config)
		flows := r.open(8, vip(v4, echoPort), small)
		for range 2 {
			r.stop(syscall.SIGKILL)
			r.start(config)
			for _, f := range flows {
				backend := f.Path.To
				f.Path = numbered.Path{} // its upstream port is new
				r.exchange(1, f)
				if f.Path.To != backend {
					r.t.Errorf("%s went to %s, and before the restart to %s", f.Client(), f.Path.To, backend)
				}
			}
			r.wantSteered()
		}
	})
}

func TestBpftoolShowsNamedFields(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	r.start(r.echoService(v4))
	r.open(1, vip(v4, echoPort), small)
	pins, err := filepath.Glob(filepath.Join(r.status().PinDir, "*"))
	if r.must(err); len(pins) == 0 {
		t.Fatal("no map is pinned")
	}
	// The kernel keeps no BTF for maps whose values are its own objects, nor for a ring.
	exempt := regexp.MustCompile(`^\d+: (reuseport_sockarray|cpumap|devmap_hash|prog_array|array_of_maps|ringbuf) `)
	for _, pin := range pins {
		if info := r.run(r.Node, "bpftool", "map", "show", "pinned", pin); !strings.Contains(info, "btf_id") && !exempt.MatchString(info) {
			t.Errorf("%s has no BTF:\n%s", filepath.Base(pin), info)
		}
	}
	dump := r.run(r.Node, "bpftool", "map", "dump", "pinned", filepath.Join(r.pinDir, "listeners"))
	for _, field := range []string{`"key"`, `"port"`} {
		if !strings.Contains(dump, field) {
			t.Errorf("the dump of the listeners lacks %s:\n%s", field, dump)
		}
	}
}

func TestXDPPassesOtherTraffic(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	r.start(r.echoService(v4), r.echoService(v6))
	for _, f := range site.Families {
		r.ping(r.Clients, f.VIPs[0])
		r.iperf(r.Clients, r.Node, vip(f, echoPort)) // TCP, on the service's own port
		r.echo(r.Node, vip(f, 8))
		r.exchange(10, r.open(1, vip(f, 8), small)...)
	}
	if s := r.status(); s.In.Packets != 0 || s.Drops.Total() != 0 || s.BPF.XDP["other"] == 0 {
		t.Errorf("the workers saw %d packets, drops are %v and XDP counted %v; want all under other", s.In.Packets, s.Drops, s.BPF.XDP)
	}
}
