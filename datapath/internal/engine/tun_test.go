package engine

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
)

// tun makes a device with 192.0.2.1/24, and watches it.
func (r *rig) tun(ns *netlab.NS) *Socket {
	labtest.NeedTUN(r.T)
	defer r.enter(ns)()
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	r.must(err)
	r.files = append(r.files, fd)
	request, err := unix.NewIfreq("tun0")
	r.must(err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	r.must(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	r.must(ns.SetMTU("tun0", 65535))
	r.must(ns.SetUp("tun0"))
	r.must(ns.AddAddrs("tun0", "192.0.2.1/24"))
	s := &Socket{FD: fd, Kind: TUN}
	r.must(r.Watch(s))
	return s
}

// reflect swaps a UDP packet's ends, which leaves its checksums right.
func reflect(packet []byte) {
	was := bytes.Clone(packet[:24])
	copy(packet[12:], was[16:20])
	copy(packet[16:], was[12:16])
	copy(packet[20:], was[22:24])
	copy(packet[22:], was[20:22])
}

func TestTUN(t *testing.T) {
	for _, c := range []struct{ poll, register bool }{{false, false}, {true, false}, {false, true}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			names := rings
			if !c.poll && !c.register {
				names = engines
			}
			each(t, names, func(r *rig) {
				if c.poll {
					r.Engine.(*ring).pollTUN = true
				}
				if c.register {
					labtest.Need(r.T, "locked memory", r.Register())
				}
				testTUN(r)
			})
		})
	}
}

func testTUN(r *rig) {
	ns := labtest.NS(r.T)
	tun := r.tun(ns)
	e := r.openIn(ns, "192.0.2.1", SocketOptions{NoGRO: true})
	writes := 0
	r.handle = func(s *Socket, p *Packet) {
		if s != tun {
			r.got = append(r.got, datagram{data: bytes.Clone(p.Data)})
			return
		}
		if p.Data[0] != 0x45 { // the kernel's own IPv6
			return
		}
		packet := p.Data
		reflect(packet)
		if writes++; writes&1 != 0 {
			if space := r.out.Reserve(len(packet)); space != nil {
				packet = space[:copy(space, packet)]
			}
		}
		if writes&2 != 0 {
			r.out.Write(tun, [][]byte{packet[:25], packet[25:]}, 1)
		} else {
			r.out.Write(tun, [][]byte{packet}, 1)
		}
	}
	var want [][]byte
	beyond := end{addr: netip.MustParseAddrPort("192.0.2.2:7")}
	for i := range 3 * groupBuffers {
		want = append(want, random([]int{0, 1, 1400}[i%3]))
		if i < 4 {
			want[i] = random(65507)
		}
		r.must(inject(e, beyond, want[i]))
	}
	r.expect(want...)

	sent := r.out.Sent
	r.out.Write(tun, [][]byte{[]byte("\x00 is no IP version")}, 300)
	r.until("a failed write", func() bool { return r.drops[drop.TunWriteFailed] == 300 })
	if r.out.Sent != sent {
		r.Errorf("sent %+v, want %+v", r.out.Sent, sent)
	}

	link, err := ns.Link("tun0")
	r.must(err)
	r.must(ns.Netlink.LinkDel(link))
	r.out.Write(tun, [][]byte{make([]byte, 20)}, 1)
	r.until("a write to a deleted device", func() bool { return r.drops[drop.TunWriteFailed] == 301 })
	r.Unwatch(tun)
	r.until("the device to be let go", func() bool { return !tun.Watched() })
}
