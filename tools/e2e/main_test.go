// Package e2e tests the weir binary from outside, in network namespaces, with
// clients and servers that others wrote.
//
// It builds weir and wireguard-go into build/e2e. To test other binaries, name
// a directory that holds both in WEIR_E2E_BIN.
package e2e

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"weir/internal/netlab/labtest"
)

const (
	binEnv     = "WEIR_E2E_BIN"
	moduleRoot = "../.."
)

func TestMain(m *testing.M) {
	// Before labtest.Main, behind which no module can be downloaded.
	if os.Getenv(binEnv) == "" {
		if err := build(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
	// Many tests wait for timers. An explicit -parallel still wins.
	_ = flag.Set("test.parallel", "4")
	labtest.Main(m)
}

func build() error {
	dir, err := filepath.Abs(filepath.Join(moduleRoot, "build/e2e"))
	if err != nil {
		return err
	}
	for name, pkg := range map[string]string{"weir": "weir/cmd/weir", "wireguard-go": "golang.zx2c4.com/wireguard"} {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-o", filepath.Join(dir, name), pkg)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", pkg, err, out)
		}
	}
	return os.Setenv(binEnv, dir)
}

// built is the path of weir or of wireguard-go.
func built(name string) string {
	dependOnSources()
	return filepath.Join(os.Getenv(binEnv), name)
}

// dependOnSources looks at weir's source folders, which these tests do not
// import, so that go test reuses a result only while they are unchanged.
var dependOnSources = sync.OnceFunc(func() {
	_ = filepath.WalkDir(moduleRoot, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && path != moduleRoot && entry.IsDir() && (entry.Name() == "build" || strings.HasPrefix(entry.Name(), ".")) {
			return fs.SkipDir
		}
		return nil
	})
})

// mode is one way to run weir.
type mode struct{ engine, steering, offload string }

var (
	tuned  = mode{"uring", "ebpf", "off"}
	plain  = mode{"mmsg", "hash", "off"}
	polled = mode{"sqpoll", "ebpf", "off"}

	// socketModes carry every packet through the workers.
	socketModes = []mode{tuned, {"uring", "hash", "off"}, {"mmsg", "ebpf", "off"}, plain, polled}
	// offloadModes has "auto" on devices and a host that nobody prepared.
	offloadModes = []mode{{"uring", "ebpf", "xdp"}, {"uring", "ebpf", "tc"}, {"mmsg", "ebpf", "auto"}}
	allModes     = slices.Concat(socketModes, offloadModes)
)

func (m mode) ebpf() bool     { return m.steering == "ebpf" }
func (m mode) offloads() bool { return m.ebpf() && m.offload != "off" }

func (m mode) String() string {
	if m.offloads() {
		return m.engine + "-" + m.offload
	}
	return m.engine + "-" + m.steering
}

// spinning admits one sqpoll node at a time: each wants two cores to itself.
var spinning sync.Mutex

// each runs test in each of the modes, every time on a new site.
func each(t *testing.T, modes []mode, test func(*testing.T, *rig)) {
	t.Parallel()
	for _, m := range modes {
		t.Run(m.String(), func(t *testing.T) {
			t.Parallel()
			if m == polled {
				spinning.Lock()
				t.Cleanup(spinning.Unlock)
			}
			test(t, newRig(t, m))
		})
	}
}
