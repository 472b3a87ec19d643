package daemon

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/internal/spec"
)

func (d *daemon) planAnycast(_ context.Context, cfg *config.Config) (step, error) {
	a := d.anycast
	switch {
	case a == nil && cfg.Anycast == nil:
		return step{}, nil
	case a == nil || cfg.Anycast == nil:
		return step{}, errors.New("adding or removing [anycast] needs a restart")
	}
	next := *cfg.Anycast
	return step{
		changes: anycastChanges(&a.config, &next),
		apply:   func() error { return a.Prepare(next) },
		undo:    a.Abort,
		finish: func() {
			a.config = next
			a.evidence.watch(next.Prefixes)
			a.Commit()
		},
	}, a.Accepts(next)
}

func anycastChanges(old, next *spec.Anycast) []api.Change {
	changes := slices.Concat(
		listChanges("prefix", old.Prefixes, next.Prefixes, func(p spec.Prefix) string { return p.Prefix.String() }, prefixChange),
		listChanges("neighbor", old.Speaker.Neighbors, next.Speaker.Neighbors, func(n spec.Neighbor) string { return n.Address.String() }, neighborChange),
	)
	if keys := differing(map[string]bool{
		"drain_delay": old.DrainDelay == next.DrainDelay, "drain_quiet": old.DrainQuiet == next.DrainQuiet, "stop_timeout": old.StopTimeout == next.StopTimeout,
	}); keys != "" {
		changes = append(changes, api.Change{Action: api.Edit, Kind: "table", Name: "anycast", Detail: keys})
	}
	return changes
}

func listChanges[T any](kind string, old, next []T, name func(T) string, detail func(old, next T) string) (changes []api.Change) {
	find := func(list []T, item T) int {
		return slices.IndexFunc(list, func(other T) bool { return name(other) == name(item) })
	}
	for _, item := range next {
		if i := find(old, item); i < 0 {
			changes = append(changes, api.Change{Action: api.Add, Kind: kind, Name: name(item)})
		} else if what := detail(old[i], item); what != "" {
			changes = append(changes, api.Change{Action: api.Edit, Kind: kind, Name: name(item), Detail: what})
		}
	}
	for _, item := range old {
		if find(next, item) < 0 {
			changes = append(changes, api.Change{Action: api.Remove, Kind: kind, Name: name(item)})
		}
	}
	return changes
}

func prefixChange(a, b spec.Prefix) string {
	return differing(map[string]bool{
		"addresses": slices.Equal(a.Addresses, b.Addresses), "services": slices.Equal(a.Services, b.Services),
		"tunnels": slices.Equal(a.Tunnels, b.Tunnels), "checks": slices.Equal(a.Checks, b.Checks),
		"require": a.RequireAny == b.RequireAny, "min_backends": a.MinBackends == b.MinBackends, "stay_announced": a.StayAnnounced == b.StayAnnounced,
		"hold_down": a.HoldDown == b.HoldDown, "max_hold_down": a.MaxHoldDown == b.MaxHoldDown,
		"communities": slices.Equal(a.Communities, b.Communities), "large_communities": slices.Equal(a.LargeCommunities, b.LargeCommunities),
		"med": reflect.DeepEqual(a.MED, b.MED), "local_pref": a.LocalPref == b.LocalPref, "prepend": a.Prepend == b.Prepend,
	})
}

func neighborChange(a, b spec.Neighbor) string {
	if a == b {
		return ""
	}
	return differing(map[string]bool{
		"asn": a.ASN == b.ASN, "port": a.Port == b.Port, "local_address": a.LocalAddress == b.LocalAddress, "password": a.Password == b.Password,
		"passive": a.Passive == b.Passive, "multihop": a.Hops == b.Hops, "ttl_security": a.TTLSecurity == b.TTLSecurity,
		"hold_time": a.HoldTime == b.HoldTime, "bfd": a.BFDInterval == b.BFDInterval && a.BFDMultiplier == b.BFDMultiplier,
	}) + "; its session restarts"
}

// differing lists the keys that are not the same.
func differing(same map[string]bool) string {
	return strings.Join(slices.DeleteFunc(slices.Sorted(maps.Keys(same)), func(key string) bool { return same[key] }), ", ")
}
