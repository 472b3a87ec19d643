// Package daemon wires steering, the datapath, the tunnels and the control
// socket into a running node.
package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/block"
	"weir/cmd/internal/config"
	"weir/cmd/internal/door"
	"weir/cmd/internal/health"
	"weir/cmd/internal/instance"
	"weir/cmd/internal/pool"
	"weir/cmd/internal/state"
	"weir/cmd/internal/tunnel"
	"weir/datapath"
	"weir/internal/inet"
	"weir/internal/stats"
	"weir/steering"
)

// Options is what a daemon needs besides its configuration.
type Options struct {
	Instance instance.Instance
	PinDir   string
	UAPIDir  string // empty: where wg looks
	StateDir string
	Build    api.Build
	Log      *slog.Logger

	Load    func() (*config.Config, error) // reads the configuration again
	Hangups <-chan os.Signal               // each asks for a reload

	Upgrades <-chan os.Signal // each asks for an upgrade
	From     *Predecessor     // nil unless this process is to take another's place

	SpeakerArgs []string // with which this program calls anycast.Speak
}

// daemon is a running node. Its fields do not change once it serves.
type daemon struct {
	Options
	configFile string
	settings   config.Node
	started    time.Time
	fallbacks  []stats.Fallback // our own; steering and the datapath list theirs

	binary string         // what an upgrade starts
	source *config.Source // of the running configuration; a reload replaces it
	key    inet.Key
	lock   *instance.Lock
	door   *door.Door
	orders chan upgradeOrder
	hungUp atomic.Bool // a signal's reload is under way

	kernel   *steering.Kernel // nil without eBPF
	node     *datapath.Node
	balancer *steering.Balancer
	saved    *state.Store
	monitor  *health.Monitor
	pools    *pool.Set
	tunnels  *tunnel.Set
	api.Blocklist
	anycast *announcer // nil without [anycast]

	monitoring http.Handler

	lifetime   context.Context // ends when the daemon stops
	planners   []planner       // of a reload's first steps
	lastReload atomic.Pointer[api.LastReload]

	undo []func() // run last first
}

// Run serves cfg until ctx ends or a worker fails, and leaves nothing behind.
// After an upgrade it leaves everything, and the process must end. It takes cfg over.
func Run(ctx context.Context, cfg *config.Config, o Options) error {
	d := &daemon{Options: o, settings: cfg.Node, source: cfg.Source, orders: make(chan upgradeOrder)}
	defer func() {
		for _, undo := range slices.Backward(d.undo) {
			undo()
		}
	}()
	if err := d.start(ctx, cfg); err != nil {
		if d.From != nil {
			d.undo = nil // all of it is still the predecessor's
		}
		return err
	}
	for {
		order := upgradeOrder{timeout: UpgradeTimeout}
		select {
		case <-ctx.Done():
			d.Log.Info("stopping", "cause", context.Cause(ctx))
			d.notify(stopping)
			d.withdraw()
			return nil
		case err := <-d.node.Failed():
			return err
		case err := <-d.tunnels.Failed():
			return err
		case <-d.Upgrades:
		case order = <-d.orders:
		}
		if d.upgrade(ctx, order) {
			return nil
		}
	}
}

func (d *daemon) start(ctx context.Context, cfg *config.Config) error {
	err := d.takePlace()
	if err != nil {
		return err
	}
	lock := d.lock
	d.undo, d.planners = append(d.undo, lock.Release), append(d.planners, d.keepSource)
	if d.saved, err = state.Open(d.StateDir); err != nil {
		return err
	}
	d.monitor = health.NewMonitor(d.Log)
	d.undo = append(d.undo, d.monitor.Close)
	if cfg.File != "" {
		d.configFile, _ = filepath.Abs(cfg.File) // it has just been read
	}
	for _, w := range cfg.Warnings() {
		d.Log.Warn(w.Message, "at", w.Place.String())
	}
	workers := len(d.settings.Workers.CPUs)
	if os.Getenv("GOMAXPROCS") == "" {
		// The workers, as many again for handshakes, and two for everything
		// else: a woken worker never waits for the Go scheduler.
		runtime.GOMAXPROCS(2*workers + 2)
	}

	if err := d.addAddresses(cfg, lock.Dir); err != nil {
		return err
	}
	scrapes, err := d.listenForMetrics()
	if err != nil {
		return err
	}
	if err := d.startDatapath(); err != nil {
		return err
	}
	blocks, err := block.Start(d.node, d.saved, d.Log) // before anything listens
	if err != nil {
		return err
	}
	d.Blocklist, d.undo = blocks, append(d.undo, blocks.Close)
	if err := d.startServices(ctx, cfg); err != nil {
		return err
	}
	if err := d.startTunnels(ctx, cfg); err != nil {
		return err
	}
	if err := d.takeOver(); err != nil {
		return err
	}
	d.pools.Follow()
	d.startBalancer(ctx)
	cfg.Tunnels = nil // the datapath has the peers now
	if d.From == nil {
		settleMemory()
	}
	if err := d.announce(); err != nil {
		return err
	}

	control, err := d.door.Unix(lock.Socket())
	if err != nil {
		return err
	}
	if d.From == nil {
		d.started = time.Now()
	} else if err := d.commit(ctx); err != nil {
		return err
	}
	d.Log.Info("serving", "instance", d.Instance.Name, "version", d.Build.Version, "workers", workers,
		"engine", d.node.Stats().Engine, "steering", d.steering(), "control", lock.Socket())
	d.followHangups(ctx)
	d.serveMetrics(scrapes)
	d.undo = append(d.undo, api.Serve(control, d, d.Log))
	d.notify(ready)
	return nil
}

func (d *daemon) startTunnels(ctx context.Context, cfg *config.Config) (err error) {
	o := tunnel.Options{Datapath: d.node, UAPIDir: d.UAPIDir, RunDir: d.lock.Dir, Door: d.door, Log: d.Log}
	if d.From != nil {
		d.tunnels, err = tunnel.Adopt(d.From.Tunnels, o)
	} else {
		d.tunnels, err = tunnel.Start(ctx, cfg.Tunnels, o)
	}
	if err == nil {
		d.undo = append(d.undo, d.tunnels.Close)
	}
	return err
}

func (d *daemon) startDatapath() (err error) {
	c := datapath.Config{Workers: d.settings.Workers, Key: inet.NewKey(), Log: d.Log}
	if d.From != nil {
		c.Key, c.Predecessor = d.From.Key, d.From.conn
	}
	d.key = c.Key
	if err := d.loadKernel(c.Key); err != nil {
		return err
	}
	if d.kernel != nil {
		c.Steering = d.kernel
	}
	if d.kernel != nil && len(d.settings.Interfaces) > 0 {
		c.Firewall = d.kernel
	}
	if d.offloading() {
		c.Offloader = d.kernel
	}
	if d.node, err = datapath.Start(c); err != nil {
		return fmt.Errorf("start the workers: %w", err)
	}
	d.undo = append(d.undo, d.node.Close)
	return nil
}

func (d *daemon) startBalancer(ctx context.Context) {
	d.balancer = steering.NewBalancer(d.node, len(d.settings.Workers.CPUs), d.Log)
	if d.From != nil {
		d.balancer.Restore(d.From.Orders)
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { d.balancer.Run(ctx, d.settings.Rebalance) })
	d.undo = append(d.undo, running.Wait, cancel)
}

// settleMemory returns what loading took, and keeps the heap close to its live
// size from here on. The big tables hold no pointers, so collections are cheap.
func settleMemory() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(25)
	}
	debug.FreeOSMemory()
}
