package e2e

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// sabotageEnv makes the test binary a wrapper around a new weir: "KILL adopted 3"
// kills that just before the third "adopted" of the hand-over passes. The wrapper
// becomes weir, and leaves a child of its own between it and the old process.
const sabotageEnv = "WEIR_E2E_SABOTAGE"

const handoverFD = 3

func init() { //nolint:gochecknoinits // before TestMain makes namespaces
	plan := os.Getenv(sabotageEnv)
	if plan == "" {
		return
	}
	if len(os.Args) > 1 {
		panic(becomeWeir())
	}
	var s saboteur
	if _, err := fmt.Sscan(plan, &s.signal, &s.message, &s.count); err != nil {
		panic(err)
	}
	s.victim, _ = os.FindProcess(os.Getppid())
	old, next := streamAt(handoverFD), streamAt(handoverFD+1)
	go s.relay(next, old)
	s.relay(old, next)
}

func becomeWeir() error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	between := exec.Command(os.Args[0])
	between.Stderr, between.ExtraFiles = os.Stderr, []*os.File{os.NewFile(handoverFD, "old"), os.NewFile(uintptr(pair[0]), "new")}
	if err := between.Start(); err != nil {
		return err
	}
	_ = between.ExtraFiles[0].Close()
	if err := unix.Dup3(pair[1], handoverFD, 0); err != nil {
		return err
	}
	return syscall.Exec(os.Args[1], os.Args[1:], os.Environ())
}

func streamAt(fd uintptr) *net.UnixConn {
	conn, err := net.FileConn(os.NewFile(fd, "hand-over"))
	if err != nil {
		panic(err)
	}
	return conn.(*net.UnixConn)
}

type saboteur struct {
	signal, message string
	count           int
	victim          *os.Process
}

// relay passes messages on, as docs/upgrade.md lays them out, and exits with either end.
func (s saboteur) relay(from, to *net.UnixConn) {
	defer os.Exit(0)
	for header := make([]byte, 32); ; {
		if _, err := io.ReadFull(from, header); err != nil {
			return
		}
		if strings.TrimRight(string(header[:20]), "\x00") == s.message {
			if s.count--; s.count == 0 {
				s.strike()
			}
		}
		_, _ = to.Write(header)
		_, _ = io.CopyN(to, struct{ io.Reader }{from}, int64(binary.LittleEndian.Uint32(header[24:])))
		for files := int(binary.LittleEndian.Uint32(header[28:])); files > 0; {
			control := make([]byte, 4096)
			_, n, _, _, err := from.ReadMsgUnix(make([]byte, 1), control)
			messages, _ := unix.ParseSocketControlMessage(control[:n])
			if err != nil || len(messages) != 1 {
				return
			}
			fds, _ := unix.ParseUnixRights(&messages[0])
			_, _, _ = to.WriteMsgUnix([]byte{0}, control[:n], nil)
			for _, fd := range fds {
				_ = unix.Close(fd)
			}
			files -= len(fds)
		}
	}
}

func (s saboteur) strike() {
	time.Sleep(30 * time.Millisecond) // for it to use the keys that it has
	_ = s.victim.Signal(unix.SignalNum("SIG" + s.signal))
	if s.signal == "STOP" {
		time.Sleep(time.Minute) // the other direction ends first
	}
	os.Exit(0)
}
