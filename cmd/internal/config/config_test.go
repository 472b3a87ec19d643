package config

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"
	"unicode/utf16"

	"pgregory.net/rapid"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

func init() { _ = flag.Set("rapid.seed", "1") }

var testHost = Host{
	CPUs: []int{0, 1, 2, 3}, UsableCPUs: []int{0, 1, 2, 3, 4, 5},
	Ports: spec.PortRange{First: 32768, Last: 60999}, Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")}, IPv6: true,
}

const minimal = "[[service]]\nname = \"a\"\nlisten = \":53\"\nbackends = [\"192.0.2.2:53\"]\n"

func mustParse(t rapid.TB, source string, flags Flags, host Host) *Config {
	t.Helper()
	c, err := parse("weir.toml", []byte(source), flags, host)
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, source)
	}
	return c
}

func TestDefaults(t *testing.T) {
	addr := netip.MustParseAddrPort
	want := &Config{
		File: "weir.toml",
		Node: Node{
			Workers: spec.Workers{
				CPUs: []int{0, 1, 2, 3}, Buckets: 1024, Engine: spec.EngineAuto,
				MaxFlows: 2_000_000, Ports: testHost.Ports, SocketBuffer: 4 << 20,
			},
			Steering: SteeringAuto, Rebalance: true, Offload: spec.OffloadAuto, OffloadFlows: 65536,
		},
		Services: []spec.Service{{
			Name: "a", Listen: []netip.AddrPort{addr("0.0.0.0:53"), addr("[::]:53")}, Protocol: spec.UDP,
			Backends: []spec.Backend{{Address: addr("192.0.2.2:53"), Weight: 1}}, IdleTimeout: 2 * time.Minute,
			FailOpen: true, ResolveInterval: 30 * time.Second,
		}},
	}
	if got := mustParse(t, minimal, Flags{}, testHost); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	for extra, wantIP := range map[string]bool{`protocol = "ipsec"`: true, "protocol = \"ipsec\"\nhash = \"flow\"": false, `hash = "ip"`: true} {
		if got := mustParse(t, minimal+extra, Flags{}, testHost).Services[0].HashIP; got != wantIP {
			t.Errorf("%s: HashIP is %v", extra, got)
		}
	}
	if got := mustParse(t, minimal, Flags{}, Host{CPUs: []int{0}}).Services[0].Listen; len(got) != 1 {
		t.Errorf("a host without IPv6 listens on %v", got)
	}
}

func TestWorkerCPUs(t *testing.T) {
	for _, c := range []struct {
		node  string
		flag  *int
		quota int
		want  []int
	}{
		{quota: 2, want: []int{0, 1}},
		{quota: 9, want: []int{0, 1, 2, 3}},
		{node: "workers = 6", quota: 2, want: []int{0, 1, 2, 3, 0, 1}},
		{node: "workers = 6", flag: new(1), want: []int{0}},
		{node: `cpus = "4-5, 1"`, quota: 1, want: []int{4, 5, 1}},
		{node: "engine = 'sqpoll'\npoller_cpus = '0-2'", quota: 4, want: []int{3}},
		{node: "engine = 'sqpoll'", want: []int{0, 1}},
		{node: "engine = 'sqpoll'", quota: 3, want: []int{0}},
		{node: "engine = 'sqpoll'", quota: 1, want: []int{0}},
		{node: "cpus = [3, 2]\nworkers = 3", want: []int{3, 2, 3}},
	} {
		host := testHost
		host.Quota = c.quota
		if got := mustParse(t, "[node]\n"+c.node+"\n"+minimal, Flags{Workers: c.flag}, host).Node.Workers.CPUs; !slices.Equal(got, c.want) {
			t.Errorf("%q with quota %d: got %v, want %v", c.node, c.quota, got, c.want)
		}
	}
}

func TestCPUQuota(t *testing.T) {
	for want, files := range map[int]map[string]string{
		0: {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/cpu.max": "max 100000\n"},
		1: {"proc/self/cgroup": "0::/outside/the/container\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"},
		2: {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "800000 100000\n", "sys/fs/cgroup/a/cpu.max": "150000 100000\n"},
		3: {
			"proc/self/cgroup":                     "3:cpuset:/\n2:cpu,cpuacct:/a\n",
			"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "300000\n", "sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000\n",
			"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
		},
	} {
		root := fstest.MapFS{}
		for name, content := range files {
			root[name] = &fstest.MapFile{Data: []byte(content)}
		}
		if got := cpuQuota(root); got != want {
			t.Errorf("%v: got %d, want %d", files, got, want)
		}
	}
}

func with(old, replacement string) string { return strings.Replace(minimal, old, replacement, 1) }
func node(keys string) string             { return "[node]\n" + keys + "\n" + minimal }

func quicLB(serverID, keys string) string {
	return with(`"192.0.2.2:53"`, "{ address = '192.0.2.2:53', server_id = '"+serverID+"' }") + "protocol = 'quic'\nquic_lb = { " + keys + " }\n"
}

var faults = []struct{ source, want string }{
	{"", "weir.toml: the file is empty"},
	{"[node]", "weir.toml: nothing to serve"},
	{"[Interface]\nListenPort = 1\n", "weir.toml: this is a wg-quick file"},
	{"\xff\xfea", "odd number of bytes"},
	{node("wokers = 2"), `:2: unknown key "wokers" in [node]; the nearest known key is "workers"`},
	{minimal + "timeout = \"1s\"", `:5: unknown key "timeout" in [[service]]; the nearest known key is "idle_timeout"`},
	{with("backends", "backend"), `:4: unknown key "backend" in [[service]]; the nearest known key is "backends"`},
	{with("[[service]]", "[[services]]"), `:1: unknown key "services" in the top level; the nearest known key is "service"`},
	{minimal + "workers = 2", `:5: key "workers" belongs in [node], not in [[service]]`},
	{with("name = \"a\"\n", ""), `:1: [[service]] needs the key "name"`},
	{minimal + "name = \"b\"", ":5: key name is already defined"},
	{with(`":53"`, "192.0.2.1:53"), "need quotes"},
	{with(`"a"`, "“a”"), "use straight quotes"},
	{with(`"a"`, `"a\u001b"`), `:2: name: "a\x1b" must be`},
	{minimal + "seed = \"\xe9\"", ":5: seed: the value is not UTF-8"},
	{with(`":53"`, "53"), `:3: listen: want an address and port such as ":53", not 53`},
	{with(`":53"`, `"2001:db8::1:53"`), ":3: listen: \"2001:db8::1:53\" is not an address and port"},
	{with(`":53"`, `":0"`), "needs a port from 1 to 65535"},
	{with(`":53"`, `"192.0.2.256:53"`), "has no valid IP address"},
	{with(`":53"`, `"[fe80::1%eth0]:53"`), "has a zone"},
	{with(`":53"`, `"224.0.0.1:53"`), "is not a unicast address"},
	{with(`":53"`, "[\n\":53\",\n\"[::]:53\"]"), ":5: listen: [::]:53 is already listened on at weir.toml:4"},
	{minimal + with(`":53"`, `":54"`), `:6: name: "a" already names the service at weir.toml:2`},
	{with(`["192.0.2.2:53"]`, "[]"), ":4: backends: the list is empty"},
	{with("192.0.2.2", "ns1..example.com"), "neither an IP address nor a host name"},
	{with("192.0.2.2", "0.0.0.0"), "needs a specific address"},
	{with("192.0.2.2", "127.0.0.1"), ":4: backends: 127.0.0.1:53 is this node's own listener at weir.toml:3"},
	{with("192.0.2.2", "192.0.2.1"), "packets would loop"},
	{with(`":53"`, `"192.0.2.2:53"`), "packets would loop"},
	{with(`:53"]`, ":53\",\n\"[::ffff:192.0.2.2]:53\"]"), ":5: backends: 192.0.2.2:53 is listed twice"},
	{with(`:53"]`, ":53\",\n{ address = \"192.0.2.3:53\", weight = 0 }]"), ":5: weight: 0 is not between 1 and 65535"},
	{with(`:53"]`, `:53"`+strings.Repeat(`, ""`, spec.MaxBackends)+"]"), "4097 entries, but the limit is 4096"},
	{minimal + `upstream_addresses = ["2001:db8::1"]`, ":5: upstream_addresses: backend 192.0.2.2:53 needs an IPv4 address"},
	{with(`":53"`, `[":500", ":4500"]`) + `protocol = "ipsec"`, ":4: backends: 192.0.2.2:53 must have one of the service's ports"},
	{minimal + "proxy_protocol = 2", `:5: proxy_protocol: want true, false, "every" or "first", not 2`},
	{minimal + `deny = "192.0.2.7/24"`, "write 192.0.2.0/24 or 192.0.2.7"},
	{minimal + `allow = []`, ":5: allow: the list is empty"},
	{minimal + `rate_limit = { burst = "2s" }`, `:5: rate_limit: needs "packets" or "flows"`},
	{minimal + `quic_lb = { server_id_length = 2, nonce_length = 4 }`, `needs protocol = "quic"`},
	{quicLB("0a01", "server_id_length = 3, nonce_length = 4"), "the server_id 0a01 needs a quic_lb with server_id_length = 2"},
	{quicLB("0a0", "server_id_length = 2, nonce_length = 4"), "is not pairs of hexadecimal digits"},
	{quicLB("0a01", "server_id_length = 2, nonce_length = 18"), "add up to more than 19"},
	{quicLB("0a01", "server_id_length = 2, nonce_length = 4, key = '00'"), ":6: key: want a string of 32 hexadecimal digits"},
	{minimal + "idle_timeout = 30", `:5: idle_timeout: want a duration such as "30s" or "5m", not 30`},
	{minimal + `idle_timeout = "1ms"`, "is not between 1s and 24h"},
	{minimal + `protocol = "tcp"`, `:5: protocol: want one of "udp", `},
	{minimal + "[[tunnel]]\nconfig = \"none.conf\"", ":6: config: none.conf: no such file"},
	{node(`workers = "2"`), `:2: workers: want a whole number, not the string "2"`},
	{node("buckets = 1000"), ":2: buckets: 1000 is not a power of two"},
	{node("buckets = 2"), "fewer than the 4 workers"},
	{node("poller_cpus = [1]"), `only engine = "sqpoll" has pollers`},
	{node(`zero_copy = "on"`), `want one of "auto", "off"`},
	{node("cpus = [6]"), "CPU 6 is offline"},
	{node(`upstream_ports = "2000-1000"`), "from low to high"},
	{node(`socket_buffer = "4MB"`), `is not a size such as`},
	{node(`offload = "xdp"`), `:2: offload: "xdp" needs interfaces`},
	{node("steering = \"hash\"\ninterfaces = \"eth0\""), ":3: interfaces: attaching needs eBPF"},
	{"a = " + strings.Repeat("[", 1<<20), "weir.toml:1:"},
}

func TestErrorsNameLineAndCause(t *testing.T) {
	for _, c := range faults {
		_, err := parse("weir.toml", []byte(c.source), Flags{}, testHost)
		if problems, _ := errors.AsType[text.Problems](err); len(problems) != 1 || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v\nwant one error with %q, for:\n%.300s", err, c.want, c.source)
		}
	}
}

func TestFlagsStandInForAFile(t *testing.T) {
	got, err := Load("", Flags{Listen: []string{":53"}, Backends: []string{"192.0.2.2:53"}}, testHost)
	if want := mustParse(t, with(`"a"`, `"default"`), Flags{}, testHost); err != nil || !reflect.DeepEqual(got.Services, want.Services) {
		t.Errorf("got %+v, %v", got, err)
	}
	_, err = Load("", Flags{Listen: []string{":53"}, Backends: []string{"x"}}, testHost)
	if err == nil || !strings.HasPrefix(err.Error(), `--backend: "x" is not`) {
		t.Errorf("got %v", err)
	}
}

func TestTunnelPortsAreListeners(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "wg0.conf"), []byte("[Interface]\nListenPort = 53\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := parse(filepath.Join(dir, "weir.toml"), []byte(minimal+"[[tunnel]]\nconfig = \"wg0.conf\""), Flags{}, testHost)
	if err == nil || !strings.Contains(err.Error(), "wg0.conf:2: ListenPort: 0.0.0.0:53 is already listened on") {
		t.Errorf("got %v", err)
	}
}

// However a service is spelled and saved, it reads the same.
func TestSpellingsAgree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := spec.Service{
			Name:        rapid.StringMatching(`[a-z][a-z0-9_.-]{0,20}`).Draw(t, "name"),
			Listen:      []netip.AddrPort{netip.AddrPortFrom(netip.MustParseAddr("2001:db8::1"), rapid.Uint16Min(1).Draw(t, "port"))},
			Protocol:    spec.QUIC,
			IdleTimeout: time.Duration(rapid.IntRange(1, 86400).Draw(t, "idle")) * time.Second,
			FailOpen:    true, ResolveInterval: 30 * time.Second,
		}
		source := fmt.Sprintf("# é\n[[service]]\nname = '%s'\n\t\"listen\"=%q # here\nprotocol = \"QUIC\"\nhealth.probe = 'none'\nidle_timeout = %q\n",
			want.Name, want.Listen[0], want.IdleTimeout)
		var inline, tables string
		for i, weight := range rapid.SliceOfN(rapid.IntRange(1, 65535), 1, 20).Draw(t, "weights") {
			b := spec.Backend{Address: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 443), Weight: weight}
			want.Backends = append(want.Backends, b)
			inline += fmt.Sprintf("  { address = %q, weight = %d }, # one\n", b.Address, weight)
			tables += fmt.Sprintf("[[service.backends]]\naddress = %q\nweight = %#x\n", b.Address, weight)
		}
		source += rapid.SampledFrom([]string{"backends = [\n" + inline + "]", tables}).Draw(t, "backends")
		source = strings.ReplaceAll(source, "\n", rapid.SampledFrom([]string{"\n", "\r\n", "\r"}).Draw(t, "newline"))
		wide := []byte("\xff\xfe")
		for _, unit := range utf16.Encode([]rune(source)) {
			wide = append(wide, byte(unit), byte(unit>>8))
		}
		source = rapid.SampledFrom([]string{source, "\ufeff" + source, string(wide), strings.Replace(source, "é", "\xe9", 1)}).Draw(t, "file")
		if got := mustParse(t, source, Flags{}, testHost).Services[0]; !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}
	})
}

func TestExamplesLoad(t *testing.T) {
	paths, _ := filepath.Glob("../../../examples/*")
	if len(paths) == 0 {
		t.Fatal("no examples")
	}
	for _, path := range paths {
		if _, err := LoadAny(path, testHost); err != nil {
			t.Error(err)
		}
	}
}

func TestEveryKeyIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range []section{nodeSection, serviceSection, tunnelSection} {
		for _, key := range s.keys {
			if !strings.Contains(string(page), "\n| `"+key+"` |") {
				t.Errorf("%s of %s is not documented", key, s.name)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(node("cpus = \"0-1\"\nsocket_buffer = \"1MiB\"")))
	for _, c := range faults {
		f.Add([]byte(c.source[:min(len(c.source), 500)]))
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		source, _, _ := text.Decode(raw)
		root, err := parseTree("weir.toml", source)
		if err == nil {
			delete(root.fields, "tunnel") // it would open whatever path the fuzzer makes up
			_, err = decode(root, Flags{}, testHost)
		}
		if problems, _ := errors.AsType[text.Problems](err); err != nil && (len(problems) == 0 || problems[0].File != "weir.toml") {
			t.Fatalf("the error has no place: %v", err)
		}
	})
}
