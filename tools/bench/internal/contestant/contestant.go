// Package contestant configures and runs the programs that are measured.
package contestant

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"weir/internal/netlab"
	"weir/internal/spec"
	"weir/tools/internal/swarm"
)

// Program names a contestant's binary.
type Program string

// The programs.
const (
	Weir        Program = "weir"
	Nginx       Program = "nginx"
	WireGuardGo Program = "wireguard-go"
)

// Offload is weir's key of that name. The zero value is off.
type Offload string

// The offload modes.
const (
	XDP Offload = "xdp"
	TC  Offload = "tc"
)

// Spec is a program and its settings.
type Spec struct {
	Name    string
	Program Program
	Workers int // default 1
	Peers   int // of a tunnel

	// weir only.
	Engine  spec.Engine // default uring
	Offload Offload
	NoGSO   bool
}

// Host is where a contestant runs.
type Host struct {
	NS         *netlab.NS
	Binaries   map[Program]string
	CPUs       []int    // that it may use; its workers take the first
	Interfaces []string // that weir offloads on
	NodeKeys   []string // more lines for weir's [node]
	WeirFlags  []string
}

// Relay is the job of relaying one address.
type Relay struct {
	Listen   netip.AddrPort
	Backends []netip.AddrPort
}

// Tunnel is the job of being one end of a WireGuard tunnel.
type Tunnel struct {
	PrivateKey swarm.Key
	Port       uint16
	Address    netip.Prefix
	Peers      []Peer
}

// Peer is the other end of a [Tunnel].
type Peer struct {
	PublicKey swarm.Key
	Allowed   netip.Prefix
	Endpoint  netip.AddrPort // optional
}

// Running is a contestant that serves.
type Running struct {
	*netlab.Process
	// Startup is the time from its start until it served.
	Startup time.Duration
	// Interface is the name of its tunnel device.
	Interface string

	dir string
}

// StartRelay starts weir or nginx and waits until it serves.
func StartRelay(ctx context.Context, h Host, s Spec, job Relay) (*Running, error) {
	return start(s, func(r *Running) error {
		if s.Program == Nginx {
			return r.nginx(ctx, h, s, job)
		}
		return r.weir(ctx, h, s, weirService(job))
	})
}

// StartTunnel starts weir or wireguard-go and waits until it has all its peers.
func StartTunnel(ctx context.Context, h Host, s Spec, job Tunnel) (*Running, error) {
	return start(s, func(r *Running) error {
		r.Interface = "wg" + filepath.Base(r.dir)[len(dirPrefix):]
		if s.Program == WireGuardGo {
			return r.wireGuardGo(ctx, h, job)
		}
		file, err := r.write(r.Interface+".conf", wgQuick(job))
		if err != nil {
			return err
		}
		return r.weir(ctx, h, s, fmt.Sprintf("[[tunnel]]\nconfig = %q\n", file))
	})
}

const (
	dirPrefix = "weir-bench-"
	logName   = "log"
)

func start(s Spec, launch func(*Running) error) (*Running, error) {
	dir, err := os.MkdirTemp("", dirPrefix)
	if err != nil {
		return nil, err
	}
	r := &Running{dir: dir}
	if err := launch(r); err != nil {
		defer r.Close()
		return nil, fmt.Errorf("start %s: %w\n%s", s.Name, err, r.Log())
	}
	return r, nil
}

// Close stops the program and removes its files.
func (r *Running) Close() {
	if r.Process != nil {
		_ = r.Stop(syscall.SIGTERM) // how it ends is no part of a result
	}
	_ = os.RemoveAll(r.dir)
}

// Log is the end of what the program has printed.
func (r *Running) Log() []byte {
	text, _ := os.ReadFile(filepath.Join(r.dir, logName)) // there may be none
	return text[max(0, len(text)-2000):]
}

func (r *Running) write(name, text string) (string, error) {
	path := filepath.Join(r.dir, name)
	return path, os.WriteFile(path, []byte(text), 0o600)
}

// run starts cmd and waits until ready succeeds.
func (r *Running) run(ctx context.Context, h Host, cmd *exec.Cmd, ready func() error) error {
	log, err := os.Create(filepath.Join(r.dir, logName))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	began := time.Now()
	if r.Process, err = h.NS.Start(cmd, netlab.OnCPUs(h.CPUs...)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		err := ready()
		if err == nil {
			r.Startup = time.Since(began)
			return nil
		}
		select {
		case <-r.Done():
			return fmt.Errorf("it ended with status %d", cmd.ProcessState.ExitCode())
		case <-ctx.Done():
			return fmt.Errorf("it is not ready: %w", err)
		case <-time.After(5 * time.Millisecond):
		}
	}
}
