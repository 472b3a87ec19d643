package meter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ioCalls move data or wait for it. Go calls neither poll nor epoll_wait,
// which not every architecture has.
var ioCalls = []int{
	unix.SYS_IO_URING_ENTER, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_PWAIT2, unix.SYS_PPOLL, unix.SYS_PSELECT6,
	unix.SYS_READ, unix.SYS_READV, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_RECVMMSG,
	unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG,
}

// Syscalls is a count of system calls.
type Syscalls struct {
	All, IO float64
	// Datapath is the I/O calls of the threads that carry packets, which are
	// taken to be those with at least 2% of the process's CPU time.
	Datapath float64
}

// Tracer counts the system calls of a process, on any CPU, with the kernel's
// raw_syscalls:sys_enter tracepoint.
type Tracer struct {
	threads []tracedThread
	fds     []int
}

type tracedThread struct{ all, io, clock int }

const maxAttempts = 10

// Trace starts counting. A thread that starts later counts with its creator.
func Trace(pid int) (*Tracer, error) {
	id, err := tracepoint()
	if err != nil {
		return nil, err
	}
	// One that starts while the counters are being opened may have none, or
	// both its own and its creator's.
	for range maxAttempts {
		tids := threads(pid)
		t, err := traceThreads(tids, id)
		if err != nil || slices.Equal(tids, threads(pid)) {
			return t, err
		}
		t.Close()
	}
	return nil, fmt.Errorf("count the system calls of process %d: its threads keep changing", pid)
}

func traceThreads(tids []int, id uint64) (*Tracer, error) {
	t := new(Tracer)
	for _, tid := range tids {
		all, err1 := t.open(tid, unix.PERF_TYPE_TRACEPOINT, id, "")
		io, err2 := t.open(tid, unix.PERF_TYPE_TRACEPOINT, id, ioFilter())
		clock, err3 := t.open(tid, unix.PERF_TYPE_SOFTWARE, unix.PERF_COUNT_SW_TASK_CLOCK, "")
		if err := errors.Join(err1, err2, err3); err == nil {
			t.threads = append(t.threads, tracedThread{all, io, clock})
		} else if !errors.Is(err, unix.ESRCH) {
			t.Close()
			return nil, fmt.Errorf("count the system calls of thread %d: %w", tid, err)
		}
	}
	return t, t.each(unix.PERF_EVENT_IOC_ENABLE)
}

// Reset sets the counts to zero.
func (t *Tracer) Reset() error { return t.each(unix.PERF_EVENT_IOC_RESET) }

// Read gives the counts.
func (t *Tracer) Read() (counts Syscalls, err error) {
	value := func(fd int) float64 {
		var b [8]byte
		if _, failure := unix.Read(fd, b[:]); failure != nil {
			err = fmt.Errorf("read a count of system calls: %w", failure)
		}
		return float64(binary.NativeEndian.Uint64(b[:]))
	}
	var ran float64
	for _, thread := range t.threads {
		ran += value(thread.clock)
	}
	for _, thread := range t.threads {
		io := value(thread.io)
		counts.IO += io
		counts.All += value(thread.all)
		if value(thread.clock) >= ran/50 {
			counts.Datapath += io
		}
	}
	return counts, err
}

// Close stops counting.
func (t *Tracer) Close() {
	for _, fd := range t.fds {
		unix.Close(fd)
	}
}

func (t *Tracer) each(request uint) error {
	for _, fd := range t.fds {
		if err := unix.IoctlSetInt(fd, request, 0); err != nil {
			return fmt.Errorf("control a count of system calls: %w", err)
		}
	}
	return nil
}

func (t *Tracer) open(tid int, kind uint32, config uint64, filter string) (int, error) {
	attr := unix.PerfEventAttr{Type: kind, Config: config, Bits: unix.PerfBitDisabled | unix.PerfBitInherit}
	attr.Size = uint32(unsafe.Sizeof(attr))
	fd, err := unix.PerfEventOpen(&attr, tid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	t.fds = append(t.fds, fd)
	if filter != "" {
		text := append([]byte(filter), 0)
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.PERF_EVENT_IOC_SET_FILTER, uintptr(unsafe.Pointer(&text[0]))); errno != 0 {
			return 0, errno
		}
	}
	return fd, nil
}

func ioFilter() string {
	terms := make([]string, len(ioCalls))
	for i, id := range ioCalls {
		terms[i] = fmt.Sprint("id == ", id)
	}
	return strings.Join(terms, " || ")
}

func tracepoint() (uint64, error) {
	text, err := os.ReadFile("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id")
	if err != nil {
		return 0, fmt.Errorf("counting system calls takes tracefs and CONFIG_FTRACE_SYSCALLS: %w", err)
	}
	return strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
}

// SyscallCost times a system call that does nothing: the way into the kernel
// and back.
func SyscallCost() time.Duration {
	const rounds, calls = 9, 20_000
	best := time.Hour
	for range rounds {
		start := time.Now()
		for range calls {
			unix.Getppid()
		}
		best = min(best, time.Since(start))
	}
	return best / calls
}
