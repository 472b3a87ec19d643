// Package config reads the TOML file and the flags of `weir run` into plain
// structs, with every default filled in.
package config

import (
	"errors"
	"io/fs"
	"net/netip"
	"strings"

	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

const maxFileSize = 16 << 20

// Config is everything that a node is asked to do.
type Config struct {
	File     string // empty if flags gave it all
	Node     Node
	Services []spec.Service
	Tunnels  []Tunnel
	Anycast  *spec.Anycast // nil without the table
	Limits   Limits        // that the defaults were fitted to
	Source   *Source
}

// Warnings lists the lines that are accepted but not acted on.
func (c *Config) Warnings() (all text.Problems) {
	for _, t := range c.Tunnels {
		all = append(all, t.Warnings()...)
	}
	return all
}

// Load reads the file at path, if there is one, and the tunnels' files, and
// lays flags over them. What is wrong in them comes back as text.Problems.
func Load(path string, flags Flags, host Host) (*Config, error) {
	if host.shelf == nil {
		host.shelf = &shelf{files: map[string][]byte{}}
	}
	if path == "" {
		return decode(newTable("", text.Place{}), flags, host)
	}
	raw, err := host.readFile(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	return parse(path, raw, flags, host)
}

// LoadAny is Load for a file that may be TOML or a wg-quick file.
func LoadAny(path string, host Host) (*Config, error) {
	raw, err := text.ReadFile(path, wgconf.MaxFileSize)
	if err != nil {
		return nil, err
	}
	if !wgconf.Resembles(raw) {
		return parse(path, raw, Flags{}, host)
	}
	t := Tunnel{}
	if t.File, err = wgconf.Parse(path, raw); err != nil {
		return nil, err
	}
	// The content can be checked under any name, as in `weir check wg0.conf.new`.
	if t.Name, err = wgconf.InterfaceName(path); err != nil {
		t.File.Warnings.Addf(t.File.At(0), "%v", err)
	}
	d := decoder{host: host}
	return &Config{Node: d.node(nil), Tunnels: []Tunnel{t}}, nil
}

func parse(path string, raw []byte, flags Flags, host Host) (*Config, error) {
	fail := func(message string) (*Config, error) {
		return nil, text.Problems{{Place: text.Place{File: path}, Message: message}}
	}
	if wgconf.Resembles(raw) {
		return fail("this is a wg-quick file; give it to --tunnel, or name it in a [[tunnel]] table")
	}
	if len(raw) > maxFileSize {
		return fail("the file is larger than 16 MiB")
	}
	source, _, err := text.Decode(raw)
	if err != nil {
		return fail(err.Error())
	}
	if strings.TrimSpace(source) == "" {
		return fail("the file is empty")
	}
	root, err := parseTree(path, source)
	if err != nil {
		return nil, err
	}
	return decode(root, flags, host)
}

func decode(root *value, flags Flags, host Host) (*Config, error) {
	flags.overlay(root)
	d := decoder{host: host}
	top := d.table(root, topSection)
	c := &Config{File: root.at.File, Limits: host.Limits, Source: host.source(), Node: d.node(top["node"])}
	claimed := &claims{names: map[string]text.Place{}, listeners: map[netip.AddrPort]text.Place{}}
	for _, v := range d.list(top["service"], 0, spec.MaxListeners) {
		c.Services = append(c.Services, d.service(v, claimed))
	}
	d.refuseLoops(claimed) // before the tunnels, which a service may relay to
	c.Tunnels = d.tunnels(top["tunnel"], claimed)
	if len(d.errs) == 0 && len(c.Services)+len(c.Tunnels) == 0 {
		d.errs.Addf(root.at, "nothing to serve; add a [[service]] or a [[tunnel]]")
	}
	c.Anycast = d.anycast(top["anycast"], c)
	if len(d.errs) > 0 {
		d.errs.Sort()
		return nil, d.errs
	}
	return c, nil
}

func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
