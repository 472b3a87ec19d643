// Package node runs a weir binary in a namespace and talks to it as a user
// does: through its commands and its control socket.
package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"weir/internal/netlab"
)

// patience bounds a start or a command. Only a hang takes that long.
const patience = time.Minute

// Config says how to run a daemon.
type Config struct {
	Binary  string
	Dir     string   // for its control socket and its log
	Args    []string // after "weir run"
	Env     []string
	Wrapper []string       // a command, such as prlimit, that ends by executing weir
	Setup   []func() error // as for netlab.NS.Start
}

// Node is a running daemon.
type Node struct {
	*netlab.Process
	config Config
	client *http.Client
}

// Start runs a daemon and waits until it serves.
func Start(ns *netlab.NS, c Config) (*Node, error) {
	n := &Node{config: c}
	n.client = &http.Client{Timeout: patience, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(n.RunDir(), "control.sock"))
		},
	}}
	log, err := os.Create(n.logFile())
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := n.command(context.Background(), slices.Concat(c.Wrapper, []string{c.Binary, "run"}, c.Args))
	cmd.Stdout, cmd.Stderr = log, log
	if n.Process, err = ns.Start(cmd, c.Setup...); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		select {
		case <-n.Done():
			return nil, fmt.Errorf("weir run ended early (%s): %s", cmd.ProcessState, n.Log())
		case <-time.After(5 * time.Millisecond):
		}
		if n.request(http.MethodGet, "/v1/status", "") == nil {
			return n, nil
		}
	}
	_ = cmd.Process.Kill()
	return nil, errors.Join(fmt.Errorf("weir run did not start serving: %s", n.Log()), n.Wait())
}

// RunDir is where the daemon keeps its control socket.
func (n *Node) RunDir() string { return filepath.Join(n.config.Dir, "run") }

func (n *Node) logFile() string { return filepath.Join(n.config.Dir, "weir.log") }

// Log is what the daemon has printed.
func (n *Node) Log() string {
	text, err := os.ReadFile(n.logFile())
	if err != nil {
		return err.Error()
	}
	return string(bytes.TrimSpace(text))
}

func (n *Node) command(ctx context.Context, argv []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(append(os.Environ(), "WEIR_RUN_DIR="+n.RunDir(), "WEIR_STATE_DIR="+filepath.Join(n.config.Dir, "state")), n.config.Env...)
	return cmd
}

// Run runs a weir command against the daemon and returns what it prints.
func (n *Node) Run(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := n.command(ctx, append([]string{n.config.Binary}, args...))
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("weir %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(stderr.String()))
	}
	return stdout.String(), nil
}

// Ask runs a command with --json and decodes its answer.
func Ask[T any](n *Node, args ...string) (answer T, err error) {
	out, err := n.Run(slices.Concat(args, []string{"--json"})...)
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal([]byte(out), &answer); err != nil {
		return answer, fmt.Errorf("decode the answer to weir %s: %w", strings.Join(args, " "), err)
	}
	return answer, nil
}

// Move does what "weir bucket move" does, without the cost of a process.
func (n *Node) Move(bucket, worker int) error {
	return n.request(http.MethodPost, fmt.Sprintf("/v1/buckets/%d/move", bucket), fmt.Sprintf(`{"worker": %d}`, worker))
}

func (n *Node) request(method, path, body string) error {
	req, err := http.NewRequest(method, "http://weir"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	resp, err := n.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, bytes.TrimSpace(answer))
	}
	return err
}
