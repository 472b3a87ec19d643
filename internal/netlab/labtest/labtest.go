// Package labtest gives tests namespaces of their own, and one rule for what
// happens when the machine lacks something they need.
package labtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"weir/internal/netlab"
)

// furnishedEnv keeps processes that the tests start from this same binary,
// such as fuzz workers, from mounting over what the tests use.
const furnishedEnv = "WEIR_LAB_FURNISHED"

// Main is a TestMain that runs a package's tests in a process with its own
// network and mount namespaces, as [netlab.Furnish] describes. Every thread is
// inside, so tests may use 127.0.0.0/8 and ::1 from any goroutine.
func Main(m *testing.M) {
	if !netlab.Isolated() {
		os.Exit(rerun())
	}
	if os.Getenv(furnishedEnv) == "" {
		if err := errors.Join(netlab.Furnish(), os.Setenv(furnishedEnv, "1")); err != nil {
			os.Exit(withoutNamespaces(err))
		}
	}
	m.Run() // the test binary exits with its result when TestMain returns
}

func rerun() (status int) {
	self, err := os.Executable()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	p, err := netlab.StartIsolated(func() *exec.Cmd {
		cmd := exec.Command(self, os.Args[1:]...)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
		return cmd
	})
	if err != nil {
		return withoutNamespaces(err)
	}
	if err := p.Wait(); err != nil {
		fmt.Fprintln(os.Stderr, "tests:", err)
		return 1
	}
	return 0
}

func withoutNamespaces(cause error) (status int) {
	fmt.Fprintln(os.Stderr, "no test ran: they need network namespaces:", cause)
	if inCI() {
		return 1
	}
	return 0
}

func inCI() bool { return os.Getenv("CI") == "true" }

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// NS creates a namespace that lasts as long as the test.
func NS(t testing.TB) *netlab.NS {
	t.Helper()
	ns, err := netlab.New()
	Must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

// Here is the namespace in which [Main] runs the tests.
func Here(t testing.TB) *netlab.NS {
	t.Helper()
	if !netlab.Isolated() {
		t.Fatal("this package's TestMain must call labtest.Main")
	}
	ns, err := netlab.Current()
	Must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

// BPFFS returns an empty bpffs that lasts as long as the test.
func BPFFS(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	unmount, err := netlab.MountBPF(dir)
	Need(t, "the right to mount a bpffs", err)
	t.Cleanup(unmount)
	return dir
}

// Eventually waits until done reports true, and ends the test if that takes
// longer than the busiest machine could explain.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(30 * time.Second)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
		time.Sleep(pause)
	}
}
