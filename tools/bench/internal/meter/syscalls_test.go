package meter

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func TestSyscallsAreCountedByKind(t *testing.T) {
	const dir = "/sys/kernel/tracing"
	if _, err := tracepoint(); err != nil {
		labtest.Need(t, "tracefs", unix.Mount("tracefs", dir, "tracefs", 0, ""))
	}
	tracer, err := Trace(os.Getpid())
	labtest.Need(t, "system call tracepoints", err)
	defer tracer.Close()

	const reads, others, slack = 20_000, 50_000, 5000 // the runtime makes calls too
	for range reads {
		_, _ = unix.Read(-1, nil) // it need only enter the kernel
	}
	for range others {
		unix.Getppid()
	}
	got, err := tracer.Read()
	labtest.Must(t, err)
	if got.IO < reads || got.IO > reads+slack || got.All < reads+others || got.Datapath < reads-slack {
		t.Errorf("got %+v after %d reads and %d other calls", got, reads, others)
	}
}
