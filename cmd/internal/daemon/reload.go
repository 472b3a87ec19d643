package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
)

// maxChanges is how many changes a reload lists. It makes them all.
const maxChanges = 1000

// step is one part of a reload. Any of its functions may be nil.
type step struct {
	changes []api.Change
	apply   func() error // whole or not at all
	undo    func()       // takes apply back, because a later step has failed
	finish  func()       // runs once every step is applied
}

// planner works out a step without changing anything, or refuses cfg.
type planner func(ctx context.Context, cfg *config.Config) (step, error)

// followHangups reloads at each signal, until the daemon stops.
func (d *daemon) followHangups(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	d.lifetime = ctx
	var running sync.WaitGroup
	running.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-d.Hangups:
				d.hungUp.Store(true)
				_, _ = d.Reload(api.ReloadRequest{}) // it logs the outcome
				d.hungUp.Store(false)
			}
		}
	})
	d.undo = append(d.undo, running.Wait, cancel)
}

// Reload reads the configuration again and applies it, whole or not at all.
func (d *daemon) Reload(r api.ReloadRequest) (api.Reload, error) {
	defer d.tunnels.Hold()() // which also makes reloads take turns
	if !r.DryRun {
		d.notifyReloading()
		defer d.notify(ready)
	}
	result, err := d.reload(d.lifetime, r.DryRun)
	if r.DryRun {
		return result, err
	}
	if err != nil {
		d.lastReload.Store(&api.LastReload{At: time.Now(), Error: err.Error()})
		d.Log.Error("the reload failed; the old configuration is still running", "error", err)
		return result, fmt.Errorf("%w\nthe old configuration is still running", err)
	}
	d.lastReload.Store(&api.LastReload{At: time.Now()})
	for _, w := range result.Warnings {
		d.Log.Warn(w.Message, "at", fmt.Sprintf("%s:%d", w.File, w.Line))
	}
	for _, c := range result.Changes {
		d.Log.Info("changed by a reload", "action", c.Action, "kind", c.Kind, "name", c.Name, "detail", c.Detail)
	}
	d.Log.Info("reloaded", "changes", len(result.Changes)+result.MoreChanges)
	return result, nil
}

func (d *daemon) reload(ctx context.Context, dryRun bool) (api.Reload, error) {
	result := api.Reload{DryRun: dryRun, Changes: []api.Change{}, Warnings: []api.Warning{}}
	cfg, err := d.Load()
	if err != nil {
		return result, err
	}
	steps, err := d.plan(ctx, cfg)
	if err != nil {
		return result, err
	}
	for _, w := range cfg.Warnings() {
		result.Warnings = append(result.Warnings, api.Warning{File: w.File, Line: w.Line, Message: w.Message})
	}
	for _, s := range steps {
		listed := min(len(s.changes), maxChanges-len(result.Changes))
		result.Changes = append(result.Changes, s.changes[:listed]...)
		result.MoreChanges += len(s.changes) - listed
	}
	if dryRun {
		return result, nil
	}
	return result, carryOut(steps)
}

// plan puts first the steps that may well fail and are harmless to undo. Those
// that end flows or sessions come last.
func (d *daemon) plan(ctx context.Context, cfg *config.Config) (steps []step, err error) {
	if keys := d.settings.Differences(&cfg.Node); len(keys) > 0 {
		return nil, fmt.Errorf("a change of %s in [node] needs a restart", strings.Join(keys, ", "))
	}
	for _, plan := range d.planners {
		s, err := plan(ctx, cfg)
		if err != nil {
			return nil, err
		}
		steps = append(steps, s)
	}
	services, err := d.pools.Plan(ctx, cfg.Services)
	if err != nil {
		return nil, err
	}
	tunnels, err := d.tunnels.Plan(ctx, cfg.Tunnels)
	if err != nil {
		return nil, err
	}
	return append(steps,
		step{apply: func() error { return tunnels.Prepare(ctx) }, undo: tunnels.Undo},
		step{changes: services.Changes, apply: func() error { return adviseOnListener(services.Apply()) }, undo: services.Undo},
		step{changes: tunnels.Changes, apply: tunnels.Apply, finish: tunnels.Finish}, // tunnels.Undo covers this too
	), nil
}

func carryOut(steps []step) error {
	for i, s := range steps {
		if s.apply == nil {
			continue
		}
		if err := s.apply(); err != nil {
			for _, done := range slices.Backward(steps[:i]) {
				if done.undo != nil {
					done.undo()
				}
			}
			return err
		}
	}
	for _, s := range slices.Backward(steps) {
		if s.finish != nil {
			s.finish()
		}
	}
	return nil
}
