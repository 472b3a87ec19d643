package main

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/bench/internal/rig"
)

// asBench makes the test binary act as the command.
const asBench = "WEIR_TEST_AS_BENCH"

func TestMain(m *testing.M) {
	if os.Getenv(asBench) != "" {
		main()
		return
	}
	labtest.Main(m)
}

func bench(t *testing.T, format string, args ...any) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	labtest.Must(t, err)
	cmd := exec.CommandContext(t.Context(), self, strings.Fields(fmt.Sprintf(format, args...))...)
	cmd.Dir, cmd.Env, cmd.Stderr = t.TempDir(), append(os.Environ(), asBench+"=1"), t.Output()
	return cmd
}

// serve starts a role in ns and waits until it listens on control.
func serve(t *testing.T, ns *netlab.NS, control string, cmd *exec.Cmd) {
	t.Helper()
	cmd.Args = append(cmd.Args, "-control", control)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	p, err := ns.Start(cmd)
	labtest.Must(t, err)
	t.Cleanup(func() { <-p.Done() })
	labtest.Eventually(t, control+" to listen", func() bool {
		return ns.Do(func() error {
			conn, err := net.Dial("tcp", control)
			if err == nil {
				conn.Close()
			}
			return err
		}) == nil
	})
}

func TestRolesMeasureAcrossNamespaces(t *testing.T) {
	labtest.NeedBPF(t)
	labtest.NeedProgram(t, "nginx")
	r, err := rig.New()
	labtest.Must(t, err)
	t.Cleanup(r.Close)
	labtest.Must(t, r.Clients.SetRoutes(netlab.Route{To: "0.0.0.0/0", Via: rig.Front.String()}))
	var allowed unix.CPUSet
	labtest.Must(t, unix.SchedGetaffinity(0, &allowed))
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}

	far, device := rig.Backend.String()+":7000", rig.Front.String()+":7000"
	serve(t, r.Backends, far, bench(t, "sink -interface %s -backend %s:9000", rig.Link, rig.Backend))
	serve(t, r.Device, device, bench(t, "device -cpus %d -listen %s:9000 -backend %s:9000", cpu, rig.Front, rig.Backend))
	var out bytes.Buffer
	cmd := bench(t, "load -device %s -sink %s -load-cpu %d -workloads small,bulk -contestants nginx -quick -duration 500ms -in-flight 128", device, far, cpu)
	cmd.Stdout = &out
	labtest.Must(t, r.Clients.Run(cmd))
	if got := strings.Count(out.String(), " kpps "); got != 2 {
		t.Errorf("%d rates, want 2:\n%s", got, &out)
	}
}
