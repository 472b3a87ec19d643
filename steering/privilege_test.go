package steering

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

// withCapabilities runs f on a thread that has only these capabilities.
func withCapabilities(f func() error, capabilities ...int) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good: the thread ends with the goroutine
		var sets [2]unix.CapUserData
		for _, c := range capabilities {
			sets[c/32].Effective |= 1 << (c % 32)
			sets[c/32].Permitted |= 1 << (c % 32)
		}
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return <-done
}

// Without CAP_PERFMON the verifier is much stricter.
func TestEveryProgramLoadsWithLeastPrivilege(t *testing.T) {
	labtest.NeedBPF(t)
	err := withCapabilities(func() error {
		k, err := Load(Config{Workers: 1, Buckets: 8, Offload: spec.OffloadAuto, CPUs: []int{0}})
		if err != nil {
			return err
		}
		defer k.Close()
		own := map[string]*ebpf.Map{}
		for _, name := range []string{"device_mac", "hosts", "prefixes", "tc_program"} {
			if own[name], err = newMap(k.objects.spec.Maps[name]); err != nil {
				return err
			}
			defer own[name].Close()
		}
		for _, variant := range [][]string{
			{"weir_tun"}, {"weir_clsact"}, {"weir_tc"}, {"weir_tc", "classifying"},
			{"weir_xdp"}, {"weir_xdp", "generic_xdp"}, {"weir_xdp", "steer_cpus"},
			{"weir_xdp", "forwarding"}, {"weir_xdp", "forwarding", "steer_cpus"},
		} {
			program, err := k.objects.program(variant[0], variant[1:], own)
			if err != nil {
				return fmt.Errorf("%v: %w", variant, err)
			}
			_ = program.Close()
		}
		return k.Assign([]spec.Move{{Bucket: 1}})
	}, unix.CAP_BPF, unix.CAP_NET_ADMIN)
	if refusal := new(ebpf.VerifierError); errors.As(err, &refusal) {
		t.Logf("%-40v", refusal)
	}
	labtest.Must(t, err)
}

func TestLoadWithoutPrivilegeSaysWhatIsMissing(t *testing.T) {
	err := withCapabilities(func() error {
		_, err := Load(Config{Workers: 1, Buckets: 8})
		return err
	})
	if !errors.Is(err, unix.EPERM) || !strings.Contains(err.Error(), "CAP_BPF") {
		t.Errorf("got %v, want an error that names CAP_BPF", err)
	}
}

func TestAttachingNeedsNoMorePrivilege(t *testing.T) {
	newNetwork(t, true)
	for _, mode := range []spec.OffloadMode{spec.OffloadXDP, spec.OffloadTC} {
		labtest.Must(t, withCapabilities(func() error {
			k, err := Load(Config{Workers: 1, Buckets: 8, Offload: mode, OffloadFlows: 4})
			if err != nil {
				return err
			}
			err = k.Attach("front")
			if _, result := k.Install(flow4.offload()); result != spec.Offloaded {
				t.Errorf("%s: Install: result %d", mode, result)
			}
			return errors.Join(err, k.Close())
		}, unix.CAP_BPF, unix.CAP_NET_ADMIN))
	}
}
