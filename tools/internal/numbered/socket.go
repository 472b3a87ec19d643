package numbered

import (
	"encoding/binary"
	"errors"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SetOption sets an integer socket option.
func SetOption(conn *net.UDPConn, level, option, value int) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var setErr error
	err = raw.Control(func(fd uintptr) { setErr = unix.SetsockoptInt(int(fd), level, option, value) })
	return errors.Join(err, setErr)
}

// Enlarge gives conn as large a receive buffer as we may, up to 4 MiB.
func Enlarge(conn *net.UDPConn) {
	const size = 4 << 20
	if SetOption(conn, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size) != nil {
		_ = conn.SetReadBuffer(size)
	}
}

// Segment is the control message that sends a buffer as a train of datagrams
// of size bytes.
func Segment(size int) []byte {
	control := make([]byte, unix.CmsgSpace(2))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	header.Level, header.Type = unix.SOL_UDP, unix.UDP_SEGMENT
	header.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], uint16(size))
	return control
}
