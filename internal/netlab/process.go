package netlab

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a program that runs in a namespace. The kernel kills it if ours
// ends first.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error // valid once done is closed
}

// Start runs cmd in the namespace. Each setup function is first called on the
// thread that forks, so the program inherits what it changes there: CPU
// affinity, a seccomp filter, a mount namespace.
func (ns *NS) Start(cmd *exec.Cmd, setup ...func() error) (*Process, error) {
	return start(ns.Go, cmd, setup)
}

func start(onThread func(func() error) <-chan error, cmd *exec.Cmd, setup []func() error) (*Process, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	if cmd.WaitDelay == 0 {
		cmd.WaitDelay = time.Second // a grandchild may hold its output open
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	started := make(chan struct{})
	// Pdeathsig fires when the thread that forked ends, so that thread waits.
	failed := onThread(func() error {
		for _, f := range setup {
			if err := f(); err != nil {
				return err
			}
		}
		if err := cmd.Start(); err != nil {
			return err
		}
		close(started)
		p.err = cmd.Wait()
		close(p.done)
		return nil
	})
	select {
	case <-started:
	case err := <-failed:
		if err != nil {
			return nil, fmt.Errorf("start %s: %w", filepath.Base(cmd.Path), err)
		}
	}
	return p, nil
}

// Run starts cmd in the namespace and waits for it.
func (ns *NS) Run(cmd *exec.Cmd, setup ...func() error) error {
	p, err := ns.Start(cmd, setup...)
	if err != nil {
		return err
	}
	return p.Wait()
}

// OnCPUs is a setup function for Start that confines a program to cpus.
func OnCPUs(cpus ...int) func() error {
	return func() error {
		var set unix.CPUSet
		for _, cpu := range cpus {
			set.Set(cpu)
		}
		if err := unix.SchedSetaffinity(0, &set); err != nil {
			return fmt.Errorf("pin to CPUs %v: %w", cpus, err)
		}
		return nil
	}
}

// PID is the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the process to end, and returns what exec.Cmd.Wait did. It
// may be called any number of times.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Signal sends sig to the process, unless it has ended.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.cmd.Process.Signal(sig) // fails only if it has ended
}

// Stop sends sig and waits for the process, which is killed after 10 seconds.
func (p *Process) Stop(sig syscall.Signal) error {
	p.Signal(sig)
	defer time.AfterFunc(10*time.Second, func() { p.Signal(syscall.SIGKILL) }).Stop()
	return p.Wait()
}
