package config

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"weir/internal/spec"
)

const (
	anycastServices = `
[[service]]
name = "dns"
listen = ["203.0.113.1:53", "203.0.113.2:53"]
backends = ["192.0.2.2:53", "192.0.2.3:53"]
[[service]]
name = "web"
listen = "[::]:443"
backends = "192.0.2.2:443"
upstream_addresses = "192.0.2.1"
[anycast]
`
	onePrefix   = "prefixes = \"203.0.113.1\"\n"
	oneNeighbor = "asn = 65001\nneighbors = { address = \"198.51.100.1\", asn = 65000 }\n"
)

func TestAnycastDefaults(t *testing.T) {
	ip := netip.MustParseAddr
	want := &spec.Anycast{
		Prefixes: []spec.Prefix{{
			Path: spec.Path{Prefix: netip.MustParsePrefix("203.0.113.1/32"), LocalPref: 100}, Addresses: []netip.Addr{ip("203.0.113.1")},
			Services: []string{"dns"}, MinBackends: 1, HoldDown: 10 * time.Second, MaxHoldDown: 5 * time.Minute,
		}},
		Speaker:    spec.Speaker{ASN: 65001, Neighbors: []spec.Neighbor{{Address: ip("198.51.100.1"), Port: 179, ASN: 65000, Hops: 1, HoldTime: 9 * time.Second}}},
		DrainDelay: 5 * time.Second, DrainQuiet: 3 * time.Second, StopTimeout: 8 * time.Second,
	}
	if got := mustParse(t, anycastServices+onePrefix+oneNeighbor, Flags{}, testHost).Anycast; !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestPrefixesInheritAndOverride(t *testing.T) {
	got := mustParse(t, anycastServices+`kernel_table = 100
require = "any"
checks = { probe = "http", address = "203.0.113.1:80", path = "/up" }
prefixes = [
  { prefix = "203.0.113.0/24", min_backends = 2, addresses = "203.0.113.9" },
  { prefix = "2001:db8:f::1/128", require = "all", checks = [] },
]`, Flags{}, testHost).Anycast.Prefixes
	for i, want := range []string{"[203.0.113.1 203.0.113.2 203.0.113.9] [dns] true 2 [the http check of 203.0.113.1:80]", "[2001:db8:f::1] [web] false 1 []"} {
		if p := got[i]; fmt.Sprint(p.Addresses, p.Services, p.RequireAny, p.MinBackends, p.Checks) != want {
			t.Errorf("got %+v, want %s", p, want)
		}
	}
}

func neighborWith(keys string) string {
	return onePrefix + "asn = 65001\nneighbors = { address = \"198.51.100.1\", asn = 65000, " + keys + " }"
}

var anycastFaults = map[string]string{
	onePrefix:   `needs the keys "asn" and "neighbors", or else "kernel_table"`,
	oneNeighbor: `needs the key "prefixes"`,
	oneNeighbor + `prefixes = "203.0.113.1/24"`:          "the prefix is 203.0.113.0/24",
	oneNeighbor + `prefixes = "0.0.0.0/0"`:               "routable unicast",
	oneNeighbor + `prefixes = "203.0.113.7"`:             "no service or tunnel listens in 203.0.113.7/32",
	oneNeighbor + `prefixes = "2001:db8::/48"`:           "nothing names an address",
	oneNeighbor + `prefixes = "2001:db8::1"`:             "needs a neighbor with an IPv6 address",
	oneNeighbor + `prefixes = "192.0.0.0/2"`:             "an upstream address of service web",
	oneNeighbor + onePrefix + `min_backends = 3`:         "service dns has 2",
	oneNeighbor + onePrefix + `router_id = "::1"`:        "not an IPv4 address",
	oneNeighbor + onePrefix + `communities = "1:2:3"`:    "belongs in large_communities",
	oneNeighbor + onePrefix + `communities = "70000:1"`:  "up to 65535",
	oneNeighbor + onePrefix + `max_hold_down = "1s"`:     "not between 10s",
	oneNeighbor + onePrefix + `kernel_table = 100`:       "the routing daemon's business",
	oneNeighbor + onePrefix + `listen = [":179", ":80"]`: "one port",
	onePrefix + "kernel_table = 254":                     "the kernel's own tables",
	onePrefix + "kernel_table = 1\nmed = 1":              "the routing daemon's business",
	neighborWith("passive = true"):                       "address in listen",
	neighborWith("bfd = true, multihop = 2"):             "one hop only",
	neighborWith(`local_address = "2001:db8::1"`):        "needs an IPv4 address",
	neighborWith("password = 424242"):                    "1 to 80 bytes",
	neighborWith(`password = "424242\n"`):                "on one line",

	oneNeighbor + `prefixes = ["203.0.113.1", "203.0.113.1/32"]`:                      "listed twice",
	oneNeighbor + `prefixes = { prefix = "203.0.113.1", services = "dsn" }`:           `the nearest is "dns"`,
	oneNeighbor + `prefixes = { prefix = "203.0.113.1", addresses = "203.0.113.2" }`:  "is outside",
	oneNeighbor + onePrefix + `checks = { probe = "dns", address = "203.0.113.1:1" }`: `one of "tcp", "http"`,
}

func TestAnycastFaults(t *testing.T) {
	for source, want := range anycastFaults {
		_, err := parse("weir.toml", []byte(anycastServices+source), Flags{}, testHost)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "weir.toml:1") || strings.Contains(err.Error(), "424242") {
			t.Errorf("got %v, want a line and %q, in:\n%s", err, want, source)
		}
	}
}

func TestCommunitiesReadBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.SliceOfN(rapid.Uint32(), 3, 3).Draw(t, "numbers")
		small, err1 := parseCommunity(fmt.Sprintf("%d:%d", n[0]>>16, n[0]&0xffff))
		large, err2 := parseLargeCommunity(fmt.Sprintf("%d:%d:%d", n[0], n[1], n[2]))
		if small != n[0] || !slices.Equal(large[:], n) || err1 != nil || err2 != nil {
			t.Fatal(small, large, err1, err2)
		}
	})
}

func FuzzAnycast(f *testing.F) {
	for source := range anycastFaults {
		f.Add(source)
	}
	f.Fuzz(func(t *testing.T, source string) {
		if strings.Contains(source, "_file") || strings.Contains(source, "config") {
			t.Skip("it would open whatever path the fuzzer makes up")
		}
		c, err := parse("weir.toml", []byte(anycastServices+source), Flags{}, testHost)
		if err == nil && (len(c.Anycast.Prefixes) == 0 || (c.Anycast.Speaker.KernelTable == 0) == (len(c.Anycast.Speaker.Neighbors) == 0)) {
			t.Fatalf("accepted %+v", c.Anycast)
		}
	})
}
