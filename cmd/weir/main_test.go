package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
)

// TestMain makes this binary weir itself when it is called by that name.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "weir" {
		main()
	}
	labtest.Main(m)
}

func TestCommands(t *testing.T) { runScripts(t, "testdata/commands") }

func TestRelay(t *testing.T) {
	labtest.NeedBPF(t)
	for _, program := range []string{"ip", "unshare"} {
		labtest.NeedProgram(t, program)
	}
	runScripts(t, "testdata/relay")
}

func TestTunnel(t *testing.T) {
	labtest.NeedTUN(t)
	for _, program := range []string{"ip", "wg"} {
		labtest.NeedProgram(t, program)
	}
	runScripts(t, "testdata/tunnel")
}

func TestEveryCommandAndFlagIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/commands.md")
	labtest.Must(t, err)
	var visit func(path string, commands []*cli.Command)
	visit = func(path string, commands []*cli.Command) {
		for _, c := range commands {
			words := []string{path + " " + c.Name}
			for _, f := range c.Flags {
				words = append(words, "--"+f.Names()[0])
			}
			for _, word := range words {
				if !strings.Contains(string(page), word) {
					t.Errorf("%s is not documented", word)
				}
			}
			visit(words[0], c.Subcommands)
		}
	}
	visit("weir", newApp().Commands)
}

func runScripts(t *testing.T, dir string) {
	self, err := os.Executable()
	labtest.Must(t, err)
	bin := t.TempDir()
	labtest.Must(t, os.Symlink(self, filepath.Join(bin, "weir")))
	testscript.Run(t, testscript.Params{
		Dir:      dir,
		Deadline: time.Now().Add(5 * time.Minute),
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", bin+":"+env.Getenv("PATH")+":/usr/sbin:/sbin")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Setenv("WEIR_STATE_DIR", filepath.Join(env.WorkDir, "state"))
			for n := range byte(4) {
				private := wgtypes.Key{1: n + 1, 31: 64}
				env.Setenv(fmt.Sprint("PRIVATE", n), private.String())
				env.Setenv(fmt.Sprint("PUBLIC", n), private.PublicKey().String())
			}
			// Each script has a host of its own. Its commands start on this
			// thread, which is thrown away afterwards.
			runtime.LockOSThread()
			if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS); err != nil {
				return err
			}
			return netlab.Furnish()
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exits, "until": until, "term": send(syscall.SIGTERM), "hangup": send(syscall.SIGHUP),
			"expand": expand, "backend": backend, "ask": ask, "wgctrl": useWgctrl,
		},
	})
}

// exits CODE PROGRAM ARG... runs a program that must exit with CODE.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	code := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

// until PATTERN PROGRAM ARG... repeats a program until it succeeds and prints PATTERN.
func until(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[0])
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if ts.Exec(args[1], args[2:]...) == nil && pattern.MatchString(ts.ReadFile("stdout")) {
			return
		}
	}
	ts.Fatalf("gave up waiting")
}

// send makes a command that signals the background programs.
func send(signal syscall.Signal) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, _ bool, _ []string) {
		for _, cmd := range ts.BackgroundCmds() {
			ts.Check(cmd.Process.Signal(signal))
		}
	}
}

// expand FILE... replaces the variables in files.
func expand(ts *testscript.TestScript, _ bool, args []string) {
	for _, name := range args {
		ts.Check(os.WriteFile(ts.MkAbs(name), []byte(os.Expand(ts.ReadFile(name), ts.Getenv)), 0o600))
	}
}

func listen(ts *testscript.TestScript, addr string) *net.UDPConn {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
	ts.Check(err)
	return conn
}

// backend ADDR starts a server that answers every datagram with ADDR.
func backend(ts *testscript.TestScript, _ bool, args []string) {
	conn := listen(ts, args[0])
	ts.Defer(func() { _ = conn.Close() })
	go func() {
		for {
			_, from, err := conn.ReadFromUDPAddrPort(make([]byte, 64))
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort([]byte(args[0]), from)
		}
	}()
}

// ask FROM TO sends a datagram and prints the answer.
func ask(ts *testscript.TestScript, _ bool, args []string) {
	conn := listen(ts, args[0])
	defer conn.Close()
	_, err := conn.WriteToUDPAddrPort([]byte("?"), netip.MustParseAddrPort(args[1]))
	ts.Check(errors.Join(err, conn.SetDeadline(time.Now().Add(time.Minute))))
	answer := make([]byte, 64)
	n, err := conn.Read(answer)
	ts.Check(err)
	fmt.Fprintf(ts.Stdout(), "%s\n", answer[:n])
}

// wgctrl DEVICE KEY adds a peer through that library, and prints what it then reads.
func useWgctrl(ts *testscript.TestScript, _ bool, args []string) {
	client, err := wgctrl.New()
	ts.Check(err)
	defer client.Close()
	key, err := wgtypes.ParseKey(args[1])
	ts.Check(err)
	ts.Check(client.ConfigureDevice(args[0], wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: key}}}))
	device, err := client.Device(args[0])
	ts.Check(err)
	fmt.Fprintf(ts.Stdout(), "%v has %d peers\n", device.PublicKey, len(device.Peers))
}
