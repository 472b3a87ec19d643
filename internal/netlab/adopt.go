package netlab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"
)

// Adopt follows a process that one of ours has started in its place. Its exit
// status cannot be known, so Wait returns nil. It is killed if we end first.
func Adopt(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, fmt.Errorf("follow process %d: %w", pid, err)
	}
	process, _ := os.FindProcess(pid) // never fails on Linux
	guard := exec.Command("sh", "-c", `read -r _ || kill -9 "$0"`, strconv.Itoa(pid))
	lifeline, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	p := &Process{cmd: &exec.Cmd{Process: process}, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer unix.Close(fd)
		for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
		}
		fmt.Fprintln(lifeline)
		_ = guard.Wait() // it has done nothing
	}()
	return p, nil
}
