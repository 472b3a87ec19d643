// Package address keeps virtual addresses on the loopback device.
//
// The kernel itself records which are ours: each has our protocol number, and
// a metric derived from its owner's name. No file can go stale, and a daemon
// finds what a killed one left.
package address

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	protocol = 201
	ifaProto = 11 // IFA_PROTO
	loopback = 1  // its index in every namespace
)

// Owner is the mark on one daemon's addresses.
type Owner uint32

// OwnerNamed derives an Owner from a name that no other daemon of the host has.
func OwnerNamed(name string) Owner { return Owner(crc32.ChecksumIEEE([]byte(name))>>2 | 1<<30) }

// Keep adds those of want that the host lacks, and removes the owner's others.
// It returns the wanted addresses that are still missing.
func (o Owner) Keep(want []netip.Addr) (missing []netip.Addr, err error) {
	present, ours, err := o.list()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, a := range want {
		if present[a] {
			continue
		}
		if failure := o.add(a); failure != nil && !errors.Is(failure, unix.EEXIST) {
			if missing = append(missing, a); err == nil {
				err = fmt.Errorf("add %v to lo: %w", a, failure)
			}
		}
	}
	for _, a := range ours {
		if slices.Contains(want, a) {
			continue
		}
		_, failure := request(unix.RTM_DELADDR, 0, a).Execute(unix.NETLINK_ROUTE, 0)
		if failure != nil && !errors.Is(failure, unix.EADDRNOTAVAIL) && err == nil {
			err = fmt.Errorf("remove %v from lo: %w", a, failure)
		}
	}
	return missing, err
}

func request(kind, flags int, a netip.Addr) *nl.NetlinkRequest {
	message := nl.NewIfAddrmsg(nl.GetIPFamily(a.AsSlice()))
	message.Index, message.Prefixlen = loopback, uint8(a.BitLen())
	r := nl.NewNetlinkRequest(kind, flags|unix.NLM_F_ACK)
	r.AddData(message)
	r.AddData(nl.NewRtAttr(unix.IFA_LOCAL, a.AsSlice()))
	r.AddData(nl.NewRtAttr(unix.IFA_ADDRESS, a.AsSlice()))
	return r
}

func (o Owner) add(a netip.Addr) error {
	r := request(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_EXCL, a)
	r.AddData(nl.NewRtAttr(ifaProto, []byte{protocol}))
	r.AddData(nl.NewRtAttr(unix.IFA_RT_PRIORITY, nl.Uint32Attr(uint32(o))))
	if a.Is6() {
		r.AddData(nl.NewRtAttr(unix.IFA_FLAGS, nl.Uint32Attr(unix.IFA_F_NODAD|unix.IFA_F_NOPREFIXROUTE)))
		// Deprecated, so that the host's own connections do not start from
		// it: their replies could go to another node.
		lifetimes := nl.IfaCacheInfo{IfaCacheinfo: unix.IfaCacheinfo{Valid: math.MaxUint32}}
		r.AddData(nl.NewRtAttr(unix.IFA_CACHEINFO, lifetimes.Serialize()))
	}
	_, err := r.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func (o Owner) list() (present map[netip.Addr]bool, ours []netip.Addr, err error) {
	var messages [][]byte
	for range 10 {
		r := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
		r.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
		if messages, err = r.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return nil, nil, err
	}
	present = map[netip.Addr]bool{}
	for _, m := range messages {
		header := nl.DeserializeIfAddrmsg(m)
		attrs, err := nl.ParseRouteAttrAsMap(m[header.Len():])
		if err != nil {
			return nil, nil, err
		}
		a, ok := netip.AddrFromSlice(attrs[unix.IFA_LOCAL].Value)
		if !ok {
			a, _ = netip.AddrFromSlice(attrs[unix.IFA_ADDRESS].Value)
		}
		present[a] = true
		if header.Index == loopback && slices.Equal(attrs[ifaProto].Value, []byte{protocol}) &&
			slices.Equal(attrs[unix.IFA_RT_PRIORITY].Value, binary.NativeEndian.AppendUint32(nil, uint32(o))) {
			ours = append(ours, a)
		}
	}
	return present, ours, nil
}
