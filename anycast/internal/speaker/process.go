package speaker

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	answerPatience = 10 * time.Second
	exitPatience   = 3 * time.Second
)

// Process is the daemon's hold on a speaker, which need not be its child.
type Process struct {
	PID   int
	pipe  pipe
	pidfd int
}

// Start runs this program again, with arguments that make it call Serve.
func Start(args []string) (*Process, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make the speaker's pipe: %w", err)
	}
	defer unix.Close(pair[1])
	_ = unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_SNDBUF, maxMessage) // the usual default is enough too
	null, err := os.Open(os.DevNull)
	if err != nil {
		unix.Close(pair[0])
		return nil, err
	}
	defer null.Close()
	p := &Process{pipe: pipe{fd: pair[0]}}
	// No parent-death signal: the speaker lives as long as anyone holds the pipe.
	p.PID, err = syscall.ForkExec("/proc/self/exe", append([]string{os.Args[0]}, args...), &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{0: null.Fd(), 1: uintptr(unix.Stderr), 2: uintptr(unix.Stderr), pipeFD: uintptr(pair[1])},
		Sys:   &syscall.SysProcAttr{Setsid: true, PidFD: &p.pidfd},
	})
	if err != nil {
		unix.Close(pair[0])
		return nil, fmt.Errorf("start the speaker: %w", err)
	}
	return p, nil
}

// Files returns copies of the descriptors, for Adopt.
func (p *Process) Files() (files []*os.File, err error) {
	fds, err := duplicate(p.pipe.fd, p.pidfd)
	for _, fd := range fds {
		files = append(files, os.NewFile(uintptr(fd), "speaker"))
	}
	return files, err
}

// Adopt takes hold of a running speaker. The files stay the caller's.
func Adopt(pid int, files []*os.File) (*Process, error) {
	if len(files) != 2 {
		return nil, fmt.Errorf("a speaker has 2 descriptors, not %d", len(files))
	}
	fds, err := duplicate(int(files[0].Fd()), int(files[1].Fd()))
	if err != nil {
		return nil, err
	}
	return &Process{PID: pid, pipe: pipe{fd: fds[0]}, pidfd: fds[1]}, nil
}

func duplicate(fds ...int) (copies []int, err error) {
	for _, fd := range fds {
		c, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			for _, c := range copies {
				unix.Close(c)
			}
			return nil, fmt.Errorf("copy the speaker's descriptors: %w", err)
		}
		copies = append(copies, c)
	}
	return copies, nil
}

// Exchange sends an order and waits for its report. After an error the speaker
// is of no more use.
func (p *Process) Exchange(o Order) (Report, error) {
	o.Version, o.ID = Version, rand.Uint64() //nolint:gosec // it only tells our reports from an earlier holder's
	err := send(&p.pipe, o)
	for deadline := time.Now().Add(answerPatience); err == nil; {
		var r Report
		if r, err = receive[Report](&p.pipe, deadline); err == nil && r.ID == o.ID {
			return r, nil
		}
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
		return Report{}, errors.New("the speaker has ended")
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Report{}, fmt.Errorf("the speaker did not answer within %v", answerPatience)
	}
	return Report{}, fmt.Errorf("talk to the speaker: %w", err)
}

// Stop has the speaker withdraw everything, and waits until it has gone.
func (p *Process) Stop() {
	_ = unix.Shutdown(p.pipe.fd, unix.SHUT_RDWR) // whoever else has a copy
	if awaitReadable(p.pidfd, time.Now().Add(exitPatience)) != nil {
		_ = unix.PidfdSendSignal(p.pidfd, unix.SIGKILL, nil, 0)
		_ = awaitReadable(p.pidfd, time.Now().Add(exitPatience))
	}
	_ = unix.Waitid(unix.P_PIDFD, p.pidfd, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG, nil) // fails unless it is our child
	p.Release()
}

// Release lets go. The speaker carries on if someone else has adopted it.
func (p *Process) Release() {
	unix.Close(p.pipe.fd)
	unix.Close(p.pidfd)
}
