package tunnel

import (
	"context"
	"fmt"
	"slices"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/link"
	"weir/cmd/internal/text"
)

// Plan is a change of the tunnels that is ready to be made, in three stages.
// Prepare does what is likely to fail and harmless to undo, Apply what ends
// sessions, and Finish what cannot fail.
type Plan struct {
	Changes []api.Change

	set     *Set
	added   []config.Tunnel
	started []*tunnel
	removed []*tunnel
	edits   []*edit
	undo    []func() // run last first
}

// Hold keeps `weir peer` from editing the files and the tunnels until release
// is called. A reload holds from before it reads the files to its end.
func (s *Set) Hold() (release func()) {
	s.editing.Lock()
	return func() {
		s.editing.Unlock()
		peers := 0
		for _, t := range s.options.Datapath.Tunnels() {
			peers += t.Peers
		}
		returnMemory(peers)
	}
}

// Plan changes nothing.
func (s *Set) Plan(ctx context.Context, configs []config.Tunnel) (*Plan, error) {
	p, running := &Plan{set: s}, s.all()
	for _, t := range running {
		if !slices.ContainsFunc(configs, func(c config.Tunnel) bool { return c.Name == t.name }) {
			p.removed = append(p.removed, t)
			p.Changes = append(p.Changes, api.Change{Action: api.Remove, Kind: "tunnel", Name: t.name})
		}
	}
	for _, c := range configs {
		i := slices.IndexFunc(running, func(t *tunnel) bool { return t.name == c.Name })
		if i < 0 {
			if err := link.AwaitFree(c.Name); err != nil {
				return nil, err
			}
			p.added = append(p.added, c)
			p.Changes = append(p.Changes, api.Change{Action: api.Add, Kind: "tunnel", Name: c.Name, Detail: text.Count(c.File.Peers, "peer")})
			continue
		}
		e, err := running[i].planEdit(ctx, c)
		if err != nil {
			return nil, err
		}
		p.edits, p.Changes = append(p.edits, e), append(p.Changes, e.changes()...)
	}
	return p, nil
}

// Prepare brings the new tunnels up, adds routes and moves ports. If it fails,
// it has undone itself.
func (p *Plan) Prepare(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			p.Undo()
		}
	}()
	for _, e := range p.edits {
		p.undo = append(p.undo, func() { e.removeRoutes(e.newRoutes) })
		if err := e.addRoutes(); err != nil {
			return fmt.Errorf("tunnel %s: %w", e.t.name, err)
		}
	}
	for _, e := range p.edits {
		if err := e.setPort(e.config.File.ListenPort); err != nil {
			return fmt.Errorf("tunnel %s: %w", e.t.name, err)
		}
		p.undo = append(p.undo, func() { e.t.report(e.setPort(e.before.ListenPort)) })
	}
	for _, c := range p.added {
		t, err := start(ctx, c, p.set.options, p.set.failed)
		if err != nil {
			return fmt.Errorf("bring up %s: %w", c.Name, err)
		}
		p.started, p.undo = append(p.started, t), append(p.undo, t.stop)
	}
	return nil
}

// Apply changes keys and peers. If it fails, the caller has to Undo.
func (p *Plan) Apply() error {
	for _, e := range p.edits {
		// A change that fails may have been made in part.
		p.undo = append(p.undo, func() {
			now := e.t.live()
			e.t.report(e.setPeers(e.before.PrivateKey, now.changesTo(e.restored(&now))))
		})
		if err := e.setPeers(e.config.File.PrivateKey, e.peers); err != nil {
			return fmt.Errorf("tunnel %s: %w", e.t.name, err)
		}
	}
	return nil
}

// restored returns the peers as they were, but for their roaming since.
func (e *edit) restored(now *roster) *roster {
	for key, p := range e.from.peers {
		if to := e.to.peers[key]; to != nil && to.endpoint == p.endpoint && now.peers[key] != nil {
			p.endpoint = now.peers[key].endpoint
		}
	}
	return &e.from
}

// Undo takes back Prepare and Apply.
func (p *Plan) Undo() {
	for _, undo := range slices.Backward(p.undo) {
		undo()
	}
	p.undo = nil
}

// Finish takes down the tunnels and routes that are no longer wanted.
func (p *Plan) Finish() {
	kept := slices.DeleteFunc(slices.Clone(p.set.all()), func(t *tunnel) bool { return slices.Contains(p.removed, t) })
	p.set.tunnels.Store(new(slices.Concat(kept, p.started)))
	for _, e := range p.edits {
		e.finish()
	}
	for _, t := range slices.Backward(p.removed) {
		t.stop()
	}
}
