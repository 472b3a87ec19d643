package config

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

func TestProbes(t *testing.T) {
	usual := func(p spec.Probe) spec.Probe {
		p.Interval, p.Timeout, p.Rise, p.Fall = time.Second, time.Second, 2, 3
		return p
	}
	for keys, want := range map[string]spec.Probe{
		`protocol = "wireguard"`:                          {},
		`protocol = "dns"`:                                usual(spec.Probe{Kind: spec.ProbeDNS, Type: 2}),
		`protocol = "stun"`:                               usual(spec.Probe{Kind: spec.ProbeSTUN}),
		`protocol = "quic"`:                               usual(spec.Probe{Kind: spec.ProbeQUIC}),
		"protocol = 'dns'\nhealth = 'none'":               {},
		"protocol = 'dns'\nhealth.name = 'a.example'":     usual(spec.Probe{Kind: spec.ProbeDNS, Name: "a.example", Type: 1}),
		`health = { probe = "dns", type = "SOA" }`:        usual(spec.Probe{Kind: spec.ProbeDNS, Type: 6}),
		`health = { probe = "tcp", port = 80 }`:           usual(spec.Probe{Kind: spec.ProbeTCP, Port: 80}),
		`health = { probe = "http", path = "/ok?a=b" }`:   usual(spec.Probe{Kind: spec.ProbeHTTP, Path: "/ok?a=b"}),
		`health = { probe = "udp", send = " a\n" }`:       usual(spec.Probe{Kind: spec.ProbeUDP, Send: " a\n"}),
		`health = { probe = "udp", send_hex = "FF 00" }`:  usual(spec.Probe{Kind: spec.ProbeUDP, Send: "\xff\x00"}),
		`health = { probe = "tcp", proxy_protocol=true }`: usual(spec.Probe{Kind: spec.ProbeTCP, Proxy: true}),
	} {
		if got := mustParse(t, minimal+keys, Flags{}, testHost).Services[0].Health; got != want {
			t.Errorf("%s:\ngot  %+v\nwant %+v", keys, got, want)
		}
	}
}

func TestHealthErrors(t *testing.T) {
	key := wgconf.FormatKey(spec.Key{7})
	for keys, want := range map[string]string{
		`health = true`:         "want a table",
		`health = "ping"`:       `want one of "none", "dns"`,
		`health = { rise = 1 }`: "has no default probe",
		`health = "udp"`:        "needs something to send",
		`health = "wireguard"`:  `needs the backends' "public_key"`,
		`health = { probe = "tcp", intervall = "1s" }`:               `the nearest known key is "interval"`,
		`health = { probe = "tcp", path = "/" }`:                     `path: probe "tcp" has no use for it`,
		`health = { probe = "http", path = "/ HTTP/1.0\r\nA: b" }`:   "without spaces",
		`health = { probe = "dns", name = "a..b" }`:                  "is not a domain name",
		`health = { probe = "udp", send_hex = "f" }`:                 "pairs of hexadecimal digits",
		`health = { probe = "udp", send = "a", send_hex = "61" }`:    `give either this or "send"`,
		"health={probe='wireguard', private_key_file='" + key + "'}": `"(hidden)": no such file`,
	} {
		_, err := parse("weir.toml", []byte(minimal+keys), Flags{}, testHost)
		if err == nil || strings.Contains(err.Error(), "\n") || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "weir.toml:5: ") {
			t.Errorf("%s: got %v, want one error with %q", keys, err, want)
		}
	}
}

func TestProbeKeyFileIsBesideTheConfiguration(t *testing.T) {
	dir, private, public := t.TempDir(), spec.Key{1}, spec.Key{2}
	if err := os.WriteFile(filepath.Join(dir, "probe.key"), []byte("\ufeff"+wgconf.FormatKey(private)+"\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	source := minimal + "health = { probe = 'wireguard', private_key_file = 'probe.key', public_key = '" + wgconf.FormatKey(public) + "' }"
	c, err := parse(filepath.Join(dir, "weir.toml"), []byte(source), Flags{}, testHost)
	if err != nil || c.Services[0].Health.PrivateKey != private || c.Services[0].Health.PublicKey != public {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestBackendNames(t *testing.T) {
	got := mustParse(t, with(`"192.0.2.2:53"`, `{ address = "NS1.example:54", backup = true }`)+`upstream_addresses = "192.0.2.1"`, Flags{}, testHost)
	want := spec.Backend{Host: "ns1.example", Address: netip.AddrPortFrom(netip.Addr{}, 54), Weight: 1, Backup: true}
	if got := got.Services[0].Backends[0]; got != want {
		t.Errorf("got %+v", got)
	}
	for _, bad := range []string{"192.0.2.256", "192.0.2", "a b", "é.example", "a." + strings.Repeat("b", 60) + "1234", strings.Repeat("a.", 130) + "a"} {
		if _, err := parseBackendEntry(bad + ":53"); err == nil {
			t.Errorf("%s passes for a name", bad)
		}
	}
}

func TestEveryHealthKeyIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../../docs/health.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range healthSection.keys {
		if !strings.Contains(string(page), "`"+key+"`") {
			t.Errorf("%s is not documented", key)
		}
	}
}

// Whatever field of Node changes, a reload can name a key for it.
func TestEveryDifferenceHasAKey(t *testing.T) {
	base := mustParse(t, minimal, Flags{}, testHost).Node
	changed := base
	var visit func(name string, v reflect.Value)
	visit = func(name string, v reflect.Value) {
		defer func() { changed = base }()
		switch {
		case v.Kind() == reflect.Struct && v.NumField() > 0 && v.Type().Field(0).IsExported():
			for field, value := range v.Fields() {
				visit(field.Name, value)
			}
			return
		case v.Kind() == reflect.Bool:
			v.SetBool(!v.Bool())
		case v.Kind() == reflect.String:
			v.SetString("other")
		case v.Kind() == reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		case v.CanInt():
			v.SetInt(v.Int() + 1)
		case v.CanUint():
			v.SetUint(v.Uint() + 1)
		default:
			return
		}
		if keys := base.Differences(&changed); len(keys) != 1 || !slices.Contains(nodeSection.keys, keys[0]) {
			t.Errorf("a change of %s is reported as %q; add it to Node.Differences", name, keys)
		}
	}
	visit("Node", reflect.ValueOf(&changed).Elem())
}
