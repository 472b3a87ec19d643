package tunnel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"weir/cmd/internal/config"
	"weir/cmd/internal/link"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

// tunnel is one running tunnel.
type tunnel struct {
	name      string
	path      string // absolute
	hooks     []wgconf.Hook
	datapath  Datapath
	log       *slog.Logger
	socket    string
	ownsDir   bool // that of socket
	fallbacks []stats.Fallback
	undo      []func() // run last first

	linkMu sync.Mutex
	link   *link.Link
	mtu    *mtuKeeper

	// As the file last said. Set.editing guards these, hooks and path.
	settings  wgconf.Interface
	endpoints map[spec.Key]filedEndpoint

	namesMu sync.RWMutex // also held to change path
	names   map[spec.Key]string
}

// start follows wg-quick's order. After a failure nothing is left, and as
// there, no down hook runs.
func start(ctx context.Context, c config.Tunnel, o Options, failed chan<- error) (_ *tunnel, err error) {
	f := c.File
	t := &tunnel{name: c.Name, datapath: o.Datapath, log: o.Log.With("tunnel", c.Name), names: f.Names}
	t.settings, t.endpoints = f.Interface, filedEndpoints(f)
	if t.path, err = filepath.Abs(f.Path); err != nil {
		return nil, err
	}
	if info, err := os.Stat(t.path); err == nil && info.Mode()&0o004 != 0 && f.PrivateKey != (spec.Key{}) {
		t.log.Warn("the file holds a private key and is readable by all", "file", t.path)
	}
	if c.RunHooks {
		t.hooks = f.Hooks
	}
	defer func() {
		if err != nil {
			t.unwind()
		}
	}()

	// Names are looked up first: a default route may cut the resolver off.
	resolved, unresolved := resolveAll(ctx, f.Hostnames)
	change := f.Change()
	change.Peers = append(slices.Clip(change.Peers), resolved...)
	if err := t.create(cmp.Or(f.MTU, usualMTU), &f.Interface, change); err != nil {
		return nil, err
	}
	if err := t.serveUAPI(o); err != nil {
		return nil, err
	}
	if err := t.runHooks(ctx, wgconf.PreUp); err != nil {
		return nil, err
	}
	t.mtu = newMTUKeeper(t, &f.Interface, change.Peers)
	if err := t.configure(change.Peers); err != nil {
		return nil, err
	}
	if err := t.runHooks(ctx, wgconf.PostUp); err != nil {
		return nil, err
	}
	t.keepUp(ctx, unresolved, failed)
	state := t.State()
	t.log.Info("tunnel is up", "port", state.ListenPort, "peers", state.Peers, "mtu", state.MTU)
	return t, nil
}

// keepUp starts the tunnel's work in the background.
func (t *tunnel) keepUp(ctx context.Context, unresolved []failedLookup, failed chan<- error) {
	background, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { t.keepResolving(background, unresolved) })
	running.Go(func() {
		if err := link.Watch(background, t.mtu.follow); err != nil {
			failed <- fmt.Errorf("tunnel %s: %w", t.name, err)
		}
	})
	t.undo = append(t.undo, running.Wait, cancel)
}

func (t *tunnel) create(mtu int, settings *wgconf.Interface, change spec.TunnelChange) error {
	if err := t.datapath.AddTunnel(t.name, mtu, change); errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; a tunnel needs root, or CAP_NET_ADMIN and access to /dev/net/tun", err)
	} else if err != nil {
		return err
	}
	return t.openLink(settings)
}

// openLink takes charge of a device that the datapath has.
func (t *tunnel) openLink(settings *wgconf.Interface) (err error) {
	t.undo = append(t.undo, func() { t.report(t.datapath.RemoveTunnel(t.name)) })
	t.link, err = link.Open(t.name, settings, func(mark uint32) error {
		return t.datapath.ChangeTunnel(t.name, spec.TunnelChange{FwMark: &mark})
	})
	if err == nil {
		t.undo = append(t.undo, func() { t.report(t.link.Close()) })
	}
	return err
}

func (t *tunnel) configure(peers []spec.PeerChange) error {
	t.linkMu.Lock()
	defer t.linkMu.Unlock()
	if err := errors.Join(t.link.Up(t.mtu.current), t.datapath.SetTunnelMTU(t.name, t.mtu.current)); err != nil {
		return err
	}
	wanted := map[netip.Prefix]bool{}
	for i := range peers {
		for _, a := range peers[i].AllowedIPs {
			if !a.Remove && t.link.NeedsRoute(a.Prefix) {
				wanted[a.Prefix] = true
			}
		}
	}
	if err := t.link.AddRoutes(slices.SortedFunc(maps.Keys(wanted), netip.Prefix.Compare)); err != nil {
		return err
	}
	if device := t.link.FilteredOn(); device != "" {
		t.log.Warn("with a default route in the tunnel, strict reverse-path filtering drops the peer's packets",
			"device", device, "fix", "sysctl net.ipv4.conf.all.rp_filter=2")
	}
	return nil
}

func (t *tunnel) stop() {
	t.report(t.runHooks(context.Background(), wgconf.PreDown))
	t.unwind()
	t.report(t.runHooks(context.Background(), wgconf.PostDown))
}

func (t *tunnel) unwind() {
	for _, undo := range slices.Backward(t.undo) {
		undo()
	}
}

func (t *tunnel) report(err error) {
	if err != nil {
		t.log.Warn("could not clean up", "error", err)
	}
}

// State is part of uapi.Device.
func (t *tunnel) State() stats.Tunnel {
	for _, state := range t.datapath.Tunnels() {
		if state.Name == t.name {
			return state
		}
	}
	return stats.Tunnel{}
}

// Peers is part of uapi.Device.
func (t *tunnel) Peers() iter.Seq[stats.Peer] { return t.datapath.Peers(t.name) }

// Change is part of uapi.Device. As with wg, it touches neither routes nor the file.
func (t *tunnel) Change(c spec.TunnelChange) error {
	t.linkMu.Lock()
	mark := t.link.PolicyMark()
	t.linkMu.Unlock()
	// `wg syncconf` clears a mark that the file lacks, which would route the
	// tunnel's packets into the tunnel.
	if c.FwMark != nil && *c.FwMark == 0 {
		c.FwMark = &mark
	}
	defer returnMemory(len(c.Peers))
	return t.datapath.ChangeTunnel(t.name, c)
}
