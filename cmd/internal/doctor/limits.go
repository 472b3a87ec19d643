package doctor

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

type capabilities uint64

func effectiveCapabilities() capabilities {
	var sets [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) // or else there are none
	return capabilities(sets[1].Effective)<<32 | capabilities(sets[0].Effective)
}

func (c capabilities) has(capability int) bool { return c&(1<<capability) != 0 }

// inUserNamespace reports whether capabilities end at a container's edge.
func inUserNamespace() bool {
	ids, err := os.ReadFile("/proc/self/uid_map")
	return err == nil && !slices.Equal(strings.Fields(string(ids)), []string{"0", "0", "4294967295"})
}

// withCapabilities is the command that runs the node as this user. Unlike
// setcap, it gives nothing to the binary's other users.
func (e *exam) withCapabilities() string {
	const caps = "+bpf,+net_admin,+net_bind_service"
	return fmt.Sprintf("sudo setpriv --reuid %d --regid %d --init-groups --inh-caps %s --ambient-caps %[3]s %s",
		os.Getuid(), os.Getgid(), caps, text.Shell(e.Command...))
}

func (e *exam) privilege() {
	var missing []string
	if !e.caps.has(unix.CAP_BPF) && !e.caps.has(unix.CAP_SYS_ADMIN) {
		missing = append(missing, "CAP_BPF")
	}
	if !e.caps.has(unix.CAP_NET_ADMIN) {
		missing = append(missing, "CAP_NET_ADMIN")
	}
	switch t := e.on("capabilities"); {
	case len(missing) > 0:
		needed := !e.caps.has(unix.CAP_NET_ADMIN) && (len(e.Tunnels) > 0 || e.Anycast != nil)
		t.lack(needed, e.withCapabilities(), "this process lacks %s, which weir.service grants", strings.Join(missing, " and "))
	case inUserNamespace():
		t.ok("CAP_NET_ADMIN, in a user namespace")
	default:
		t.ok("CAP_BPF and CAP_NET_ADMIN")
	}
}

func limit(resource int) uint64 {
	var l unix.Rlimit
	_ = unix.Getrlimit(resource, &l) // these resources always exist
	return l.Cur
}

// raise is the command that raises a limit of the shell that ran us.
func raise(option string, to uint64) string {
	return fmt.Sprintf("sudo prlimit --pid $$ --%s=%d", option, to)
}

func (e *exam) openFiles() {
	t, files, ports := e.on("open_files"), limit(unix.RLIMIT_NOFILE), uint64(e.Node.Workers.Ports.Len())
	if files < ports && (e.File == "" || len(e.Services) > 0) {
		t.warn(raise("nofile", 524288), "%s, fewer than the %s upstream ports, which take one each", table.Count(files), table.Count(ports))
	} else {
		t.ok("%s", table.Count(files))
	}
}

func (e *exam) lockedMemory() {
	const perWorker = 20 << 20 // registered buffers and the rings
	t, have, want := e.on("locked_memory"), limit(unix.RLIMIT_MEMLOCK), uint64(len(e.Node.Workers.CPUs))*perWorker
	switch {
	case have == unix.RLIM_INFINITY || e.caps.has(unix.CAP_IPC_LOCK) && !inUserNamespace():
		t.ok("no limit")
	case have < want:
		t.warn(raise("memlock", want), "%s; registered buffers take %s", table.Bytes(have), table.Bytes(want))
	default:
		t.ok("%s", table.Bytes(have))
	}
}

func (e *exam) cgroup() {
	t, l, w := e.on("cgroup"), e.Limits, &e.Node.Workers
	sizes := fmt.Sprintf("%s, max_flows %s", text.Count(len(w.CPUs), "worker"), table.Count(w.MaxFlows))
	if l.Memory > 0 {
		sizes += ", in " + table.Bytes(uint64(l.Memory))
	}
	if l.Quota > 0 && len(w.CPUs) > l.Quota {
		t.warn(text.Shell(e.Command...)+fmt.Sprint(" --workers ", l.Quota), "%s; a quota of %s will stall them in turn", sizes, text.Count(l.Quota, "CPU"))
	} else {
		t.ok("%s", sizes)
	}
}

func (e *exam) socketBuffers() {
	t, want := e.on("socket_buffers"), e.Node.Workers.SocketBuffer
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.skip("open a socket: %v", err)
		return
	}
	defer unix.Close(fd)
	least := want
	for forced, plain := range map[int]int{unix.SO_RCVBUFFORCE: unix.SO_RCVBUF, unix.SO_SNDBUFFORCE: unix.SO_SNDBUF} {
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, want) != nil {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, want) // reading it back tells
		}
		doubled, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, plain)
		least = min(least, doubled/2)
	}
	if least < want {
		t.warn(fmt.Sprintf("sudo sysctl -w net.core.rmem_max=%d net.core.wmem_max=%[1]d", want),
			"%s of the %s wanted, so bursts overflow sooner", table.Bytes(uint64(least)), table.Bytes(uint64(want)))
	} else {
		t.ok("%s", table.Bytes(uint64(want)))
	}
}
