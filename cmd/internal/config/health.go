package config

import (
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

const noProbe spec.ProbeKind = "none"

const maxProbeData = 1400 // bytes

var (
	defaultProbes = map[spec.Protocol]spec.ProbeKind{spec.DNS: spec.ProbeDNS, spec.STUN: spec.ProbeSTUN, spec.QUIC: spec.ProbeQUIC}

	commonProbeKeys = []string{"probe", "interval", "timeout", "rise", "fall", "port", "proxy_protocol"}
	probeKeys       = map[spec.ProbeKind][]string{
		spec.ProbeDNS:       {"name", "type"},
		spec.ProbeUDP:       {"send", "send_hex", "expect", "expect_hex"},
		spec.ProbeHTTP:      {"path", "host", "status"},
		spec.ProbeWireGuard: {"public_key", "private_key_file", "preshared_key_file"},
	}
	healthSection = section{name: "health", keys: slices.Concat(commonProbeKeys,
		probeKeys[spec.ProbeDNS], probeKeys[spec.ProbeUDP], probeKeys[spec.ProbeHTTP], probeKeys[spec.ProbeWireGuard])}

	dnsTypes = map[string]uint16{"a": 1, "ns": 2, "soa": 6, "ptr": 12, "mx": 15, "txt": 16, "aaaa": 28, "srv": 33}
)

// pool reads a service's keys about health and names. The rest of s is set.
func (d *decoder) pool(f map[string]*value, s *spec.Service) {
	s.FailOpen = choice(d, f["when_all_down"], "try", "drop") == "try"
	s.ResolveInterval = d.duration(f["resolve_interval"], 30*time.Second, time.Second, 24*time.Hour)
	s.Health = d.health(f["health"], s)
}

func (d *decoder) health(v *value, s *spec.Service) spec.Probe {
	before := len(d.errs)
	f := map[string]*value{"probe": v} // health = "tcp" is short for a table
	if v != nil && v.kind != unstable.String {
		f = d.table(v, healthSection)
	}
	kind := defaultProbes[s.Protocol]
	if f["probe"] != nil {
		kind = choice(d, f["probe"], noProbe, spec.ProbeDNS, spec.ProbeSTUN, spec.ProbeQUIC, spec.ProbeWireGuard, spec.ProbeUDP, spec.ProbeTCP, spec.ProbeHTTP)
	} else if v != nil && kind == "" && len(d.errs) == before {
		d.failf(v, "protocol %q has no default probe, so the table needs the key \"probe\"", s.Protocol)
	}
	if kind == "" || kind == noProbe {
		return spec.Probe{}
	}
	for _, key := range slices.Sorted(maps.Keys(f)) {
		if slices.Contains(healthSection.keys, key) && !slices.Contains(commonProbeKeys, key) && !slices.Contains(probeKeys[kind], key) {
			d.failf(f[key], "probe %q has no use for it", kind)
		}
	}
	p := d.probe(f, kind)
	p.Proxy = d.bool(f["proxy_protocol"], s.Proxy != spec.ProxyOff && kind != spec.ProbeTCP && kind != spec.ProbeHTTP)
	switch {
	case len(d.errs) > before:
	case kind == spec.ProbeUDP && p.Send == "":
		d.failf(v, `probe "udp" needs something to send, in "send" or "send_hex"`)
	case kind == spec.ProbeWireGuard && (p.PublicKey == spec.Key{} || p.PrivateKey == spec.Key{}):
		d.failf(v, `probe "wireguard" needs the backends' "public_key", and the "private_key_file" of a peer that they know`)
	}
	return p
}

// probe reads the settings of a probe from the fields of a table.
func (d *decoder) probe(f map[string]*value, kind spec.ProbeKind) spec.Probe {
	p := spec.Probe{
		Kind:     kind,
		Interval: d.duration(f["interval"], time.Second, 100*time.Millisecond, time.Hour),
		Rise:     d.int(f["rise"], 2, 1, 100),
		Fall:     d.int(f["fall"], 3, 1, 100),
		Port:     uint16(d.int(f["port"], 0, 1, 65535)),
	}
	p.Timeout = d.duration(f["timeout"], time.Second, 10*time.Millisecond, time.Minute)
	switch kind {
	case spec.ProbeDNS:
		p.Name, _ = parsed(d, f["name"], "a domain name", parseQuestion)
		if p.Type = dnsTypes[choice(d, f["type"], "a", "aaaa", "ns", "soa", "txt", "mx", "srv", "ptr")]; f["type"] == nil && strings.Trim(p.Name, ".") == "" {
			p.Type = dnsTypes["ns"]
		}
	case spec.ProbeUDP:
		p.Send, p.Expect = d.probeData(f["send"], f["send_hex"]), d.probeData(f["expect"], f["expect_hex"])
	case spec.ProbeHTTP:
		p.Path, _ = parsed(d, f["path"], "a path", matching(httpPath, `must start with "/" and have only printable ASCII, without spaces`))
		p.Host, _ = parsed(d, f["host"], "a host name", matching(httpHost, "is not a host name"))
		p.Status = d.int(f["status"], 0, 200, 599)
	case spec.ProbeWireGuard:
		p.PublicKey, _ = parsed(d, f["public_key"], "a public key", parsePublicKey)
		p.PrivateKey, p.PresharedKey = d.keyFile(f["private_key_file"]), d.keyFile(f["preshared_key_file"])
	default:
	}
	return p
}

var (
	httpPath   = regexp.MustCompile(`^/[!-~]{0,1000}$`)
	httpHost   = regexp.MustCompile(`^[!-~]{1,260}$`)
	domainName = regexp.MustCompile(`^(?i:[a-z0-9_-]{1,63}\.)*(?i:[a-z0-9_-]{0,62}[a-z_-][0-9]*)\.?$`)
)

func matching(pattern *regexp.Regexp, complaint string) func(string) (string, error) {
	return func(s string) (string, error) {
		if !pattern.MatchString(s) {
			return "", errors.New(complaint)
		}
		return s, nil
	}
}

// isDomainName wants more than digits in the last label, so that a mistyped
// IPv4 address does not pass for a name.
func isDomainName(s string) bool {
	bare := strings.TrimSuffix(s, ".")
	return len(bare) <= 253 && len(bare)-strings.LastIndexByte(bare, '.') <= 64 && domainName.MatchString(s)
}

func parseQuestion(s string) (string, error) {
	if s != "." && !isDomainName(s) {
		return "", errors.New("is not a domain name in ASCII")
	}
	return s, nil
}

// parseBackendEntry reads an address or a name, and a port.
func parseBackendEntry(s string) (spec.Backend, error) {
	if host, port, err := splitHostPort(s); err == nil && isDomainName(host) {
		return spec.Backend{Host: strings.ToLower(host), Address: netip.AddrPortFrom(netip.Addr{}, port)}, nil
	} else if err == nil && !strings.Contains(host, ":") && strings.Trim(host, "0123456789./") != "" {
		return spec.Backend{}, errors.New("has neither an IP address nor a host name in ASCII")
	}
	a, err := parseBackend(s)
	return spec.Backend{Address: a}, err
}

// probeData reads bytes that are given as text or in hexadecimal.
func (d *decoder) probeData(plain, inHex *value) string {
	data, _ := d.string(plain, "a string")
	given := plain
	if inHex != nil && plain != nil {
		d.failf(inHex, "give either this or %q", plain.key)
	} else if inHex != nil {
		given = inHex
		data, _ = parsed(d, inHex, "hexadecimal digits", func(s string) (string, error) {
			b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
			if err != nil {
				return "", errors.New("is not pairs of hexadecimal digits")
			}
			return string(b), nil
		})
	}
	if len(data) > maxProbeData {
		d.failf(given, "%d bytes, but the limit is %d", len(data), maxProbeData)
	}
	return data
}

func parsePublicKey(s string) (spec.Key, error) {
	key, err := wgconf.ParseKey(s)
	if err != nil {
		return key, fmt.Errorf("is no key: %w", err)
	}
	return key, nil
}

// keyFile reads a file as `wg genkey` writes it.
func (d *decoder) keyFile(v *value) (key spec.Key) {
	path, ok := d.string(v, "the path of a key file")
	if !ok {
		return key
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(v.at.File), path)
	}
	raw, err := d.host.readFile(path, 1<<20)
	var content string
	if err == nil {
		content, _, err = text.Decode(raw)
	}
	if err == nil {
		key, err = wgconf.ParseKey(strings.TrimSpace(content))
	}
	if err != nil {
		d.failf(v, "%s: %v", text.Quote(v.text), withoutPath(err)) // Quote hides a key given in place of its file
	}
	return key
}
