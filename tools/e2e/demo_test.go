package e2e

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
)

// publicCopy is the path of a copy of the binary that anyone may run.
func publicCopy(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	labtest.Must(t, os.Chmod(filepath.Dir(dir), 0o755))
	program, err := os.ReadFile(built("weir"))
	labtest.Must(t, err)
	path := filepath.Join(dir, "weir")
	// A child forked meanwhile would hold the file open for writing.
	syscall.ForkLock.RLock()
	err = os.WriteFile(path, program, 0o755)
	syscall.ForkLock.RUnlock()
	labtest.Must(t, err)
	return path
}

// demo is "weir demo", from a public copy, with no other program in reach.
func demo(t *testing.T) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(publicCopy(t), "demo")
	dir := filepath.Dir(cmd.Path)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + dir}
	return cmd
}

// wantGone waits until no process runs the binary at path.
func wantGone(t *testing.T, path string) {
	t.Helper()
	labtest.Eventually(t, "the demo's processes to end", func() bool {
		links, _ := filepath.Glob("/proc/[0-9]*/exe")
		return !slices.ContainsFunc(links, func(link string) bool {
			target, _ := os.Readlink(link)
			return target == path
		})
	})
}

func runDemo(t *testing.T, cmd *exec.Cmd, phrases ...string) {
	t.Helper()
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := labtest.NS(t).Run(cmd); err != nil {
		t.Fatalf("weir demo: %v\n%s", err, &out)
	}
	for _, want := range append(phrases, "DNS", "QUIC", "worker 1", "0 lost, 0 duplicated, 0 reordered") {
		if !strings.Contains(out.String(), want) {
			t.Errorf("the demo does not say %q:\n%s", want, &out)
		}
	}
	wantGone(t, cmd.Path)
}

func TestDemo(t *testing.T) {
	t.Parallel()
	labtest.NeedBPF(t)
	labtest.NeedTUN(t)
	runDemo(t, demo(t), "ebpf steering", "handshakes: 1")
}

func TestDemoWithoutRoot(t *testing.T) {
	t.Parallel()
	cmd := demo(t)
	if unix.Chown(cmd.Path, nobody, nobody) == nil { // or else the tests have no root either
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	runDemo(t, cmd, "fell back from eBPF")
}

func TestInterruptedDemoCleansUp(t *testing.T) {
	t.Parallel()
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		cmd := demo(t)
		reader, writer, err := os.Pipe()
		labtest.Must(t, err)
		defer reader.Close()
		cmd.Stdout = writer
		p, err := labtest.NS(t).Start(cmd)
		labtest.Must(t, err)
		labtest.Must(t, writer.Close())
		_, err = bufio.NewReader(reader).ReadString('\n') // the daemon is up
		labtest.Must(t, err)

		if p.Stop(sig) == nil {
			t.Errorf("after %v the demo reported success", sig)
		}
		if rest, _ := io.ReadAll(reader); strings.Contains(string(rest), "Done") {
			t.Errorf("after %v the demo went on:\n%s", sig, rest)
		}
		wantGone(t, cmd.Path)
	}
}
