package steering

import (
	"encoding/binary"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"weir/internal/ethtool"
)

// elementAttr is the part of union bpf_attr for one element, on a 64-bit
// machine. Workers use it directly because the library's calls allocate.
type elementAttr struct {
	fd, _      uint32
	key, value unsafe.Pointer
	flags      uint64
}

func (a *elementAttr) call(command uintptr) unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(a)), unsafe.Sizeof(*a))
	return errno
}

// insertKey adds a key that must not be there yet. K is no smaller than m's keys.
func insertKey[K any](m *ebpf.Map, key *K, value uint32) bool {
	attr := elementAttr{fd: uint32(m.FD()), key: unsafe.Pointer(key), value: unsafe.Pointer(&value), flags: unix.BPF_NOEXIST}
	return attr.call(unix.BPF_MAP_UPDATE_ELEM) == 0
}

// deleteKey removes a key if it is there. K is no smaller than m's keys.
func deleteKey[K any](m *ebpf.Map, key *K) error {
	attr := elementAttr{fd: uint32(m.FD()), key: unsafe.Pointer(key)}
	if errno := attr.call(unix.BPF_MAP_DELETE_ELEM); errno != 0 && errno != unix.ENOENT {
		return errno
	}
	return nil
}

// activeFeatures returns the names of the features that are on, as ethtool -k has them.
func activeFeatures(socket int, device string) (map[string]bool, error) {
	const blockSize = 16 // struct ethtool_get_features_block
	names, err := ethtool.FeatureNames(socket, device)
	if err != nil {
		return nil, err
	}
	blocks := (len(names) + 31) / 32
	states, _, err := ethtool.Call(socket, device, blocks*blockSize, unix.ETHTOOL_GFEATURES, uint32(blocks))
	if err != nil {
		return nil, err
	}
	active := map[string]bool{}
	for i, name := range names {
		if binary.NativeEndian.Uint32(states[i/32*blockSize+8:])>>(i%32)&1 != 0 {
			active[name] = true
		}
	}
	return active, nil
}
