package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// tunQueueLength is how many reads may wait in each queue of a TUN.
	tunQueueLength = 2048
	maxTUNQueues   = 256
)

// tun is a TUN device with a queue for each worker. It lasts until they close.
type tun struct {
	queues []int
	// An unsteered TUN sends a flow to the queue that it was last written to,
	// which would reorder it when its peer moves. Writes to this detached queue
	// teach it nothing. It is -1 where workers write to their own.
	writer int
	index  int
	uso    error // why it takes no trains of UDP; nil if it does
}

func openTUN(name string, queues int, steered bool) (*tun, error) {
	t := &tun{writer: -1}
	var err error
	if steered || queues == 1 || queues == maxTUNQueues {
		err = t.create(name, queues)
	} else if err = t.create(name, queues+1); err == nil {
		t.queues, t.writer = t.queues[:queues], t.queues[queues]
		err = detachQueue(t.writer)
	}
	if err != nil {
		t.close()
		return nil, fmt.Errorf("create interface %s: %w", name, err)
	}
	return t, nil
}

func (t *tun) create(name string, queues int) error {
	for range queues {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open /dev/net/tun: %w", err)
		}
		t.queues = append(t.queues, fd)
		if err := attachQueue(fd, name, len(t.queues) == 1); err != nil {
			return err
		}
	}
	const tso = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6
	if t.uso = unix.IoctlSetInt(t.queues[0], unix.TUNSETOFFLOAD, tso|unix.TUN_F_USO4|unix.TUN_F_USO6); t.uso != nil {
		if err := unix.IoctlSetInt(t.queues[0], unix.TUNSETOFFLOAD, tso); err != nil {
			return fmt.Errorf("turn offloads on: %w", err)
		}
	}
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	t.index = link.Attrs().Index
	return netlink.LinkSetTxQLen(link, tunQueueLength)
}

// attachQueue never joins a device that was there before the first queue. That
// of a killed process takes a moment to go.
func attachQueue(fd int, name string, first bool) error {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	flags := uint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_MULTI_QUEUE | unix.IFF_VNET_HDR)
	if first {
		flags |= unix.IFF_TUN_EXCL
	}
	request.SetUint16(flags)
	for deadline := time.Now().Add(bindPatience); ; time.Sleep(20 * time.Millisecond) {
		switch err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); {
		case errors.Is(err, unix.EPERM):
			return fmt.Errorf("this needs CAP_NET_ADMIN: %w", err)
		case !errors.Is(err, unix.EBUSY):
			return err
		case time.Now().After(deadline):
			return fmt.Errorf("an interface of that name is up already; stop wg-quick or its other owner first: %w", err)
		}
	}
}

func detachQueue(fd int) error {
	request, _ := unix.NewIfreq("") // only a long name fails
	request.SetUint16(unix.IFF_DETACH_QUEUE)
	return unix.IoctlIfreq(fd, unix.TUNSETQUEUE, request)
}

// files lists the queues, and then the writer if there is one.
func (t *tun) files() []int {
	if t.writer < 0 {
		return t.queues
	}
	return append(slices.Clone(t.queues), t.writer)
}

// drops is the number of packets that found their queue full.
func (t *tun) drops() uint64 {
	link, err := netlink.LinkByIndex(t.index)
	if err != nil || link.Attrs().Statistics == nil {
		return 0
	}
	return link.Attrs().Statistics.TxDropped
}

func (t *tun) close() {
	for _, fd := range t.files() {
		_ = unix.Close(fd)
	}
}
