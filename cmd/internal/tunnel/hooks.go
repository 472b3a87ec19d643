package tunnel

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"weir/cmd/internal/wgconf"
)

const hookPatience = time.Minute

// runHooks runs a stage's commands in order, and stops at the first that fails.
// It names them by line, since a command may hold a secret.
func (t *tunnel) runHooks(ctx context.Context, stage wgconf.Stage) error {
	for _, h := range t.hooks {
		if h.Stage != stage {
			continue
		}
		t.log.Info("running a hook", "stage", stage, "line", h.Line)
		if err := runHook(ctx, h.Command, t.name); err != nil {
			return fmt.Errorf("%s:%d: %s: %w", t.path, h.Line, stage, err)
		}
	}
	return nil
}

func runHook(ctx context.Context, command, device string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, hookPatience, fmt.Errorf("killed after %v", hookPatience))
	defer cancel()
	// The options and the variables are those of wg-quick's own shell.
	cmd := exec.CommandContext(ctx, "bash", "-e", "-o", "pipefail", "-c", "--", strings.ReplaceAll(command, "%i", device))
	cmd.Env = append(os.Environ(), "INTERFACE="+device, "LC_ALL=C")
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr // no pipe, so a hook may leave a process running
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	err := cmd.Run()
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
