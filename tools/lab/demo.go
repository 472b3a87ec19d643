// Package lab is weir's demo. It needs no program but weir itself, and for
// the POP a router.
package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"weir/internal/netlab"
)

// insideEnv marks the copy of the program that runs in the demo's namespaces.
const insideEnv = "WEIR_DEMO_INSIDE"

// Demo sets up clients, a node and backends in network namespaces, sends
// traffic through the node and tells out what happened. It fails if any was lost.
//
// self is the weir binary. Demo runs "self demo" in namespaces that hold all
// of the demo's devices, files and pins, and that end with it, however it ends.
func Demo(ctx context.Context, self string, out io.Writer) error {
	return isolate(ctx, out, perform, self, "demo")
}

// isolate runs a command in new namespaces, where it comes back here and performs.
func isolate(ctx context.Context, out io.Writer, perform func(context.Context, io.Writer) error, self string, args ...string) error {
	if os.Getenv(insideEnv) != "" {
		return perform(ctx, out)
	}
	var stderr strings.Builder
	inside, err := netlab.StartIsolated(func() *exec.Cmd {
		cmd := exec.Command(self, args...)
		cmd.Env = append(withoutSettings(os.Environ()), insideEnv+"=1", "QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING=true")
		cmd.Stdout, cmd.Stderr = out, &stderr
		return cmd
	})
	if err != nil {
		return fmt.Errorf("set up the demo: %w", err)
	}
	select {
	case <-inside.Done():
	case <-ctx.Done():
	}
	err = inside.Stop(syscall.SIGTERM)
	switch message := strings.TrimSpace(stderr.String()); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return errors.New("the demo was interrupted; nothing is left behind")
	case message != "":
		return errors.New(strings.TrimPrefix(message, "weir: "))
	}
	return fmt.Errorf("run the demo: %w", err)
}

// withoutSettings keeps the demo's daemon out of a real one's directories.
func withoutSettings(env []string) []string {
	return slices.DeleteFunc(env, func(v string) bool { return strings.HasPrefix(v, "WEIR_") })
}
