package netlab

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"weir/internal/ethtool"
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

// SetFeatures turns features of a device on or off, as ethtool -K does.
func (ns *NS) SetFeatures(dev string, on bool, features ...Feature) error {
	err := ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return setFeatures(fd, dev, on, features)
	})
	if err != nil {
		return fmt.Errorf("set %v of %s to %t: %w", features, dev, on, err)
	}
	return nil
}

func setFeatures(fd int, dev string, on bool, features []Feature) error {
	names, err := ethtool.FeatureNames(fd, dev)
	if err != nil {
		return err
	}
	blocks := (len(names) + 31) / 32
	request := make([]uint32, 2+2*blocks) // then {valid, requested} for each block
	request[0], request[1] = unix.ETHTOOL_SFEATURES, uint32(blocks)
	for _, feature := range features {
		bit := slices.Index(names, string(feature))
		if bit < 0 {
			return fmt.Errorf("the kernel has no feature %s", feature)
		}
		block := request[2+bit/32*2:]
		block[0] |= 1 << (bit % 32)
		if on {
			block[1] |= 1 << (bit % 32)
		}
	}
	_, flags, err := ethtool.Call(fd, dev, 0, request...)
	if err == nil && flags&(unix.ETHTOOL_F_UNSUPPORTED|unix.ETHTOOL_F_WISH) != 0 {
		return unix.EOPNOTSUPP
	}
	return err
}
