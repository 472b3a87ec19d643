package vnet

import (
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
)

func openTUN(t *testing.T, ns *netlab.NS, name string, addrs ...string) (fd int) {
	labtest.Must(t, ns.Do(func() (err error) {
		fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		return err
	}))
	request, err := unix.NewIfreq(name)
	labtest.Must(t, err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	labtest.Must(t, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	labtest.Must(t, ns.SetUp(name))
	labtest.Must(t, ns.AddAddrs(name, addrs...))
	return fd
}

// The kernel forwards our trains from one TUN to another. Without offloads
// there it splits them itself; with them, it passes them on for us to split.
func TestTrainsThroughTheKernel(t *testing.T) {
	labtest.NeedTUN(t)
	const tso, uso = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6, unix.TUN_F_USO4 | unix.TUN_F_USO6
	for name, protocol := range map[string]uint8{"TCP": protoTCP, "UDP": protoUDP} {
		t.Run(name, func(t *testing.T) {
			ns := labtest.NS(t)
			labtest.Must(t, ns.Forward())
			in := os.NewFile(uintptr(openTUN(t, ns, "in", "192.0.2.1/24", "2001:db8:a::1/64")), "in")
			fd := openTUN(t, ns, "out", "198.51.100.1/24", "2001:db8:b::1/64")
			out := os.NewFile(uintptr(fd), "out")
			t.Cleanup(func() { _, _ = in.Close(), out.Close() })
			all := tso
			if protocol == protoUDP {
				all |= uso
				labtest.Need(t, "UDP segmentation on a TUN", unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, all))
			}
			for offloads, wantReads := range map[int]int{0: 41, unix.TUN_F_CSUM: 41, all: 1} {
				labtest.Must(t, unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, offloads))
				for _, v6 := range []bool{false, true} {
					t.Run(fmt.Sprintf("offloads=%#x,v6=%v", offloads, v6), func(t *testing.T) {
						forward(t, in, out, newModel(v6, protocol, 40*1200+333), wantReads)
					})
				}
			}
		})
	}
}

func forward(t *testing.T, in, out *os.File, m model, wantReads int) {
	m.flags |= tcpPSH
	writes := coalesce(&Coalescer{UDP: true}, packetsOf(m.segments(1200)))
	if len(writes) != 1 {
		t.Fatalf("%d writes", len(writes))
	}
	_, err := in.Write(writes[0])
	labtest.Must(t, err)

	labtest.Must(t, out.SetReadDeadline(time.Now().Add(30*time.Second)))
	var got [][]byte
	buf := make([]byte, 1<<17)
	for wantReads > 0 {
		n, err := out.Read(buf)
		labtest.Must(t, err)
		// The kernel also sends router solicitations and the like.
		if to := Destination(buf[HeaderSize:n]); to.Netip() == m.dest {
			got = append(got, split(buf[:n])...)
			wantReads--
		}
	}
	m.ttl--
	samePackets(t, got, packetsOf(m.segments(1200)))
}
