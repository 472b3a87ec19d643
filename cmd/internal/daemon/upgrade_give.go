package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/datapath"
	"weir/internal/handover"
)

const (
	// UpgradeTimeout is how long a new process has for each step of its start.
	UpgradeTimeout = 30 * time.Second
	// maxUpgradeTimeout leaves time to take back before the speaker's lease ends.
	maxUpgradeTimeout = 45 * time.Second
	commandPatience   = 10 * time.Second
	leavePatience     = 2 * time.Second
)

// upgradeOrder asks Run for an upgrade.
type upgradeOrder struct {
	timeout time.Duration
	answer  chan upgradeAnswer // nil for a signal
}

type upgradeAnswer struct {
	api.Upgrade
	err error
}

// Upgrade replaces the process. If it succeeds, its answer is the process's last.
func (d *daemon) Upgrade(r api.UpgradeRequest) (api.Upgrade, error) {
	if r.TimeoutSeconds < 0 || r.TimeoutSeconds > maxUpgradeTimeout.Seconds() {
		return api.Upgrade{}, api.Invalid("the timeout must be between 0 and %v", maxUpgradeTimeout)
	}
	order := upgradeOrder{cmp.Or(time.Duration(r.TimeoutSeconds*float64(time.Second)), UpgradeTimeout), make(chan upgradeAnswer, 1)}
	select {
	case d.orders <- order:
		a := <-order.answer
		return a.Upgrade, a.err
	case <-time.After(time.Second):
		return api.Upgrade{}, errors.New("the daemon is upgrading already, or stopping")
	}
}

// keepSource is the planner that remembers what the running configuration was made from.
func (d *daemon) keepSource(_ context.Context, cfg *config.Config) (step, error) {
	source := cfg.Source
	return step{finish: func() { d.source = source }}, nil
}

// upgrade reports whether another process has the node now. If so, this one
// must end without cleaning up.
func (d *daemon) upgrade(ctx context.Context, order upgradeOrder) (gone bool) {
	began := time.Now()
	d.Log.Info("upgrading", "binary", d.binary)
	d.notifyReloading()
	next, err := d.handOver(order)
	if err != nil {
		d.door.Open()
		d.notify(ready)
		d.Log.Error("the upgrade failed; this process is still serving", "error", err)
		if order.answer != nil {
			order.answer <- upgradeAnswer{err: fmt.Errorf("the upgrade failed: %w\nprocess %d is still serving", err, os.Getpid())}
		}
		return false
	}
	d.undo = nil
	d.notify(fmt.Sprintf("MAINPID=%d\n%s", next.PID, ready))
	d.Log.Info("handed over", "pid", next.PID, "version", next.Version, "took", time.Since(began).Round(time.Millisecond))
	if order.answer != nil {
		order.answer <- upgradeAnswer{Upgrade: api.Upgrade{
			Binary: d.binary, Seconds: seconds(time.Since(began)), From: api.Process{Build: d.Build, PID: os.Getpid()},
			To: api.Process{Build: api.Build{Version: next.Version, Commit: next.Commit, Go: next.Go}, PID: next.PID},
		}}
	}
	d.door.Leave(leavePatience)
	// Signals that came meanwhile were meant for the daemon, whichever process that is.
	if ctx.Err() != nil {
		next.signal(syscall.SIGTERM)
	} else if d.hungUp.Load() || len(d.Hangups) > 0 {
		next.signal(syscall.SIGHUP)
	}
	return true
}

func (d *daemon) handOver(order upgradeOrder) (next *successor, err error) {
	if os.Getpid() == 1 {
		return nil, errors.New("weir is process 1, whose end would end the container; replace the container instead")
	}
	if next, err = startSuccessor(d.binary, order.timeout); err != nil {
		return nil, err
	}
	// On success nothing is released: whatever waits ends with the process.
	var releases []func()
	defer func(s *successor) {
		if err != nil {
			err = s.explain(err)
			for _, release := range releases {
				release()
			}
		}
	}(next)
	own := 0
	if order.answer != nil {
		own = 1
	}
	if err := d.door.Shut(own, commandPatience); err != nil {
		return nil, err
	}
	releases = append(releases, d.tunnels.Hold()) // and so reloads
	orders, release := d.balancer.Hold()
	releases = append(releases, release)
	if d.anycast != nil {
		d.anycast.Pause()
		releases = append(releases, func() { d.report("resume the announcements", d.anycast.Resume()) })
	}
	l := &legacy{Orders: orders}
	if err := d.bequeath(next.conn, l); err != nil {
		return nil, err
	}
	return next, d.node.HandOver(next.conn, datapath.Successor{
		Confirm: func() error {
			if _, _, err := next.conn.Receive("serving"); err != nil {
				return err
			}
			return next.conn.Send("commit", nil)
		},
		Stop: func() {
			next.stop()
			if d.kernel != nil {
				d.report("put the BPF programs back", d.kernel.Swap())
			}
		},
	})
}

func (d *daemon) report(tried string, err error) {
	if err != nil {
		d.Log.Error("a step of the upgrade failed", "step", tried, "error", err)
	}
}

// bequeath fills l in and sends it.
func (d *daemon) bequeath(conn *handover.Conn, l *legacy) error {
	var files handover.Files
	l.Binary, l.Started, l.Config, l.Key, l.Fallbacks = d.binary, d.started, d.source, d.key, d.fallbacks
	l.Pools, l.Tunnels, l.Sockets = d.pools.Memory(), d.tunnels.Export(), map[string]handover.File{}
	if r := d.lastReload.Load(); r != nil {
		l.LastReload = &reloadState{r.At, r.Error}
	}
	lock, fd := d.lock.Export()
	l.Lock, l.LockFile = lock, files.Add(fd)
	sockets, err := d.door.Sockets()
	if err != nil {
		return err
	}
	for name, fd := range sockets {
		l.Sockets[name] = files.Add(fd)
	}
	if d.kernel != nil {
		l.Steering = d.kernel.Export(&files)
	}
	if a := d.anycast; a != nil {
		h, err := a.Export()
		if err != nil {
			return err
		}
		l.Anycast = &anycastState{Node: h.State}
		for _, f := range h.Files {
			defer f.Close()
			l.Anycast.Files = append(l.Anycast.Files, files.Add(int(f.Fd())))
		}
		for _, c := range a.checks() {
			l.Anycast.Checks = append(l.Anycast.Checks, a.evidence.checks[c].State()) // only a reload writes to it
		}
	}
	return handover.SendJSON(conn, "daemon", l, files...)
}
