package netlab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// isolatedEnv tells a process that StartIsolated started it, or an ancestor.
// It holds the identity of the mount namespace that was left.
const isolatedEnv = "WEIR_LAB_LEFT"

// StartIsolated runs a program in network and mount namespaces of its own.
// Where we may not create those, it is root in a new user namespace too.
// The program calls [Furnish] first. As an exec.Cmd starts only once,
// command is called for each attempt.
func StartIsolated(command func() *exec.Cmd) (*Process, error) {
	left, err := mountNamespace()
	if err != nil {
		return nil, err
	}
	try := func(attr syscall.SysProcAttr) (*Process, error) {
		cmd := command()
		cmd.Env = append(cmd.Environ(), isolatedEnv+"="+left)
		attr.Cloneflags |= unix.CLONE_NEWNET | unix.CLONE_NEWNS
		cmd.SysProcAttr = &attr
		return start(onSpareThread, cmd, nil)
	}
	p, err := try(syscall.SysProcAttr{})
	if !errors.Is(err, unix.EPERM) {
		return p, err
	}
	p, err = try(syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	})
	if err != nil {
		return nil, fmt.Errorf("creating namespaces takes root or unprivileged user namespaces: %w", err)
	}
	return p, nil
}

func mountNamespace() (string, error) {
	id, err := os.Readlink("/proc/self/ns/mnt")
	if err != nil {
		return "", fmt.Errorf("identify the mount namespace: %w", err)
	}
	return id, nil
}

// Isolated reports whether this process descends from [StartIsolated].
func Isolated() bool {
	left := os.Getenv(isolatedEnv)
	here, err := mountNamespace()
	return err == nil && left != "" && left != here
}

// Furnish readies an isolated process: its mounts become private, lo comes
// up, and /run is empty, so control and WireGuard sockets meet no others.
// /sys/fs/bpf is an empty bpffs, if we may mount one.
func Furnish() error {
	if !Isolated() {
		return errors.New("furnish namespaces: this process has none of its own")
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=0755"); err != nil {
		return fmt.Errorf("mount a tmpfs on /run: %w", err)
	}
	_, _ = MountBPF("/sys/fs/bpf") // refused in a user namespace, as eBPF is
	ns, err := Current()
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.prepare()
}

// MountBPF mounts an empty bpffs on dir. In an isolated process no one else
// sees it, and it goes, with its pins, when the process does.
func MountBPF(dir string) (unmount func(), err error) {
	if err := unix.Mount("bpf", dir, "bpf", 0, "mode=0700"); err != nil {
		return nil, fmt.Errorf("mount a bpffs on %s: %w", dir, err)
	}
	return func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }, nil
}
