package steering

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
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

// ethtool makes one request of a device, in and out of buf.
func ethtool(socket int, device string, buf []byte) error {
	var request struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}
	copy(request.name[:unix.IFNAMSIZ-1], device)
	request.data = unsafe.Pointer(&buf[0])
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}

// activeFeatures returns the names of the features that are on, as ethtool -k has them.
func activeFeatures(socket int, device string) (map[string]bool, error) {
	const featureSet, nameSize, blockSize = 4, 32, 16 // ETH_SS_FEATURES, ETH_GSTRING_LEN, ethtool_get_features_block
	ask := func(room int, words ...uint32) ([]byte, error) {
		buf, _ := binary.Append(nil, binary.NativeEndian, words)
		buf = append(buf, make([]byte, room)...)
		return buf[4*len(words):], ethtool(socket, device, buf)
	}
	size, err := ask(4, unix.ETHTOOL_GSSET_INFO, 0, 1<<featureSet, 0)
	if err != nil {
		return nil, err
	}
	count := int(binary.NativeEndian.Uint32(size))
	names, err := ask(count*nameSize, unix.ETHTOOL_GSTRINGS, featureSet, uint32(count))
	if err != nil {
		return nil, err
	}
	blocks := (count + 31) / 32
	states, err := ask(blocks*blockSize, unix.ETHTOOL_GFEATURES, uint32(blocks))
	if err != nil {
		return nil, err
	}
	active := map[string]bool{}
	for i := range count {
		if binary.NativeEndian.Uint32(states[i/32*blockSize+8:])>>(i%32)&1 != 0 {
			active[string(bytes.TrimRight(names[i*nameSize:][:nameSize], "\x00"))] = true
		}
	}
	return active, nil
}
