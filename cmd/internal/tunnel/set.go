// Package tunnel runs tunnels from their wg-quick files, as wg-quick would. The
// datapath moves their packets; this package does all that surrounds that.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/door"
	"weir/cmd/internal/link"
	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

// Datapath is what moves the tunnels' packets.
type Datapath interface {
	AddTunnel(name string, mtu int, initial spec.TunnelChange) error
	ChangeTunnel(name string, change spec.TunnelChange) error
	SetTunnelMTU(name string, mtu int) error
	RemoveTunnel(name string) error
	Tunnels() []stats.Tunnel
	Peers(tunnel string) iter.Seq[stats.Peer]
	Peer(tunnel string, key spec.Key) (stats.Peer, bool)
}

// Options is what all tunnels share.
type Options struct {
	Datapath Datapath
	UAPIDir  string // empty: where wg looks, or failing that RunDir
	RunDir   string
	Door     *door.Door
	Log      *slog.Logger
}

// Set is a node's tunnels. It is safe for concurrent use.
type Set struct {
	options Options
	tunnels atomic.Pointer[[]*tunnel] // a reload replaces the slice
	failed  chan error
	editing sync.Mutex // one file edit or reload at a time
}

// Start brings all of the tunnels up, or none. It keeps no reference to their peers.
func Start(ctx context.Context, configs []config.Tunnel, o Options) (*Set, error) {
	s := &Set{options: o, failed: make(chan error, 2*spec.MaxTunnels)}
	s.tunnels.Store(new([]*tunnel))
	for _, c := range configs {
		if err := link.AwaitFree(c.Name); err != nil {
			return nil, err
		}
	}
	if err := link.Sweep(); err != nil && len(configs) > 0 {
		o.Log.Warn("could not clear old policy rules", "error", err)
	}
	for _, c := range configs {
		t, err := start(ctx, c, o, s.failed)
		if err != nil {
			s.Close()
			return nil, fmt.Errorf("bring up %s: %w", c.Name, err)
		}
		s.tunnels.Store(new(append(s.all(), t)))
	}
	return s, nil
}

func (s *Set) all() []*tunnel { return *s.tunnels.Load() }

// Failed delivers the error of a tunnel that cannot go on.
func (s *Set) Failed() <-chan error { return s.failed }

// Close takes the tunnels down, last first.
func (s *Set) Close() {
	for _, t := range slices.Backward(s.all()) {
		t.stop()
	}
}

// Status describes the tunnels, and what they do without.
func (s *Set) Status() (tunnels []api.Tunnel, fallbacks []stats.Fallback) {
	tunnels = []api.Tunnel{}
	for _, t := range s.all() {
		state := t.State()
		tunnels = append(tunnels, api.Tunnel{
			Name: t.name, ConfigFile: t.file(), PublicKey: wgconf.FormatKey(state.PublicKey),
			ListenPort: state.ListenPort, FwMark: state.FwMark, MTU: state.MTU, Peers: state.Peers, UAPISocket: t.socket,
		})
		fallbacks = append(fallbacks, t.fallbacks...)
	}
	return tunnels, fallbacks
}

var errNoTunnels = api.NotFound("this node has no tunnels")

// selected returns the tunnel called name, or for no name all of them.
func (s *Set) selected(name string) ([]*tunnel, error) {
	tunnels := s.all()
	if name == "" {
		return tunnels, nil
	}
	i := slices.IndexFunc(tunnels, func(t *tunnel) bool { return t.name == name })
	if i < 0 {
		return nil, api.NotFound("no tunnel is named %s; `weir status` shows them", text.Quote(name))
	}
	return tunnels[i : i+1], nil
}

// returnMemory gives back what reading that many peers took, if it is worth a collection.
func returnMemory(peers int) {
	if peers > 5000 {
		debug.FreeOSMemory()
	}
}

// oneLine folds the errors of a file that was valid when the daemon started.
func oneLine(err error) error {
	if problems, ok := errors.AsType[text.Problems](err); ok {
		return errors.New(problems[0].String())
	}
	return err
}
