package steering

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"pgregory.net/rapid"

	"weir/internal/netlab/labtest"
	"weir/internal/stats"
)

const knownIndex = 0x12345678

// classifier is a node with a relay on port 53 of one address of each family,
// and a tunnel on port 51820 of all.
func classifier(t testing.TB) *Kernel {
	k := load(t, Config{})
	// Not Attach: fuzzing processes share a namespace, and a device takes one program.
	var err error
	k.watcher, err = startWatcher(k.objects, nil, k.config.Log)
	labtest.Must(t, err)
	k.watcher.follow(nil)
	listen(t, k, "203.0.113.1:53", 0)
	listen(t, k, "[2001:db8:f::1]:53", 0)
	listen(t, k, "0.0.0.0:51820", 1)
	listen(t, k, "[::]:51820", 1)
	k.SetIndex(knownIndex, 1)
	return k
}

// classify runs a frame through h, and names the counter that it raised.
func classify(t testing.TB, k *Kernel, h hook, in []byte, segment int) string {
	t.Helper()
	counters := func() map[string]uint64 {
		s := snapshot(t, k)
		c := s.Drops.Named()
		c["relay"], c["tunnel"], c["fragment"], c["other"] = s.Seen.Relay, s.Seen.Tunnel, s.Seen.Fragment, s.Seen.Other
		return c
	}
	before := counters()
	got, out := h.run(in, segment)
	raised := ""
	for name, n := range counters() {
		if n != before[name] {
			raised += name
		}
	}
	want := map[bool]action{true: dropped, false: passed}[slices.Contains([]string{"malformed", "truncated", "unknown_index", "blocked", "denied"}, raised)]
	if got != want || !bytes.Equal(in, out) {
		t.Errorf("%s and counted as %q: %x became %x", got, raised, in, out)
	}
	return raised
}

func TestClassification(t *testing.T) {
	k := classifier(t)
	for _, h := range []hook{loadHook(t, k, "weir_xdp"), loadHook(t, k, "weir_tc", "classifying")} {
		for _, a := range [][4]string{
			{"198.51.100.7:4000", "203.0.113.1", "127.0.0.1", "192.0.2.200"},
			{"[2001:db8::7]:4000", "2001:db8:f::1", "::1", "2001:db8::200"},
		} {
			at := func(i int, port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(a[i]), port) }
			relay, tunnel, transit := at(1, 53), at(2, 51820), at(3, 51820)
			setLength := func(n byte) func(b []byte, udp int) []byte {
				return func(b []byte, udp int) []byte { b[udp+5] = n; return b }
			}
			for name, c := range map[string]struct {
				frame
				damage func(b []byte, udp int) []byte
				want   string
			}{
				"empty":               {frame{to: relay}, nil, "relay"},
				"VLAN":                {frame{to: relay, vlans: 1}, nil, "relay"},
				"QinQ and options":    {frame{to: relay, vlans: 2, options: true}, nil, "relay"},
				"three tags":          {frame{to: relay, vlans: 3}, nil, "other"},
				"another port":        {frame{to: at(1, 54)}, setLength(7), "other"},
				"UDP length 7":        {frame{to: relay}, setLength(7), "malformed"},
				"UDP longer than IP":  {frame{to: relay}, setLength(9), "truncated"},
				"UDP shorter than IP": {frame{to: relay, payload: make([]byte, 30)}, setLength(9), "relay"},
				"cut short":           {frame{to: relay, payload: make([]byte, 30)}, func(b []byte, _ int) []byte { return b[:len(b)-1] }, "truncated"},
				"cut in the header":   {frame{to: relay}, func(b []byte, udp int) []byte { return b[:udp+4] }, "other"},
				"initiation":          {frame{to: tunnel, payload: wireGuard(1, 5, 148)}, nil, "tunnel"},
				"long initiation":     {frame{to: tunnel, payload: wireGuard(1, 5, 149)}, nil, "malformed"},
				"unknown response":    {frame{to: tunnel, payload: wireGuard(2, 5, 92)}, nil, "tunnel"},
				"cookie":              {frame{to: tunnel, payload: wireGuard(3, 5, 64)}, nil, "tunnel"},
				"data":                {frame{to: tunnel, payload: wireGuard(4, knownIndex, 1451), options: true}, nil, "tunnel"},
				"short data":          {frame{to: tunnel, payload: wireGuard(4, knownIndex, 31)}, nil, "malformed"},
				"reserved bytes":      {frame{to: tunnel, payload: wireGuard(0x104, knownIndex, 32)}, nil, "malformed"},
				"unknown index":       {frame{to: tunnel, payload: wireGuard(4, 5, 32), vlans: 1}, nil, "unknown_index"},
				"fragment":            {frame{to: tunnel, payload: wireGuard(4, 5, 32), fragment: true}, nil, "fragment"},
				"in transit":          {frame{to: transit, payload: wireGuard(4, 5, 32)}, nil, "other"},
				"fragment in transit": {frame{to: transit, fragment: true}, nil, "other"},
			} {
				c.from = addrPort(a[0])
				in := c.bytes()
				if c.damage != nil {
					in = c.damage(in, c.udpAt())
				}
				if got := classify(t, k, h, in, 0); got != c.want {
					t.Errorf("%v, %s, %s: counted as %q, want %q", h, a[1], name, got, c.want)
				}
			}
		}
	}
}

func TestTrainsAreNotJudgedByTheirFirstDatagram(t *testing.T) {
	k := classifier(t)
	f := frame{from: addrPort("198.51.100.7:4000"), to: addrPort("127.0.0.1:51820")}
	f.payload = append(wireGuard(4, 5, 32), wireGuard(4, knownIndex, 32)...)
	generic := loadHook(t, k, "weir_xdp", "generic_xdp")
	if got := classify(t, k, generic, f.bytes(), 0); got != "tunnel" {
		t.Errorf("generic XDP: %s", got)
	}
	if got := classify(t, k, loadHook(t, k, "weir_tc", "classifying"), f.bytes(), 32); got != "tunnel" {
		t.Errorf("TC: %s", got)
	}
	f.payload = f.payload[:63]
	if got := classify(t, k, generic, f.bytes(), 0); got != "unknown_index" {
		t.Errorf("generic XDP, too short to hide a message: %s", got)
	}
}

func TestWildcardFollowsTheHostsAddresses(t *testing.T) {
	k := classifier(t)
	h := loadHook(t, k, "weir_xdp")
	in := frame{from: addrPort("198.51.100.7:4000"), to: addrPort("192.0.2.99:51820")}.bytes()
	lo, err := netlink.LinkByName("lo")
	labtest.Must(t, err)
	address, _ := netlink.ParseAddr("192.0.2.99/32")
	labtest.Must(t, netlink.AddrAdd(lo, address))
	labtest.Eventually(t, "the new address is ours", func() bool { return classify(t, k, h, in, 0) == "malformed" })
	labtest.Must(t, netlink.AddrDel(lo, address))
	labtest.Eventually(t, "the old address is not ours", func() bool { return classify(t, k, h, in, 0) == "other" })
}

// untouched fails unless in is counted once, comes out as it went in, and is
// dropped only if it names one of our ports.
func untouched(t testing.TB, k *Kernel, h hook, in []byte) {
	switch classify(t, k, h, in, 0) {
	case "other", "fragment":
	case "relay", "tunnel", "malformed", "truncated", "unknown_index":
		if !bytes.Contains(in, []byte{0, 53}) && !bytes.Contains(in, []byte{0xca, 0x6c}) {
			t.Errorf("%x was taken for ours", in)
		}
	default:
		t.Errorf("%x was not counted once", in)
	}
}

func seedFrames() [][]byte {
	return [][]byte{
		frame{from: addrPort("198.51.100.7:4000"), to: addrPort("203.0.113.1:53"), options: true}.bytes(),
		frame{from: addrPort("[2001:db8::7]:4000"), to: addrPort("[::1]:51820"), payload: wireGuard(4, knownIndex, 32), vlans: 2, options: true}.bytes(),
	}
}

func TestDamagedFrames(t *testing.T) {
	k := classifier(t)
	h := loadHook(t, k, "weir_xdp")
	rapid.Check(t, func(r *rapid.T) {
		in := rapid.SampledFrom(seedFrames()).Draw(r, "frame")
		in = bytes.Clone(in[:rapid.IntRange(14, len(in)).Draw(r, "size")])
		for range rapid.IntRange(0, 3).Draw(r, "changes") {
			in[rapid.IntRange(0, len(in)-1).Draw(r, "at")] = rapid.Byte().Draw(r, "byte")
		}
		untouched(t, k, h, in)
	})
}

func FuzzClassify(f *testing.F) {
	k := classifier(f)
	h := loadHook(f, k, "weir_xdp")
	for _, seed := range seedFrames() {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, in []byte) {
		if len(in) >= 14 && len(in) <= 3000 {
			untouched(t, k, h, in)
		}
	})
}

func TestLoopbackFallsBackToGenericXDP(t *testing.T) {
	k := load(t, Config{})
	labtest.Must(t, k.Attach("lo"))
	sockets := listen(t, k, "127.0.0.1:53", 0)
	labtest.Must(t, sendFrom(addrPort("127.0.0.2:4000"), addrPort("127.0.0.1:53"), nil))
	if reader(sockets) < 0 {
		t.Error("nothing arrived")
	}
	if s := snapshot(t, k); s.Interfaces[0].XDP != "generic" || len(s.Fallbacks) != 1 || s.Seen != (stats.Seen{Relay: 1}) {
		t.Errorf("got %+v", s)
	}
}
