// Package rig builds the benchmark's network: clients, the device under test
// and backends, each in a namespace.
package rig

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/sink"
)

// Port is that of the service and of its backends.
const Port = 9000

// Link is the name of the clients' device, of the backends', and of the
// device's towards the backends.
const Link = "eth0"

// The addresses of every rig.
var (
	Client  = netip.MustParseAddr("10.1.0.2")
	Front   = netip.MustParseAddr("10.1.0.1") // the device's, towards the clients
	back    = netip.MustParseAddr("10.2.0.1")
	Backend = netip.MustParseAddr("10.2.0.2")

	// Pool is routed to the backends, and sources to the clients.
	Pool    = netip.MustParsePrefix("10.3.0.0/16")
	sources = netip.MustParsePrefix("10.4.0.0/16")
)

// Rig is three namespaces in a row.
type Rig struct {
	Clients, Device, Backends *netlab.NS
	// Uplink is the device's link to the clients. Its name is unique on the
	// machine, which is how its NAPI thread is found.
	Uplink string
}

var rigs atomic.Uint32

// New builds a rig whose client link behaves like a wire: it carries single
// frames with finished checksums, which the device's GRO may join again.
func New() (*Rig, error) {
	r := &Rig{Uplink: fmt.Sprintf("u%xn%x", os.Getpid(), rigs.Add(1))}
	if err := r.build(); err != nil {
		r.Close()
		return nil, fmt.Errorf("build the network: %w", err)
	}
	return r, nil
}

func (r *Rig) build() (err error) {
	for _, ns := range []**netlab.NS{&r.Clients, &r.Device, &r.Backends} {
		if *ns, err = netlab.New(); err != nil {
			return err
		}
	}
	return errors.Join(
		join(end{r.Clients, Link, Client}, end{r.Device, r.Uplink, Front}),
		join(end{r.Backends, Link, Backend}, end{r.Device, Link, back}),
		r.Clients.SetFeatures(Link, false, netlab.TxChecksum, netlab.TSO, netlab.TSO6, netlab.UDPSegmentation),
		r.Device.SetFeatures(r.Uplink, true, netlab.GRO),
		r.Device.Forward(),
		r.Device.SetRoutes(
			netlab.Route{To: sources.String(), Via: Client.String()},
			netlab.Route{To: Pool.String(), Via: Backend.String()}),
		r.Backends.SetRoutes(netlab.Route{To: "0.0.0.0/0", Via: back.String()}))
}

type end struct {
	ns   *netlab.NS
	name string
	addr netip.Addr
}

func (e end) veth() netlab.End {
	return netlab.End{NS: e.ns, Name: e.name, Addrs: []string{e.addr.String() + "/24"}}
}

// join links two namespaces and makes them lasting neighbours.
func join(a, b end) error {
	if err := (netlab.Veth{A: a.veth(), B: b.veth()}).Create(); err != nil {
		return err
	}
	return errors.Join(a.learn(b), b.learn(a))
}

func (e end) learn(other end) error {
	ours, err1 := e.ns.Link(e.name)
	theirs, err2 := other.ns.Link(other.name)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	return e.ns.Netlink.NeighSet(&netlink.Neigh{
		LinkIndex: ours.Attrs().Index, State: netlink.NUD_PERMANENT,
		IP: other.addr.AsSlice(), HardwareAddr: theirs.Attrs().HardwareAddr,
	})
}

// Close lets go of the namespaces.
func (r *Rig) Close() {
	for _, ns := range []*netlab.NS{r.Clients, r.Device, r.Backends} {
		if ns != nil {
			ns.Close()
		}
	}
}

// PinReceive moves the device's receive processing from the sender's CPU to a
// NAPI thread on cpu. It returns the kernel threads that work for the device:
// that one, and the one that takes over the CPU's soft interrupts under load.
func (r *Rig) PinReceive(cpu int) ([]int, error) {
	if err := r.Device.Do(r.threadNAPI); err != nil {
		return nil, fmt.Errorf("give %s a NAPI thread: %w", r.Uplink, err)
	}
	napi := meter.Named("napi/" + r.Uplink + "-*")
	if len(napi) != 1 {
		return nil, fmt.Errorf("found %d NAPI threads of %s, not one; a container hides them", len(napi), r.Uplink)
	}
	return append(meter.Named(fmt.Sprint("ksoftirqd/", cpu)), napi...), meter.Pin(napi[0], cpu)
}

// threadNAPI mounts a sysfs that only this thread sees, as a sysfs shows the
// devices of the namespace that mounted it.
func (r *Rig) threadNAPI() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := unix.Mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join("/sys/class/net", r.Uplink, "threaded"), []byte("1"), 0)
}

// Path is the way from the clients to a port of the device.
func (r *Rig) Path(port uint16) (load.Path, error) {
	ours, err1 := r.Clients.Link(Link)
	theirs, err2 := r.Device.Link(r.Uplink)
	if err := errors.Join(err1, err2); err != nil {
		return load.Path{}, err
	}
	return load.Path{
		Interface: ours.Attrs().Index, From: ours.Attrs().HardwareAddr, Router: theirs.Attrs().HardwareAddr,
		Source: sources.Addr().Next(), Target: netip.AddrPortFrom(Front, port),
	}, nil
}

// Sink attaches a sink for [Port] to the link of ns, which is the clients' or
// the backends'.
func Sink(ns *netlab.NS, mode sink.Mode) (s *sink.Sink, err error) {
	link, err := ns.Link(Link)
	if err != nil {
		return nil, err
	}
	err = ns.Do(func() (err error) {
		s, err = sink.Attach(link.Attrs().Index, mode, Port)
		return err
	})
	return s, err
}
