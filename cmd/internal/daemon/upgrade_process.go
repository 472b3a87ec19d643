package daemon

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"weir/internal/handover"
)

// exitPatience is how long a process that has closed its socket has to end by
// itself, so that its status can be reported.
const exitPatience = 100 * time.Millisecond

// ownBinary is the path that this process was started by, with its symbolic
// links kept, so that it leads to whatever is installed there later.
func ownBinary() string {
	running, _ := os.Stat("/proc/self/exe")
	if path, err := exec.LookPath(os.Args[0]); err == nil {
		if named, err := os.Stat(path); err == nil && os.SameFile(named, running) {
			if path, err = filepath.Abs(path); err == nil {
				return path
			}
		}
	}
	path, _ := os.Executable() // if this fails too, so does an upgrade
	return path
}

// successor is the new process, as the old one sees it.
type successor struct {
	hello
	conn  *handover.Conn
	cmd   *exec.Cmd
	ended chan struct{}
}

// startSuccessor runs binary with our arguments, and waits until it proves to be a weir.
func startSuccessor(binary string, timeout time.Duration) (*successor, error) {
	conn, fd, err := handover.Pair()
	if err != nil {
		return nil, err
	}
	conn.Timeout = timeout
	theirs := os.NewFile(uintptr(fd), "hand-over")
	s := &successor{conn: conn, ended: make(chan struct{}), cmd: &exec.Cmd{
		Path: binary, Args: append([]string{binary}, os.Args[1:]...), Env: append(os.Environ(), socketEnv+"=3"),
		Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{theirs},
	}}
	err = s.cmd.Start()
	_ = theirs.Close()
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("start the new process: %w", err)
	}
	go func() {
		_ = s.cmd.Wait() // explain reads the status
		close(s.ended)
	}()
	if s.hello, _, err = handover.ReceiveJSON[hello](conn, "hello"); err != nil {
		return nil, fmt.Errorf("%w; is %s a weir that runs with these arguments?", s.explain(err), binary)
	}
	// A process that we cannot wait for might go on using keys that we take back.
	if s.PID != s.cmd.Process.Pid {
		s.stop()
		return nil, fmt.Errorf("%s starts weir as another process; a wrapper must exec it", binary)
	}
	return s, nil
}

func (s *successor) signal(sig syscall.Signal) { _ = s.cmd.Process.Signal(sig) } // fails only if it has ended

// stop returns once the process is gone. The socket stays open until then,
// because the process would take its end for a commit.
func (s *successor) stop() {
	s.signal(syscall.SIGKILL)
	<-s.ended
	s.conn.Close()
}

func otherEndClosed(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}

// explain stops the process, and says how err came about.
func (s *successor) explain(err error) error {
	closed := otherEndClosed(err)
	if closed {
		select {
		case <-s.ended:
		case <-time.After(exitPatience):
		}
	}
	s.stop()
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the new process hung, and was killed (%w)", err)
	case closed:
		return fmt.Errorf("the new process ended with %v (%w)", s.cmd.ProcessState, err)
	}
	return err
}
