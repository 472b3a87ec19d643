package tunnel

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

// edit brings a running tunnel in line with its file.
type edit struct {
	t         *tunnel
	config    config.Tunnel
	path      string
	before    stats.Tunnel
	from, to  roster
	peers     []spec.PeerChange
	endpoints map[spec.Key]filedEndpoint

	newRoutes, oldRoutes []netip.Prefix
}

func (t *tunnel) planEdit(ctx context.Context, c config.Tunnel) (_ *edit, err error) {
	f, was := c.File, &t.settings
	sorted := func(p []netip.Prefix) []netip.Prefix {
		return slices.SortedFunc(slices.Values(p), netip.Prefix.Compare)
	}
	if fixed := join(table.If(!slices.Equal(sorted(f.Addresses), sorted(was.Addresses)), "Address"), table.If(f.MTU != was.MTU, "MTU"),
		table.If(f.Table != was.Table, "Table"), table.If(f.FwMark != was.FwMark, "FwMark")); fixed != "" {
		return nil, fmt.Errorf("%s: a change of %s needs a restart", f.Path, fixed)
	}
	e := &edit{t: t, config: c, before: t.State(), from: t.live(), endpoints: filedEndpoints(f)}
	if e.path, err = filepath.Abs(f.Path); err != nil {
		return nil, err
	}
	own := e.before.PublicKey
	if e.newKey() {
		own = f.PublicKey()
	}
	e.to = fold(f.Changes, own)
	if err := e.chooseEndpoints(ctx); err != nil {
		return nil, err
	}
	e.peers = e.from.changesTo(&e.to)
	e.newRoutes, e.oldRoutes = t.routesFor(&e.to)
	return e, nil
}

// newKey and newPort compare with the file as it was, not with the tunnel: a
// hook may have set the key, and a port of 0 stands for any.
func (e *edit) newKey() bool { return e.config.File.PrivateKey != e.t.settings.PrivateKey }

func (e *edit) newPort() bool {
	port := e.config.File.ListenPort
	return port != e.t.settings.ListenPort && port != 0 && port != e.before.ListenPort
}

// chooseEndpoints leaves a running peer where it has roamed to, unless its
// Endpoint line has changed.
func (e *edit) chooseEndpoints(ctx context.Context) error {
	keeps := func(key spec.Key) bool { return e.from.peers[key] != nil && e.endpoints[key] == e.t.endpoints[key] }
	for key, p := range e.to.peers {
		if from := e.from.peers[key]; from != nil {
			p.endpoint = from.endpoint
		}
		if !keeps(key) {
			p.endpoint = cmp.Or(e.endpoints[key].address, p.endpoint)
		}
	}
	names := slices.DeleteFunc(slices.Clone(e.config.File.Hostnames), func(h wgconf.Hostname) bool {
		return keeps(h.PublicKey) || e.to.peers[h.PublicKey] == nil
	})
	resolved, failed := resolveAll(ctx, names)
	if len(failed) > 0 {
		return fmt.Errorf("%v: resolve Endpoint: %w", e.config.File.At(failed[0].Line), failed[0].err)
	}
	for _, c := range resolved {
		e.to.peers[c.PublicKey].endpoint = c.Endpoint
	}
	return nil
}

func (e *edit) hooks() []wgconf.Hook {
	if !e.config.RunHooks {
		return nil
	}
	return e.config.File.Hooks
}

func (e *edit) changes() (changes []api.Change) {
	t, f := e.t, e.config.File
	sameHooks := slices.EqualFunc(t.hooks, e.hooks(), func(a, b wgconf.Hook) bool { return a.Stage == b.Stage && a.Command == b.Command })
	if detail := join(
		table.If(e.path != t.path, "config"), table.If(e.newKey(), "PrivateKey"), table.If(e.newPort(), "ListenPort"), table.If(!sameHooks, "hooks"),
		table.If(len(e.newRoutes) > 0, text.Count(len(e.newRoutes), "route")+" added"),
		table.If(len(e.oldRoutes) > 0, text.Count(len(e.oldRoutes), "route")+" removed"),
	); detail != "" {
		changes = append(changes, api.Change{Action: api.Edit, Kind: "tunnel", Name: t.name, Detail: detail})
	}
	t.namesMu.RLock()
	defer t.namesMu.RUnlock()
	note := func(action string, key spec.Key, detail string) {
		name := cmp.Or(f.Names[key], t.names[key], wgconf.FormatKey(key))
		changes = append(changes, api.Change{Action: action, Kind: "peer", Name: t.name + "/" + name, Detail: detail})
	}
	edited := map[spec.Key]string{}
	for i := range e.peers {
		switch c := &e.peers[i]; {
		case c.Remove:
			note(api.Remove, c.PublicKey, "")
		case e.from.peers[c.PublicKey] == nil:
			note(api.Add, c.PublicKey, "")
		default:
			edited[c.PublicKey] = changedKeys(c)
		}
	}
	for _, key := range e.to.order {
		if renamed := e.from.peers[key] != nil && f.Names[key] != t.names[key]; renamed || edited[key] != "" {
			note(api.Edit, key, join(edited[key], table.If(renamed, "name")))
		}
	}
	return changes
}

func (e *edit) change(c spec.TunnelChange) error { return e.t.datapath.ChangeTunnel(e.t.name, c) }

func (e *edit) addRoutes() error {
	e.t.linkMu.Lock()
	defer e.t.linkMu.Unlock()
	return e.t.link.AddRoutes(e.newRoutes)
}

func (e *edit) removeRoutes(prefixes []netip.Prefix) {
	e.t.linkMu.Lock()
	defer e.t.linkMu.Unlock()
	e.t.report(e.t.link.RemoveRoutes(prefixes))
}

func (e *edit) setPort(port uint16) error {
	if !e.newPort() {
		return nil
	}
	return e.change(spec.TunnelChange{ListenPort: &port})
}

func (e *edit) setPeers(key spec.Key, peers []spec.PeerChange) error {
	c := spec.TunnelChange{Peers: peers}
	if e.newKey() {
		c.PrivateKey = &key
	} else if len(peers) == 0 {
		return nil
	}
	return e.change(c)
}

func (e *edit) finish() {
	t := e.t
	e.removeRoutes(e.oldRoutes)
	t.settings, t.endpoints, t.hooks = e.config.File.Interface, e.endpoints, e.hooks()
	t.namesMu.Lock()
	defer t.namesMu.Unlock()
	t.names, t.path = e.config.File.Names, e.path
}

// file is the path of the tunnel's file, for those who do not hold Set.editing.
func (t *tunnel) file() string {
	t.namesMu.RLock()
	defer t.namesMu.RUnlock()
	return t.path
}
