package netlab

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Feature is a device feature, by the kernel's name for it.
type Feature string

// The features that matter to UDP on a veth.
const (
	GRO              Feature = "rx-gro"
	UDPGROForwarding Feature = "rx-udp-gro-forwarding"
	UDPSegmentation  Feature = "tx-udp-segmentation"
	TSO              Feature = "tx-tcp-segmentation"
	TSO6             Feature = "tx-tcp6-segmentation"
	// TxChecksum off makes a sender fill in its checksums. The kernel turns
	// the segmentation features off with it.
	TxChecksum Feature = "tx-checksum-ip-generic"
	// RxChecksum off makes a receiver verify every complete checksum.
	RxChecksum Feature = "rx-checksum"
)

// Sizes and numbers from linux/ethtool.h.
const (
	featureSet      = 4 // ETH_SS_FEATURES
	featureNameSize = 32
)

// SetFeatures turns features of a device on or off, as ethtool -K does.
func (ns *NS) SetFeatures(dev string, on bool, features ...Feature) error {
	err := ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return ethtool{fd, dev}.set(on, features)
	})
	if err != nil {
		return fmt.Errorf("set %v of %s to %t: %w", features, dev, on, err)
	}
	return nil
}

type ethtool struct {
	fd  int
	dev string
}

func (e ethtool) set(on bool, features []Feature) error {
	names, err := e.names()
	if err != nil {
		return err
	}
	blocks := (len(names) + 31) / 32
	request := make([]uint32, 2+2*blocks) // then {valid, requested} for each block
	request[0], request[1] = unix.ETHTOOL_SFEATURES, uint32(blocks)
	for _, feature := range features {
		bit := slices.Index(names, feature)
		if bit < 0 {
			return fmt.Errorf("the kernel has no feature %s", feature)
		}
		block := request[2+bit/32*2:]
		block[0] |= 1 << (bit % 32)
		if on {
			block[1] |= 1 << (bit % 32)
		}
	}
	_, flags, err := e.call(request, 0)
	if err == nil && flags&(unix.ETHTOOL_F_UNSUPPORTED|unix.ETHTOOL_F_WISH) != 0 {
		return unix.EOPNOTSUPP
	}
	return err
}

// names lists the features in the order of their bits.
func (e ethtool) names() ([]Feature, error) {
	// struct ethtool_sset_info, whose mask is 64 bits wide.
	var mask [8]byte
	binary.NativeEndian.PutUint64(mask[:], 1<<featureSet)
	info := []uint32{unix.ETHTOOL_GSSET_INFO, 0, binary.NativeEndian.Uint32(mask[:]), binary.NativeEndian.Uint32(mask[4:])}
	reply, _, err := e.call(info, 4)
	if err != nil {
		return nil, err
	}
	count := binary.NativeEndian.Uint32(reply)
	reply, _, err = e.call([]uint32{unix.ETHTOOL_GSTRINGS, featureSet, count}, int(count)*featureNameSize)
	if err != nil {
		return nil, err
	}
	var names []Feature
	for name := range slices.Chunk(reply, featureNameSize) {
		names = append(names, Feature(unix.ByteSliceToString(name)))
	}
	return names, nil
}

// call makes a request and returns the room bytes that follow it.
func (e ethtool) call(request []uint32, room int) (reply []byte, result uintptr, err error) {
	buf := make([]byte, 4*len(request)+room)
	for i, word := range request {
		binary.NativeEndian.PutUint32(buf[4*i:], word)
	}
	ifreq := struct {
		name [unix.IFNAMSIZ]byte
		data *byte
		_    [16]byte
	}{data: &buf[0]}
	copy(ifreq.name[:unix.IFNAMSIZ-1], e.dev)
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(e.fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&ifreq)))
	if errno != 0 {
		return nil, 0, errno
	}
	return buf[4*len(request):], result, nil
}
