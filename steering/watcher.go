package steering

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/bpf"
	"weir/internal/clock"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	// The kernel forwards for a lease after each heartbeat.
	lease     = 2 * time.Second
	heartbeat = 500 * time.Millisecond
	// pollEvery is for what the kernel does not announce: path MTUs, XDP
	// features, sysctls and ageing neighbours.
	pollEvery = time.Second
)

// A watcher keeps the maps that describe the host up to date.
type watcher struct {
	objects *objects
	offload *offloadTable // nil when offload is off
	log     *slog.Logger
	events  *os.File
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex
	attachments []*attachment
	locals      map[[16]byte]uint32
	exits       map[bpf.Prefix]bpf.Exit
	xdpDevices  map[uint32]uint32
	fallbacks   []stats.Fallback
	failing     bool
}

func startWatcher(o *objects, offload *offloadTable, log *slog.Logger) (*watcher, error) {
	groups := []int{unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR}
	if offload != nil {
		groups = append(groups, unix.RTNLGRP_LINK, unix.RTNLGRP_NEXTHOP,
			unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
			unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_IPV6_NETCONF)
	}
	address := &unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, g := range groups {
		address.Groups |= 1 << (g - 1)
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err == nil {
		if err = unix.Bind(fd, address); err != nil {
			unix.Close(fd)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("follow addresses and routes: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	w := &watcher{
		objects: o, offload: offload, log: log, events: os.NewFile(uintptr(fd), "netlink"), cancel: cancel,
		locals: map[[16]byte]uint32{}, exits: map[bpf.Prefix]bpf.Exit{}, xdpDevices: map[uint32]uint32{},
	}
	changed := make(chan struct{}, 1)
	w.running.Go(func() { w.listen(changed) })
	w.running.Go(func() { w.run(ctx, changed) })
	if offload != nil {
		w.beat()
		w.running.Go(func() {
			for sleep(ctx, heartbeat) {
				w.beat()
			}
		})
	}
	return w, nil
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (w *watcher) beat() {
	atomic.StoreUint64(&w.offload.control.LeaseNs, uint64(clock.Now()+lease))
}

func (w *watcher) stop() {
	w.cancel()
	_ = w.events.Close()
	w.running.Wait()
}

// listen needs only to know that something changed, so lost messages do no harm.
func (w *watcher) listen(changed chan<- struct{}) {
	var buf [64]byte
	for {
		if _, err := w.events.Read(buf[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		select {
		case changed <- struct{}{}:
		default:
		}
	}
}

func (w *watcher) run(ctx context.Context, changed <-chan struct{}) {
	for ok := true; ; {
		var poll <-chan time.Time
		if w.offload != nil || !ok {
			poll = time.After(pollEvery)
		}
		announced := !ok
		select {
		case <-ctx.Done():
			return
		case <-changed:
			announced = true
		case <-poll:
		}
		start := time.Now()
		ok = w.refresh(announced)
		// A host whose routes never settle costs a tenth of a core at most.
		sleep(ctx, 9*time.Since(start))
	}
}

// follow sets the interfaces, and returns with the maps up to date.
func (w *watcher) follow(attachments []*attachment) {
	w.mu.Lock()
	w.attachments = attachments
	w.mu.Unlock()
	w.refresh(true)
}

func (w *watcher) currentFallbacks() []stats.Fallback {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.fallbacks)
}

func (w *watcher) refresh(announced bool) (ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var err error
	if announced {
		err = w.refreshLocals()
	}
	if w.offload != nil && len(w.attachments) > 0 {
		atomic.StoreUint32(&w.offload.control.Ttl, uint32(sysctl("ipv4/ip_default_ttl", 64)))
		atomic.StoreUint32(&w.offload.control.HopLimit, uint32(sysctl("ipv6/conf/"+w.attachments[0].Name+"/hop_limit", 64)))
		w.fallbacks = nil
		err = errors.Join(err, w.refreshExits(), w.refreshXDP(), w.confirmNeighbours())
		if announced {
			w.offload.checkSources()
		}
	}
	if err != nil && !w.failing && !errors.Is(err, netlink.ErrDumpInterrupted) {
		w.log.Warn("could not follow the host's addresses and routes", "error", err)
	}
	w.failing = err != nil
	return err == nil
}

// reconcile makes m, which holds have, hold want. It adds before it removes.
func reconcile[K, V comparable](m *ebpf.Map, have, want map[K]V) (err error) {
	for key, value := range want {
		if old, ok := have[key]; ok && old == value {
			continue
		}
		if e := m.Put(&key, &value); e != nil {
			err = fmt.Errorf("write %v: %w", m, e)
		} else {
			have[key] = value
		}
	}
	for key := range have {
		if _, ok := want[key]; !ok && deleteKey(m, &key) == nil {
			delete(have, key)
		}
	}
	return err
}

func (w *watcher) refreshLocals() error {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	want := map[[16]byte]uint32{}
	for _, a := range addrs {
		if ip, ok := netip.AddrFromSlice(a.IP); ok {
			want[ip.As16()] = uint32(a.LinkIndex)
		}
	}
	return reconcile(w.objects.maps["locals"], w.locals, want)
}

func (w *watcher) fallBack(feature, cause string) {
	w.fallbacks = append(w.fallbacks, stats.Fallback{Feature: feature, Using: "the workers", Cause: cause})
}

// refreshExits copies the routes. Where the host forwards, only their MTUs matter.
func (w *watcher) refreshExits() error {
	want := map[bpf.Prefix]bpf.Exit{}
	for _, f := range families {
		needed := false
		for _, a := range w.attachments {
			if a.Offload == spec.OffloadOff || f.forwards(a.Name) {
				continue
			}
			if a.Offload == spec.OffloadTC {
				needed = true
			} else {
				w.fallBack(f.name+" offload on "+a.Name, "XDP can look up routes only with forwarding on")
			}
		}
		switch exits, err := readExits(f); {
		case err == nil:
			maps.Copy(want, exits)
		case errors.Is(err, netlink.ErrDumpInterrupted):
			return err
		case needed:
			w.fallBack(f.name+" offload", fmt.Sprintf("forwarding is off and %v", err))
		}
	}
	least := uint32(math.MaxUint32)
	for _, exit := range want {
		if exit.Devices[0] != 0 {
			least = min(least, exit.Mtu)
		}
	}
	atomic.StoreUint32(&w.offload.control.LeastMtu, least)
	return reconcile(w.objects.maps["exits"], w.exits, want)
}

// refreshXDP tells XDP its devices' addresses, and where it may send.
func (w *watcher) refreshXDP() error {
	if !slices.ContainsFunc(w.attachments, func(a *attachment) bool { return a.Offload == spec.OffloadXDP }) {
		return nil
	}
	features, unknown := listXDPFeatures()
	want := map[uint32]uint32{}
	var err error
	for _, a := range w.attachments {
		if a.Offload != spec.OffloadXDP {
			continue
		}
		l, gone := netlink.LinkByIndex(a.index)
		if gone != nil {
			continue
		}
		err = errors.Join(err, a.mac.Put(uint32(0), []byte(l.Attrs().HardwareAddr)))
		// Where the kernel cannot tell, the operator who named XDP is believed.
		if features[a.index]&xdpSends != 0 || errors.Is(unknown, unix.ENOENT) {
			want[uint32(a.index)] = uint32(a.index)
		} else {
			w.fallBack("XDP offload out of "+a.Name, "it cannot send XDP frames; a veth can once its peer has GRO or XDP")
		}
	}
	m := w.objects.maps["xdp_devices"]
	for index, f := range features {
		if f&xdpSends != 0 && len(want) < int(m.MaxEntries())/2 {
			want[uint32(index)] = uint32(index)
		}
	}
	return errors.Join(err, reconcile(m, w.xdpDevices, want))
}

// confirmNeighbours has the kernel probe the stale neighbours that offload
// uses, as it would for a socket's packets.
func (w *watcher) confirmNeighbours() error {
	m, inUse := w.objects.maps["next_hops"], map[bpf.NextHop]bool{}
	var hop bpf.NextHop
	for n := m.MaxEntries(); n > 0 && m.NextKey(nil, &hop) == nil && deleteKey(m, &hop) == nil; n-- {
		inUse[hop] = true
	}
	if len(inUse) == 0 {
		return nil
	}
	neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	for _, n := range neighbours {
		ip, _ := netip.AddrFromSlice(n.IP)
		if n.State == netlink.NUD_STALE && n.Flags&^netlink.NTF_ROUTER == 0 && n.FlagsExt == 0 &&
			inUse[bpf.NextHop{Device: uint32(n.LinkIndex), Address: ip.As16()}] {
			err = errors.Join(err, netlink.NeighSet(&netlink.Neigh{LinkIndex: n.LinkIndex, Family: n.Family, IP: n.IP, Flags: netlink.NTF_USE}))
		}
	}
	return err
}
