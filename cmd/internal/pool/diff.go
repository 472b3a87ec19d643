package pool

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// diff lists what it takes to get from old to next. It names the settings
// that differ and leaves out their values, some of which are secrets.
func diff(old, next []spec.Service, drains map[Ref]drain) (changes []api.Change) {
	index := func(services []spec.Service, name string) int {
		return slices.IndexFunc(services, func(s spec.Service) bool { return s.Name == name })
	}
	for _, s := range old {
		if index(next, s.Name) < 0 {
			changes = append(changes, api.Change{Action: api.Remove, Kind: "service", Name: s.Name})
		}
	}
	for _, s := range next {
		i := index(old, s.Name)
		if i < 0 {
			detail := text.Count(len(s.Backends), "backend") + ", listening on " + table.Join(s.Listen)
			changes = append(changes, api.Change{Action: api.Add, Kind: "service", Name: s.Name, Detail: detail})
			continue
		}
		if keys := changedKeys(old[i], s); keys != "" {
			changes = append(changes, api.Change{Action: api.Edit, Kind: "service", Name: s.Name, Detail: keys})
		}
		changes = slices.Concat(changes, diffListeners(&old[i], &s), diffBackends(&old[i], &s, drains))
	}
	return changes
}

func changedKeys(a, b spec.Service) string {
	a.Listen, a.Backends, b.Listen, b.Backends = nil, nil, nil, nil
	if reflect.DeepEqual(a, b) {
		return ""
	}
	var keys []string
	for key, same := range map[string]bool{
		"protocol":           a.Protocol == b.Protocol,
		"idle_timeout":       a.IdleTimeout == b.IdleTimeout,
		"upstream_addresses": slices.Equal(a.UpstreamAddresses, b.UpstreamAddresses),
		"hash":               a.HashIP == b.HashIP,
		"seed":               a.Seed == b.Seed,
		"health":             a.Health == b.Health,
		"when_all_down":      a.FailOpen == b.FailOpen,
		"resolve_interval":   a.ResolveInterval == b.ResolveInterval,
		"proxy_protocol":     a.Proxy == b.Proxy,
		"quic_lb":            slices.Equal(a.QUICLB, b.QUICLB),
		"allow":              slices.Equal(a.Filter.Allow, b.Filter.Allow),
		"deny":               slices.Equal(a.Filter.Deny, b.Filter.Deny),
	} {
		if !same {
			keys = append(keys, key)
		}
	}
	a.Filter.Allow, a.Filter.Deny, b.Filter.Allow, b.Filter.Deny = nil, nil, nil, nil
	if !reflect.DeepEqual(a.Filter, b.Filter) {
		keys = append(keys, "rate_limit")
	}
	slices.Sort(keys)
	return cmp.Or(strings.Join(keys, ", "), "settings")
}

func diffListeners(old, next *spec.Service) (changes []api.Change) {
	onlyIn := func(s, other *spec.Service, action string) {
		for _, a := range s.Listen {
			if !slices.Contains(other.Listen, a) {
				changes = append(changes, api.Change{Action: action, Kind: "listener", Name: s.Name + "/" + a.String()})
			}
		}
	}
	onlyIn(old, next, api.Remove)
	onlyIn(next, old, api.Add)
	return changes
}

func diffBackends(old, next *spec.Service, drains map[Ref]drain) (changes []api.Change) {
	note := func(action string, b *spec.Backend, detail string) {
		changes = append(changes, api.Change{Action: action, Kind: "backend", Name: Ref{next.Name, written(b)}.String(), Detail: detail})
	}
	left := map[string]spec.Backend{}
	for _, b := range old.Backends {
		left[written(&b)] = b
	}
	for _, b := range next.Backends {
		was, known := left[written(&b)]
		delete(left, written(&b))
		if _, drained := drains[Ref{next.Name, written(&b)}]; !known {
			note(api.Add, &b, table.If(drained, "still drained"))
		} else if was != b {
			note(api.Edit, &b, describeEdit(was, b))
		}
	}
	for _, b := range old.Backends {
		if _, gone := left[written(&b)]; gone {
			note(api.Remove, &b, "")
		}
	}
	return changes
}

func describeEdit(was, b spec.Backend) string {
	parts := slices.DeleteFunc([]string{
		table.If(was.Weight != b.Weight, fmt.Sprintf("weight %d to %d", was.Weight, b.Weight)),
		table.If(was.Backup != b.Backup, "backup"),
		table.If(was.ServerID != b.ServerID, "server_id"),
	}, func(part string) bool { return part == "" })
	return cmp.Or(strings.Join(parts, ", "), "address")
}
