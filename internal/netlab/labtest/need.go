package labtest

import (
	"os"
	"os/exec"
	"sync"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// Need skips the test if missing is not nil, naming the feature or privilege.
// With CI=true it fails the test instead: there, everything must run.
func Need(t testing.TB, feature string, missing error) {
	t.Helper()
	switch {
	case missing == nil:
	case inCI():
		t.Fatalf("needs %s: %v", feature, missing)
	default:
		t.Skipf("needs %s: %v", feature, missing)
	}
}

// NeedBPF needs the right to load networking programs.
func NeedBPF(t testing.TB) {
	t.Helper()
	Need(t, "eBPF (CAP_BPF and CAP_NET_ADMIN)", probeBPF())
}

var probeBPF = sync.OnceValue(func() error {
	prog, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type:         ebpf.XDP,
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()},
	})
	if err != nil {
		return err
	}
	return prog.Close()
})

// NeedURing needs io_uring.
func NeedURing(t testing.TB) {
	t.Helper()
	var params [120]byte // struct io_uring_params
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
	if errno != 0 {
		Need(t, "io_uring", errno)
	}
	Must(t, unix.Close(int(fd)))
}

// NeedTUN needs the right to create TUN devices.
func NeedTUN(t testing.TB) {
	t.Helper()
	file, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	Need(t, "TUN devices", err)
	Must(t, file.Close())
}

// NeedProgram needs an installed program, and returns its path.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil { // Debian leaves sbin out of a user's PATH
		if inSbin, err := exec.LookPath("/usr/sbin/" + name); err == nil {
			return inSbin
		}
	}
	Need(t, name+", which make test installs", err)
	return path
}
