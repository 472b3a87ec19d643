// Package ethtool makes the requests of linux/ethtool.h. Each takes a socket of
// the device's network namespace.
package ethtool

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Call makes a request, and returns the room bytes that the kernel puts after it.
func Call(socket int, device string, room int, request ...uint32) (reply []byte, result uintptr, err error) {
	buf := make([]byte, 4*len(request)+room)
	for i, word := range request {
		binary.NativeEndian.PutUint32(buf[4*i:], word)
	}
	ifreq := struct {
		name [unix.IFNAMSIZ]byte
		data *byte
		_    [16]byte
	}{data: &buf[0]}
	copy(ifreq.name[:unix.IFNAMSIZ-1], device)
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&ifreq)))
	if errno != 0 {
		return nil, 0, errno
	}
	return buf[4*len(request):], result, nil
}

// FeatureNames lists a device's features in the order of their bits.
func FeatureNames(socket int, device string) (names []string, err error) {
	const featureSet, nameSize = 4, 32 // ETH_SS_FEATURES, ETH_GSTRING_LEN
	// The 64-bit mask of sets goes low word first, as on amd64 and arm64.
	reply, _, err := Call(socket, device, 4, unix.ETHTOOL_GSSET_INFO, 0, 1<<featureSet, 0)
	if err != nil {
		return nil, err
	}
	count := binary.NativeEndian.Uint32(reply)
	if reply, _, err = Call(socket, device, int(count)*nameSize, unix.ETHTOOL_GSTRINGS, featureSet, count); err != nil {
		return nil, err
	}
	for name := range slices.Chunk(reply, nameSize) {
		names = append(names, unix.ByteSliceToString(name))
	}
	return names, nil
}
