package config

import (
	"errors"
	"path/filepath"
	"slices"

	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

// Tunnel is a [[tunnel]] table and the wg-quick file that it names.
type Tunnel struct {
	Name     string // of the interface
	RunHooks bool
	File     *wgconf.File
}

func (d *decoder) tunnels(list *value, c *claims) (tunnels []Tunnel) {
	peers := 0
	for _, v := range d.list(list, 0, spec.MaxTunnels) {
		f := d.table(v, tunnelSection)
		source := f["config"]
		t, ok := d.tunnel(source)
		t.RunHooks = d.bool(f["run_hooks"], false)
		if !ok {
			continue
		}
		if slices.ContainsFunc(tunnels, func(other Tunnel) bool { return other.Name == t.Name }) {
			d.failf(source, "there is already a tunnel named %s", t.Name)
			continue
		}
		if port := t.File.ListenPort; port != 0 {
			d.claimListeners(&value{key: "ListenPort", at: t.File.At(t.File.ListenPortLine)}, d.host.wildcards(port), c)
		}
		if peers += t.File.Peers; peers > spec.MaxPeers {
			d.failf(source, "a node may have at most %d peers", spec.MaxPeers)
		}
		tunnels = append(tunnels, t)
	}
	return tunnels
}

func (d *decoder) tunnel(source *value) (t Tunnel, ok bool) {
	path, ok := d.string(source, "the path of a wg-quick file")
	if !ok {
		return t, false
	}
	if source.at.Flag == "" && !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(source.at.File), path)
	}
	var err error
	if t.File, err = d.host.readTunnel(path); err == nil {
		t.Name, err = wgconf.InterfaceName(path)
	}
	if problems, ok := errors.AsType[text.Problems](err); ok {
		d.errs = append(d.errs, problems...)
	} else if err != nil && source.at.Flag != "" {
		d.errs.Addf(text.Place{File: path}, "%v", withoutPath(err))
	} else if err != nil {
		d.failf(source, "%s: %v", path, withoutPath(err))
	}
	return t, err == nil
}

// Warnings lists the lines of the tunnel's file that are not acted on.
func (t *Tunnel) Warnings() text.Problems {
	warnings := slices.Clone(t.File.Warnings)
	if !t.RunHooks {
		for _, h := range t.File.Hooks {
			warnings.Addf(t.File.At(h.Line), "%s is not run; hooks need run_hooks = true or --run-hooks", h.Stage)
		}
	}
	warnings.Sort()
	return warnings
}
