// Package netlab builds small networks out of namespaces and veth pairs, for
// the demo, the tests and the benchmarks. It runs no other program.
//
// Its namespaces have no name. Each lives as long as a descriptor, socket or
// process refers to it, so nothing is left when the program ends, however it
// ends.
package netlab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// NS is a network namespace.
type NS struct {
	// Netlink acts inside the namespace, from any goroutine.
	Netlink *netlink.Handle

	handle netns.NsHandle
}

// New creates a namespace whose only device, lo, is up.
func New() (*NS, error) {
	var ns *NS
	err := <-onSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("create a network namespace: %w", err)
		}
		if ns, err = Current(); err != nil {
			return err
		}
		if err := ns.prepare(); err != nil {
			ns.Close()
			return err
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return ns, nil
}

// Current opens the namespace of the calling thread. Change it only in a
// process that is [Isolated]: anywhere else it is the machine's own.
func Current() (*NS, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := netns.GetFromPath("/proc/thread-self/ns/net")
	if err != nil {
		return nil, fmt.Errorf("open the network namespace: %w", err)
	}
	nl, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open a netlink socket: %w", err), handle.Close())
	}
	return &NS{Netlink: nl, handle: handle}, nil
}

// prepare brings lo up and turns off duplicate address detection, which would
// keep link-local addresses, and so neighbour discovery, waiting for a second.
func (ns *NS) prepare() error {
	for _, dev := range []string{"all", "default"} {
		err := ns.Sysctl("net/ipv6/conf/"+dev+"/accept_dad", "0")
		// IPv6 may be off, and a container's /proc/sys may be read-only.
		if err != nil && !errors.Is(err, os.ErrNotExist) && !errors.Is(err, unix.EROFS) {
			return err
		}
	}
	return ns.SetUp("lo")
}

// Close lets go of the namespace.
func (ns *NS) Close() {
	ns.Netlink.Close()
	_ = ns.handle.Close() // fails only if it is closed already
}

// FD is the namespace's descriptor. It is valid until Close.
func (ns *NS) FD() int { return int(ns.handle) }

// Do runs f on a thread inside the namespace and waits for it. Sockets that f
// opens stay in the namespace; goroutines that it starts are outside. The
// thread ends with f, so f may pin it or change it in any other way.
func (ns *NS) Do(f func() error) error { return <-ns.Go(f) }

// Go is like Do, but does not wait. The channel delivers f's result.
func (ns *NS) Go(f func() error) <-chan error {
	return onSpareThread(func() error {
		if err := netns.Set(ns.handle); err != nil {
			return fmt.Errorf("enter the network namespace: %w", err)
		}
		return f()
	})
}

// onSpareThread runs f on a thread that is destroyed afterwards.
func onSpareThread(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() { result <- err }()
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			err = f()
			return
		}
		// The main thread cannot be destroyed, and /proc/self describes it.
		// While we hold it, the next goroutine must get another.
		defer runtime.UnlockOSThread()
		err = <-onSpareThread(f)
	}()
	return result
}

// Sysctl sets a parameter of the namespace. Its name is a path below
// /proc/sys, such as "net/ipv4/ip_forward".
func (ns *NS) Sysctl(name, value string) error {
	return ns.Do(func() error {
		// Opened through the "net" folder: the rest belongs to the machine.
		root, err := os.OpenRoot("/proc/sys/net")
		if err != nil {
			return fmt.Errorf("set %s: %w", name, err)
		}
		defer root.Close()
		rest, ok := strings.CutPrefix(name, "net/")
		if !ok {
			return fmt.Errorf("set %s: only parameters under net/ belong to a namespace", name)
		}
		if err := root.WriteFile(rest, []byte(value), 0); err != nil {
			return fmt.Errorf("set %s: %w", name, err)
		}
		return nil
	})
}

// ListenUDP opens a socket of addr's family in the namespace. Port 0 picks a
// free one.
func (ns *NS) ListenUDP(addr netip.AddrPort) (conn *net.UDPConn, err error) {
	err = ns.Do(func() (err error) {
		conn, err = net.ListenUDP(udpNetwork(addr), net.UDPAddrFromAddrPort(addr))
		return err
	})
	return conn, err
}

// DialUDP opens a socket in the namespace that is connected to addr.
func (ns *NS) DialUDP(addr netip.AddrPort) (conn *net.UDPConn, err error) {
	err = ns.Do(func() (err error) {
		conn, err = net.DialUDP(udpNetwork(addr), nil, net.UDPAddrFromAddrPort(addr))
		return err
	})
	return conn, err
}

func udpNetwork(addr netip.AddrPort) string {
	if addr.Addr().Is4() {
		return "udp4"
	}
	return "udp6"
}
