package engine

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"weir/internal/inet"
)

// Socket addresses and control messages, as 64-bit little-endian Linux lays
// them out. The helpers in x/sys allocate.

var le = binary.LittleEndian

func parseName(name []byte, a *inet.Addr) {
	a.Port = binary.BigEndian.Uint16(name[2:])
	if le.Uint16(name) == unix.AF_INET {
		a.IP, a.Zone = inet.IPv4([4]byte(name[4:])), 0
		return
	}
	a.IP, a.Zone = inet.IP(name[8:]), le.Uint32(name[24:])
}

func putName(name *[nameSpace]byte, a *inet.Addr) (size int) {
	binary.BigEndian.PutUint16(name[2:], a.Port)
	if a.IP.Is4() {
		le.PutUint16(name[:], unix.AF_INET)
		*(*[4]byte)(name[4:]) = [4]byte(a.IP[12:])
		return unix.SizeofSockaddrInet4
	}
	le.PutUint16(name[:], unix.AF_INET6)
	le.PutUint32(name[4:], 0)
	*(*inet.IP)(name[8:]) = a.IP
	le.PutUint32(name[24:], a.Zone)
	return unix.SizeofSockaddrInet6
}

// A control message's level and type, read as one word.
const (
	cmsgTOS4    = unix.SOL_IP | unix.IP_TOS<<32
	cmsgTOS6    = unix.SOL_IPV6 | unix.IPV6_TCLASS<<32
	cmsgLocal4  = unix.SOL_IP | unix.IP_PKTINFO<<32
	cmsgLocal6  = unix.SOL_IPV6 | unix.IPV6_PKTINFO<<32
	cmsgGRO     = unix.SOL_UDP | unix.UDP_GRO<<32
	cmsgSegment = unix.SOL_UDP | unix.UDP_SEGMENT<<32
)

// fill makes p the packet that the kernel described.
func (p *Packet) fill(data, name, control []byte) {
	p.Data, p.Segment, p.Local, p.TOS = data, len(data), inet.IP{}, 0
	parseName(name, &p.Remote)
	for len(control) > unix.SizeofCmsghdr {
		size := int(le.Uint64(control))
		body := control[unix.SizeofCmsghdr:size]
		switch le.Uint64(control[8:]) {
		case cmsgTOS4, cmsgTOS6:
			p.TOS = body[0]
		case cmsgGRO:
			p.Segment = min(int(le.Uint32(body)), len(data))
		case cmsgLocal4:
			p.Local = inet.IPv4([4]byte(body[8:]))
		case cmsgLocal6:
			p.Local = inet.IP(body)
		}
		control = control[min(align(size), len(control)):]
	}
}

func align(n int) int { return (n + 7) &^ 7 }

// putControl describes a send along path, cut into segment bytes unless that is 0.
func putControl(control *[controlSpace]byte, path *Path, segment int) (size int) {
	add := func(kind uint64, n int) []byte {
		m := control[size : size+unix.SizeofCmsghdr+align(n)]
		le.PutUint64(m, uint64(unix.SizeofCmsghdr+n))
		le.PutUint64(m[8:], kind)
		size += len(m)
		return m[unix.SizeofCmsghdr:]
	}
	if segment != 0 {
		le.PutUint16(add(cmsgSegment, 2), uint16(segment))
	}
	is4 := path.Remote.IP.Is4()
	switch {
	case path.TOS == 0:
	case is4:
		le.PutUint32(add(cmsgTOS4, 4), uint32(path.TOS))
	default:
		le.PutUint32(add(cmsgTOS6, 4), uint32(path.TOS))
	}
	// The interface stays 0: a virtual address may answer by any link.
	switch {
	case path.Local.IsZero():
	case is4:
		info := add(cmsgLocal4, unix.SizeofInet4Pktinfo)
		clear(info)
		copy(info[4:], path.Local[12:])
	default:
		info := add(cmsgLocal6, unix.SizeofInet6Pktinfo)
		clear(info)
		copy(info, path.Local[:])
	}
	return size
}
