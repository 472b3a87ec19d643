package steering

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// dump calls each for the replies to request, until it fails. The library's
// own cannot abandon a long dump, and ends one of the netdev family at its
// first reply.
func dump(protocol int, request *nl.NetlinkRequest, each func(message []byte) error) error {
	socket, err := nl.Subscribe(protocol)
	if err != nil {
		return err
	}
	defer socket.Close()
	if err := socket.Send(request); err != nil {
		return err
	}
	for {
		messages, _, err := socket.Receive()
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				return netlink.ErrDumpInterrupted
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				if errno := -int32(binary.NativeEndian.Uint32(m.Data)); errno != 0 {
					return fmt.Errorf("netlink dump: %w", unix.Errno(errno))
				}
				return nil
			}
			if err := each(m.Data); err != nil {
				return err
			}
		}
	}
}

// attrs is netlink attributes by their type.
type attrs map[uint16][]byte

func attributes(b []byte) attrs {
	list, _ := nl.ParseRouteAttr(b)
	a := attrs{}
	for _, attr := range list {
		a[attr.Attr.Type&nl.NLA_TYPE_MASK] = attr.Value
	}
	return a
}

func (a attrs) uint32(kind uint16) uint32 {
	if len(a[kind]) < 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(a[kind])
}
