package steering

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/spec"
	"weir/internal/stats"
)

// An attachment is our programs on one device. Nothing of it is pinned, so it
// ends with the process.
type attachment struct {
	stats.Interface
	index int
	xdp   link.Link
	tc    io.Closer
	mac   *ebpf.Map // the XDP program's device_mac
	// The programs are kept to be put back after a failed upgrade.
	xdpProgram, tcProgram *ebpf.Program
}

func (a *attachment) detach() error {
	var errs []error
	if a.xdp != nil {
		errs = append(errs, a.xdp.Close())
	}
	if a.tc != nil {
		errs = append(errs, a.tc.Close())
	}
	return errors.Join(append(errs, a.mac.Close(), a.xdpProgram.Close(), a.tcProgram.Close())...)
}

var errXDPTaken = errors.New("it has another program's XDP, which weir does not replace")

// Attach classifies a device's traffic and applies the offload mode to it. A
// mode that was asked for by name and cannot be had is an error.
func (k *Kernel) Attach(ifname string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	a, fallbacks := &attachment{Interface: stats.Interface{Name: ifname, XDP: "off"}}, len(k.fallbacks)
	if err := k.attach(a); err != nil {
		_ = a.detach()
		k.fallbacks = k.fallbacks[:fallbacks]
		return fmt.Errorf("attach to %q: %w", ifname, err)
	}
	return nil
}

func (k *Kernel) attach(a *attachment) error {
	l, err := netlink.LinkByName(a.Name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return unix.ENODEV
	} else if err != nil {
		return err
	}
	a.Name, a.index = l.Attrs().Name, l.Attrs().Index
	kind, want := kindOf(l), k.config.Offload
	switch {
	case slices.ContainsFunc(k.attachments, func(b *attachment) bool { return b.index == a.index }):
		return nil
	case len(k.attachments) == maxDevices:
		return fmt.Errorf("more than %d interfaces", maxDevices)
	case l.Attrs().EncapType != "ether" && kind != "loopback":
		return errors.New("it is not an Ethernet device")
	}
	if a.mac, err = newMap(k.objects.spec.Maps["device_mac"]); err != nil {
		return err
	}

	// Beside TC, which can classify too, XDP pays only in a real driver. It goes
	// first because some drivers can send XDP frames only once they have a program.
	classifyOnly := want == spec.OffloadOff || kind == "loopback"
	noDriverXDP := errors.ErrUnsupported
	if classifyOnly || want == spec.OffloadXDP || kind == "device" || k.config.CPUs != nil {
		noDriverXDP = k.attachXDP(a, link.XDPDriverMode)
	}
	if k.config.CPUs != nil && noDriverXDP != nil {
		return fmt.Errorf("steering to CPUs needs XDP in the driver: %w", noDriverXDP)
	}
	if a.Offload, a.Why, err = chooseMode(want, gatherFacts(l, noDriverXDP)); err != nil {
		return fmt.Errorf("offload in %s: %w", want, err)
	}
	taken := errors.Is(noDriverXDP, errXDPTaken)
	switch {
	case a.Offload == spec.OffloadXDP:
		err = k.forwardInXDP(a)
	case a.Offload == spec.OffloadTC:
		if taken {
			k.fallBack("XDP on "+a.Name, "TC", noDriverXDP.Error())
		}
		err = k.attachTC(a)
	case taken:
		err = noDriverXDP
	case noDriverXDP != nil:
		k.fallBack("driver XDP on "+a.Name, "generic XDP", noDriverXDP.Error())
		err = k.attachXDP(a, link.XDPGenericMode)
	}
	if err != nil {
		return err
	}

	if k.watcher == nil {
		if k.watcher, err = startWatcher(k.objects, k.offload, k.config.Log); err != nil {
			return err
		}
	}
	k.attachments = append(k.attachments, a)
	k.watcher.follow(slices.Clone(k.attachments))
	return nil
}

func (k *Kernel) xdpProgram(a *attachment, on ...string) (*ebpf.Program, error) {
	if k.config.CPUs != nil {
		on = append(on, "steer_cpus")
	}
	return k.objects.program("weir_xdp", on, map[string]*ebpf.Map{"device_mac": a.mac})
}

func (k *Kernel) attachXDP(a *attachment, mode link.XDPAttachFlags) error {
	name, on := "driver", []string(nil)
	if mode == link.XDPGenericMode {
		name, on = "generic", []string{"generic_xdp"}
	}
	program, err := k.xdpProgram(a, on...)
	if err != nil {
		return err
	}
	a.keepXDP(program)
	l, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: a.index, Flags: mode})
	var errno unix.Errno
	switch {
	case err == nil:
		a.xdp, a.XDP = l, name
		return nil
	case errors.Is(err, unix.EBUSY), errors.Is(err, unix.EEXIST):
		return errXDPTaken
	case errors.As(err, &errno):
		return errno
	}
	return err
}

func (k *Kernel) forwardInXDP(a *attachment) error {
	program, err := k.xdpProgram(a, "forwarding")
	if err != nil {
		return err
	}
	a.keepXDP(program)
	return a.xdp.Update(program)
}

func (a *attachment) keepXDP(program *ebpf.Program) {
	_ = a.xdpProgram.Close()
	a.xdpProgram = program
}

// Offloading reports whether any attached interface forwards offloaded flows.
func (k *Kernel) Offloading() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.ContainsFunc(k.attachments, func(a *attachment) bool { return a.Offload != spec.OffloadOff })
}
