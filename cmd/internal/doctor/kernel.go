package doctor

import (
	"errors"
	"log/slog"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/config"
	"weir/cmd/internal/text"
	"weir/datapath"
	"weir/internal/spec"
	"weir/steering"
)

// engines starts a real worker, which listens nowhere, on each io_uring engine.
func (e *exam) engines() {
	for _, engine := range []spec.Engine{spec.EngineURing, spec.EngineSQPoll} {
		t, w := e.on("io_uring", string(engine)), e.Node.Workers
		asked := w.Engine
		w.Engine, w.CPUs, w.PollerCPUs, w.Buckets = engine, w.CPUs[:1], nil, 1
		node, err := datapath.Start(datapath.Config{Workers: w, Log: slog.New(slog.DiscardHandler)})
		if err == nil {
			node.Close()
			t.ok("a worker starts")
			continue
		}
		fix := text.Shell(e.Command...) + " --engine mmsg"
		if sysctl("kernel.io_uring_disabled") > 0 {
			fix = "sudo sysctl -w kernel.io_uring_disabled=0"
		} else if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
			err = errors.New("the kernel or a seccomp filter refuses io_uring")
		}
		if asked == engine || asked == spec.EngineAuto && engine == spec.EngineURing {
			t.lack(asked == engine, fix, "%v; the mmsg engine does without", err)
		} else {
			t.skip("%v; it is not asked for", err)
		}
	}
}

// ebpf takes weir's steering program through the verifier.
func (e *exam) ebpf() {
	t := e.on("ebpf")
	k, err := steering.Load(steering.Config{Workers: 1, Buckets: 1})
	if err == nil {
		err = k.Close()
	}
	fix := text.Shell(e.Command...) + " --steering hash"
	if errors.Is(err, unix.EPERM) && !inUserNamespace() {
		fix = e.withCapabilities()
	}
	switch {
	case err == nil:
		t.ok("the steering program loads")
	case e.Node.Steering == config.SteeringHash:
		t.skip("%v; it is not asked for", err)
	default:
		t.lack(e.Node.NeedsBPF() != "", fix, "%v", err)
	}
}

func (e *exam) bpffs() {
	const dir = "/sys/fs/bpf"
	var fs unix.Statfs_t
	switch t := e.on("bpffs"); {
	case unix.Statfs(dir, &fs) == nil && uint32(fs.Type) == unix.BPF_FS_MAGIC:
		t.ok("mounted on %s", dir)
	case e.Node.Steering == config.SteeringHash || inUserNamespace():
		t.skip("there will be no maps to pin")
	default:
		t.warn("sudo mount -t bpf bpf "+dir, "none on %s, so the maps are not pinned", dir)
	}
}
