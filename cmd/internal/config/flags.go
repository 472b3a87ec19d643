package config

import (
	"strconv"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
)

// Flags is what the command line says. Empty fields say nothing.
type Flags struct {
	// These override keys of [node].
	Workers                   *int
	Engine, Steering, Offload string
	Interfaces                []string

	// These stand in for a file.
	Listen, Backends []string
	Protocol         string
	Tunnels          []string
	RunHooks         bool
}

// overlay writes the flags into the tree, so that they pass the same checks
// as a file does.
func (f Flags) overlay(root *value) {
	if node := root.descend("node", root.at); node.kind == unstable.Table {
		if f.Workers != nil {
			node.set("workers", flagValue("workers", unstable.Integer, strconv.Itoa(*f.Workers)))
		}
		node.set("engine", flagValue("engine", unstable.String, f.Engine))
		node.set("steering", flagValue("steering", unstable.String, f.Steering))
		node.set("offload", flagValue("offload", unstable.String, f.Offload))
		node.set("interfaces", flagList("interface", f.Interfaces))
	}
	if len(f.Listen) > 0 {
		service := newTable("service", text.Place{Flag: "listen"})
		service.set("name", flagValue("listen", unstable.String, "default"))
		service.set("listen", flagList("listen", f.Listen))
		service.set("backends", flagList("backend", f.Backends))
		service.set("protocol", flagValue("protocol", unstable.String, f.Protocol))
		root.set("service", service)
	}
	if tunnels := flagList("tunnel", f.Tunnels); tunnels != nil {
		for i, path := range tunnels.items {
			tunnel := newTable("tunnel", path.at)
			tunnel.set("config", path)
			tunnel.set("run_hooks", flagValue("run-hooks", unstable.Bool, strconv.FormatBool(f.RunHooks)))
			tunnels.items[i] = tunnel
		}
		root.set("tunnel", tunnels)
	}
}

func (v *value) set(key string, field *value) {
	if field != nil {
		v.fields[key] = field
	}
}

func flagValue(flag string, kind unstable.Kind, s string) *value {
	if s == "" {
		return nil
	}
	return &value{at: text.Place{Flag: flag}, kind: kind, text: s}
}

func flagList(flag string, items []string) *value {
	if len(items) == 0 {
		return nil
	}
	list := &value{at: text.Place{Flag: flag}, kind: unstable.Array}
	for _, s := range items {
		list.items = append(list.items, &value{at: list.at, kind: unstable.String, text: s})
	}
	return list
}
