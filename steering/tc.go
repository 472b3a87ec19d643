package steering

import (
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// attachTCX is a variable so that tests can be a kernel without tcx.
var attachTCX = link.AttachTCX

func (k *Kernel) loadTC(a *attachment) (err error) {
	var on []string
	if a.xdp == nil {
		on = append(on, "classifying")
	}
	a.tcProgram, err = k.objects.program("weir_tc", on, nil)
	return err
}

func (k *Kernel) attachTC(a *attachment) error {
	if err := k.loadTC(a); err != nil {
		return err
	}
	program := a.tcProgram
	l, err := attachTCX(link.TCXOptions{Interface: a.index, Program: program, Attach: ebpf.AttachTCXIngress})
	if err == nil {
		a.tc = l
		return nil
	}
	if !errors.Is(err, ebpf.ErrNotSupported) {
		return fmt.Errorf("attach to tcx: %w", err)
	}
	c := new(clsact)
	a.tc = c
	if err := c.attach(k.objects, a.index, program, k.config.PinDir); err != nil {
		return fmt.Errorf("add a clsact filter: %w", err)
	}
	k.fallBack("tcx on "+a.Name, "a clsact filter", "this kernel has no tcx")
	return nil
}

// filterPriority puts our filter after those that tc numbers by itself.
const filterPriority = 50000

// clsact is a classic TC filter. The filter only calls the program in a map
// that the kernel empties when our process ends, however it ends.
type clsact struct {
	programs *ebpf.Map
	qdisc    netlink.Qdisc // if we added it
	filter   netlink.Filter
}

// attach replaces the filter that an earlier run of the same instance left.
func (c *clsact) attach(o *objects, device int, program *ebpf.Program, instance string) (err error) {
	if c.programs, err = newMap(o.spec.Maps["tc_program"]); err != nil {
		return err
	}
	if err := c.programs.Put(uint32(0), program); err != nil {
		return err
	}
	caller, err := o.program("weir_clsact", nil, map[string]*ebpf.Map{"tc_program": c.programs})
	if err != nil {
		return err
	}
	defer caller.Close()
	qdisc := clsactQdisc(device)
	if err := netlink.QdiscAdd(qdisc); err == nil {
		c.qdisc = qdisc
	} else if !errors.Is(err, unix.EEXIST) {
		return err
	}
	filter := clsactFilter(device, crc32.ChecksumIEEE([]byte(instance))>>1|1)
	filter.Fd = caller.FD()
	if err := netlink.FilterReplace(filter); err != nil {
		return err
	}
	c.filter = filter
	return nil
}

func clsactQdisc(device int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: device, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}}
}

func clsactFilter(device int, handle uint32) *netlink.BpfFilter {
	return &netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: device, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL, Priority: filterPriority, Handle: handle,
		},
		Fd: -1, Name: "weir", DirectAction: true,
	}
}

// Close removes the filter, and the qdisc if it is ours and now empty.
func (c *clsact) Close() error {
	// What cannot be removed has gone with its device, or does nothing from now on.
	if c.filter != nil {
		_ = netlink.FilterDel(c.filter)
	}
	if c.qdisc != nil {
		device := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: c.qdisc.Attrs().LinkIndex}}
		in, errIn := netlink.FilterList(device, netlink.HANDLE_MIN_INGRESS)
		out, errOut := netlink.FilterList(device, netlink.HANDLE_MIN_EGRESS)
		if errIn == nil && errOut == nil && len(in)+len(out) == 0 {
			_ = netlink.QdiscDel(c.qdisc)
		}
	}
	return c.programs.Close()
}
