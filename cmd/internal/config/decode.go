package config

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
)

// decoder reads values and collects every error. Its methods take nil for a
// key that is absent, and return the default for that and for a bad value.
type decoder struct {
	host Host
	errs text.Problems
}

func (d *decoder) failf(v *value, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if v.at.Flag == "" {
		message = v.key + ": " + message
	}
	d.errs.Addf(v.at, "%s", message)
}

func (d *decoder) is(v *value, kind unstable.Kind, want string) bool {
	if v == nil {
		return false
	}
	if v.kind == kind {
		return true
	}
	var got string
	switch v.kind {
	case unstable.Table:
		got = "a table"
	case unstable.Array:
		got = "a list"
	case unstable.String:
		got = "the string " + text.Quote(v.text)
	default:
		got = v.text
	}
	d.failf(v, "want %s, not %s", want, got)
	return false
}

// section describes a kind of table.
type section struct {
	name     string
	keys     []string
	required []string
}

var (
	topSection  = section{name: "the top level", keys: []string{"node", "service", "tunnel", "anycast"}}
	nodeSection = section{name: "[node]", keys: []string{
		"workers", "cpus", "interfaces", "engine", "steering", "offload", "offload_flows", "cpumap", "rebalance",
		"buckets", "max_flows", "upstream_ports", "socket_buffer", "poller_cpus", "gso", "zero_copy",
		"metrics", "pprof", "peer_metrics",
	}}
	serviceSection = section{
		name: "[[service]]",
		keys: []string{
			"name", "listen", "protocol", "backends", "idle_timeout", "upstream_addresses", "hash", "seed", "health", "when_all_down", "resolve_interval",
			"proxy_protocol", "quic_lb", "allow", "deny", "rate_limit",
		},
		required: []string{"name", "listen", "backends"},
	}
	backendSection = section{name: "a backend", keys: []string{"address", "weight", "backup", "server_id"}, required: []string{"address"}}
	tunnelSection  = section{name: "[[tunnel]]", keys: []string{"config", "run_hooks"}, required: []string{"config"}}

	sections = []section{topSection, nodeSection, serviceSection, backendSection, quicLBSection, rateLimitSection, tunnelSection, anycastSection, neighborSection}
)

// table returns the fields of v, having checked its keys.
func (d *decoder) table(v *value, s section) map[string]*value {
	if !d.is(v, unstable.Table, "a table") {
		return nil
	}
	meant := map[string]bool{}
	for _, key := range slices.Sorted(maps.Keys(v.fields)) {
		if slices.Contains(s.keys, key) {
			continue
		}
		at := v.fields[key].at
		if home := slices.IndexFunc(sections, func(o section) bool { return slices.Contains(o.keys, key) }); home >= 0 {
			d.errs.Addf(at, "key %q belongs in %s, not in %s", key, sections[home].name, s.name)
			continue
		}
		nearest := text.Nearest(key, s.keys)
		meant[nearest] = true
		d.errs.Addf(at, "unknown key %s in %s; the nearest known key is %q", text.Quote(key), s.name, nearest)
	}
	for _, key := range s.required {
		if v.fields[key] == nil && !meant[key] {
			d.errs.Addf(v.at, "%s needs the key %q", s.name, key)
		}
	}
	return v.fields
}

// list returns the items of v, or v alone if it is no list.
func (d *decoder) list(v *value, least, most int) []*value {
	switch {
	case v == nil:
		return nil
	case v.kind != unstable.Array:
		return []*value{v}
	case len(v.items) < least:
		d.failf(v, "the list is empty")
	case len(v.items) > most:
		d.failf(v, "%d entries, but the limit is %d", len(v.items), most)
		return nil
	}
	return v.items
}

func (d *decoder) string(v *value, want string) (string, bool) {
	if !d.is(v, unstable.String, want) {
		return "", false
	}
	if strings.ContainsRune(v.text, utf8.RuneError) {
		d.failf(v, "the value is not UTF-8; save the file as UTF-8")
		return "", false
	}
	return v.text, true
}

func (d *decoder) bool(v *value, fallback bool) bool {
	if !d.is(v, unstable.Bool, "true or false") {
		return fallback
	}
	return v.text == "true"
}

func (d *decoder) int(v *value, fallback, least, most int) int {
	if !d.is(v, unstable.Integer, "a whole number") {
		return fallback
	}
	n, err := strconv.ParseInt(v.text, 0, 64)
	if err != nil || n < int64(least) || n > int64(most) {
		d.failf(v, "%s is not between %d and %d", v.text, least, most)
		return fallback
	}
	return int(n)
}

// choice reads one of options, of which the first is the default.
func choice[T ~string](d *decoder, v *value, options ...T) T {
	quoted := make([]string, len(options))
	for i, o := range options {
		quoted[i] = strconv.Quote(string(o))
	}
	want := "one of " + strings.Join(quoted, ", ")
	s, ok := d.string(v, want)
	if !ok {
		return options[0]
	}
	if chosen := T(strings.ToLower(strings.TrimSpace(s))); slices.Contains(options, chosen) {
		return chosen
	}
	d.failf(v, "want %s, not %s", want, text.Quote(s))
	return options[0]
}

// parsed reads a string through parse, whose error completes a sentence that
// starts with the string.
func parsed[T any](d *decoder, v *value, want string, parse func(string) (T, error)) (result T, ok bool) {
	s, ok := d.string(v, want)
	if !ok {
		return result, false
	}
	result, err := parse(strings.TrimSpace(s))
	if err != nil {
		d.failf(v, "%s %v", text.Quote(s), err)
	}
	return result, err == nil
}

func (d *decoder) duration(v *value, fallback, least, most time.Duration) time.Duration {
	const want = `a duration such as "30s" or "5m"`
	t, ok := parsed(d, v, want, func(s string) (time.Duration, error) {
		t, err := time.ParseDuration(strings.ReplaceAll(s, " ", ""))
		if err != nil {
			return 0, fmt.Errorf("is not %s", want)
		}
		if t < least || t > most {
			return 0, fmt.Errorf("is not between %v and %v", least, most)
		}
		return t, nil
	})
	if !ok {
		return fallback
	}
	return t
}

// size reads a number of bytes, or a string with a unit.
func (d *decoder) size(v *value, fallback, least, most int) int {
	if v == nil || v.kind == unstable.Integer {
		return d.int(v, fallback, least, most)
	}
	const want = `a size such as "512KiB" or "4MiB"`
	n, ok := parsed(d, v, want, func(s string) (int, error) {
		unit := strings.TrimLeft(s, "0123456789")
		shift, known := map[string]int{"": 0, "kib": 10, "mib": 20}[strings.ToLower(strings.TrimSpace(unit))]
		n, err := strconv.ParseInt(strings.TrimSuffix(s, unit), 10, 32)
		if err != nil || !known {
			return 0, fmt.Errorf("is not %s", want)
		}
		if n <<= shift; n < int64(least) || n > int64(most) {
			return 0, fmt.Errorf("is not between %dKiB and %dMiB", least>>10, most>>20)
		}
		return int(n), nil
	})
	if !ok {
		return fallback
	}
	return n
}
