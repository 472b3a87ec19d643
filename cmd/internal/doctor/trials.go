package doctor

import (
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
	"weir/internal/netlab"
)

// inNamespace tries the features that need a device. Without the right to make
// a namespace, it tries what it can without one.
func (e *exam) inNamespace() {
	ns, err := netlab.New()
	if err == nil {
		defer ns.Close()
		err = ns.Do(func() error {
			e.trains(sendTrain)
			e.tun(createTUN)
			e.hooks(ns)
			return nil
		})
	}
	if err != nil {
		e.trains(func(int) (string, error) { return "sockets take both options", nil })
		e.tun(func(int) (string, error) { return "/dev/net/tun opens; making a device was not tried", nil })
		for _, hook := range []string{"xdp", "tc"} {
			e.on(hook).skip("attaching is tried in a namespace, which takes root")
		}
	}
}

// A trial uses a descriptor, and says what it saw.
type trial func(fd int) (string, error)

const trainSegment = 100

func (e *exam) trains(try trial) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		err = errors.Join(unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1), unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, trainSegment))
	}
	var seen string
	if err == nil {
		seen, err = try(fd)
	}
	if t := e.on("udp_gso"); err != nil {
		t.warn("", "%v; set gso = false in [node]", err)
	} else {
		t.ok("%s", seen)
	}
}

func sendTrain(fd int) (string, error) {
	self := &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: 9}
	train, patience := make([]byte, 4*trainSegment), unix.NsecToTimeval(int64(5*time.Second))
	if err := errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience), unix.Bind(fd, self), unix.Sendto(fd, train, 0, self)); err != nil {
		return "", fmt.Errorf("send a train: %w", err)
	}
	if n, err := unix.Read(fd, train); err != nil {
		return "", fmt.Errorf("receive a train: %w", err)
	} else if n != len(train) {
		return "", errors.New("a train arrived in pieces")
	}
	return "a train of datagrams is sent and received whole", nil
}

func (e *exam) tun(try trial) {
	t, fix := e.on("tun"), "sudo modprobe tun"
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		var seen string
		if seen, err = try(fd); err == nil {
			t.ok("%s", seen)
			return
		}
	}
	switch {
	case errors.Is(err, unix.ENOENT):
		fix = "sudo mkdir -p /dev/net && sudo mknod -m 666 /dev/net/tun c 10 200"
	case errors.Is(err, unix.EACCES):
		fix = "sudo chmod 666 /dev/net/tun"
	}
	if e.File != "" && len(e.Tunnels) == 0 {
		t.skip("/dev/net/tun: %v; there is no tunnel", err)
	} else {
		t.lack(len(e.Tunnels) > 0, fix, "/dev/net/tun: %v; tunnels need it", err)
	}
}

func createTUN(fd int) (string, error) {
	request, _ := unix.NewIfreq("trial") // only a long name fails
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_MULTI_QUEUE | unix.IFF_VNET_HDR)
	const tso = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return "", err
	}
	if unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tso|unix.TUN_F_USO4|unix.TUN_F_USO6) == nil {
		return "multi-queue, with TCP and UDP segmentation", nil
	}
	return "multi-queue, with TCP segmentation; UDP's needs Linux 6.2", unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tso)
}

// hooks attaches an empty program to a veth. Whether a NIC's driver takes XDP
// cannot be tried without disturbing it.
func (e *exam) hooks(ns *netlab.NS) {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName = "trial0", "trial1"
	noDevice := ns.Netlink.LinkAdd(veth)
	try := func(check string, kind ebpf.ProgramType, attach func(*ebpf.Program) (string, error)) {
		t := e.on(check)
		if noDevice != nil {
			t.skip("there is no veth to try it on: %v", noDevice)
			return
		}
		program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: kind, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()}})
		if err != nil {
			t.skip("it needs eBPF")
			return
		}
		defer program.Close()
		if seen, err := attach(program); err != nil {
			t.lack(string(e.Node.Offload) == check, text.Shell(e.Command...)+" --offload off", "attach a program: %v", err)
		} else {
			t.ok("%s", seen)
		}
	}
	try("xdp", ebpf.XDP, func(p *ebpf.Program) (string, error) {
		l, err := link.AttachXDP(link.XDPOptions{Program: p, Interface: veth.Index, Flags: link.XDPDriverMode})
		if err != nil {
			return "", err
		}
		return "a program attaches to a veth, in driver mode", l.Close()
	})
	try("tc", ebpf.SchedCLS, func(p *ebpf.Program) (string, error) {
		if l, err := link.AttachTCX(link.TCXOptions{Program: p, Interface: veth.Index, Attach: ebpf.AttachTCXIngress}); err == nil {
			return "a program attaches with tcx", l.Close()
		}
		return "a program attaches as a clsact filter; tcx needs Linux 6.6", errors.Join(
			ns.Netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: veth.Index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}}),
			ns.Netlink.FilterAdd(&netlink.BpfFilter{
				FilterAttrs: netlink.FilterAttrs{LinkIndex: veth.Index, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL},
				Fd:          p.FD(), DirectAction: true,
			}))
	})
}
