package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"

	"weir/internal/netlab"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/remote"
	"weir/tools/bench/internal/sink"
)

// addressFlags defines flags of the form ADDRESS:PORT, none with a default.
type addressFlags struct {
	*flag.FlagSet
	values map[string]*netip.AddrPort
}

func newRole(name string) addressFlags {
	return addressFlags{flag.NewFlagSet("bench "+name, flag.ContinueOnError), map[string]*netip.AddrPort{}}
}

func (f addressFlags) address(name, usage string) *netip.AddrPort {
	f.values[name] = new(netip.AddrPort)
	f.TextVar(f.values[name], name, netip.AddrPort{}, usage)
	return f.values[name]
}

func (f addressFlags) check() (err error) {
	f.VisitAll(func(each *flag.Flag) {
		if v, ok := f.values[each.Name]; ok && (!v.Addr().Is4() || v.Addr().IsUnspecified() || v.Port() == 0) {
			err = errors.Join(err, fmt.Errorf("-%s needs one IPv4 address and a port", each.Name))
		}
	})
	return err
}

func listen(addr netip.AddrPort) (net.Listener, error) {
	l, err := net.Listen("tcp", addr.String())
	if err == nil {
		fmt.Fprintln(os.Stderr, "waiting for the load on", addr)
	}
	return l, err
}

func runSink(ctx context.Context, args []string) error {
	flags := newRole("sink")
	control := flags.address("control", "the `address` that the load reaches this sink at")
	backend := flags.address("backend", "the `address` that the device relays to")
	name := flags.String("interface", "", "the `interface` that the traffic arrives on")
	xdp := flags.Bool("xdp", false, "count in XDP rather than TC")
	if err := parse(flags.FlagSet, args, flags.check); err != nil {
		return err
	}
	link, err := net.InterfaceByName(*name)
	if err != nil {
		return fmt.Errorf("-interface %q: %w", *name, err)
	}
	mode := sink.CountTC
	if *xdp {
		mode = sink.CountXDP
	}
	s, err := sink.Attach(link.Index, mode, backend.Port())
	if err != nil {
		return err
	}
	defer s.Close()
	l, err := listen(*control)
	if err != nil {
		return err
	}
	return remote.ServeSink(ctx, l, s.Packets)
}

func runDevice(ctx context.Context, args []string) error {
	flags := newRole("device")
	host := contestant.Host{CPUs: []int{1}}
	control := flags.address("control", "the `address` that the load reaches this device at")
	service := flags.address("listen", "the `address` that the contestants listen on")
	backend := flags.address("backend", "the `address` that they relay to")
	weir := flags.String("weir", "./weir", "weir's `binary`")
	flags.Func("cpus", "the `CPUs` of the workers and of the NIC's interrupts (default 1)", cpuList(&host.CPUs))
	flags.Func("interface", "an `interface` to offload on; may repeat", appendTo(&host.Interfaces))
	flags.Func("node", "a further `line` for weir's [node]; may repeat", appendTo(&host.NodeKeys))
	err := parse(flags.FlagSet, args, flags.check)
	if err != nil {
		return err
	}
	host.Binaries = map[contestant.Program]string{contestant.Weir: *weir, contestant.Nginx: findNginx()}
	if host.NS, err = netlab.Current(); err != nil {
		return err
	}
	defer host.NS.Close()
	l, err := listen(*control)
	if err != nil {
		return err
	}
	return remote.ServeDevice(ctx, l, host, contestant.Relay{Listen: *service, Backends: []netip.AddrPort{*backend}})
}

func runLoad(ctx context.Context, args []string) error {
	var o options
	flags := newRole("load")
	o.register(flags.FlagSet, buildDir+"/across.json", 2048)
	device := flags.address("device", "the device's control `address`")
	far := flags.address("sink", "the sink's control `address`")
	if err := parse(flags.FlagSet, args, func() error { return errors.Join(flags.check(), o.check()) }); err != nil {
		return err
	}
	site, err := remote.Dial(ctx, *device, *far)
	if err != nil {
		return err
	}
	defer site.Close()
	o.bench.Remote = site
	plan, err := o.plan()
	if err != nil {
		return usage(err)
	}
	return o.measure(ctx, plan, site.Machine)
}
