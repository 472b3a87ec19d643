package steering

import (
	"net/netip"
	"testing"
	"time"

	"weir/internal/drop"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func prefixList(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// filtered is a classifier, its two hooks, and a function that gives its relay a filter.
func filtered(t *testing.T) (*Kernel, []hook, func(spec.Filter)) {
	k := classifier(t)
	listen := []netip.AddrPort{netip.MustParseAddrPort("203.0.113.1:53"), netip.MustParseAddrPort("[2001:db8:f::1]:53")}
	return k, []hook{loadHook(t, k, "weir_xdp"), loadHook(t, k, "weir_tc", "classifying")}, func(f spec.Filter) {
		labtest.Must(t, k.SetFilters([]spec.Service{{Name: "dns", Listen: listen, Filter: f}}))
	}
}

func fromClient(client string, port uint16) []byte {
	from, to := netip.MustParseAddr(client), "2001:db8:f::1"
	if from.Is4() {
		to = "203.0.113.1"
	}
	return frame{from: netip.AddrPortFrom(from, 4000), to: netip.AddrPortFrom(netip.MustParseAddr(to), port), payload: make([]byte, 100)}.bytes()
}

func TestPrefixesAndBlocks(t *testing.T) {
	k, hooks, setFilter := filtered(t)
	expect := func(want map[string]string) {
		t.Helper()
		for _, h := range hooks {
			for client, counter := range want {
				if got := classify(t, k, h, fromClient(client, 53), 0); got != counter {
					t.Errorf("%s: %s counts as %q, want %q", h, client, got, counter)
				}
			}
		}
	}
	setFilter(spec.Filter{Allow: prefixList("10.0.0.0/8", "10.1.1.1/32", "2001:db8::/32"), Deny: prefixList("10.1.0.0/16", "2001:db8:bad::/48")})
	labtest.Must(t, k.SetBlocks(prefixList("10.2.0.0/16", "2001:db8:b::/48")))
	expect(map[string]string{
		"10.0.0.1": "relay", "10.1.0.1": "denied", "10.1.1.1": "relay", "11.0.0.1": "denied", "10.2.0.1": "blocked",
		"2001:db8::1": "relay", "2001:db8:bad::1": "denied", "2001:db9::1": "denied", "2001:db8:b::1": "blocked",
	})
	toTunnel := frame{from: netip.MustParseAddrPort("10.2.0.1:1"), to: netip.MustParseAddrPort("127.0.0.1:51820")}
	if tunnel, other := classify(t, k, hooks[0], toTunnel.bytes(), 0), classify(t, k, hooks[0], fromClient("10.2.0.1", 22), 0); tunnel != "blocked" || other != "other" {
		t.Errorf("a blocked source counts as %q at a tunnel, and as %q at a port that is not ours", tunnel, other)
	}

	setFilter(spec.Filter{Deny: prefixList("::/0")})
	labtest.Must(t, k.SetBlocks(prefixList("10.3.0.0/16")))
	expect(map[string]string{"10.1.0.1": "relay", "10.2.0.1": "relay", "10.3.0.1": "blocked", "2001:db8::1": "denied"})

	setFilter(spec.Filter{})
	labtest.Must(t, k.SetBlocks(nil))
	expect(map[string]string{"10.3.0.1": "relay", "2001:db8::1": "relay"})
	if key, err := k.objects.maps["rules"].NextKeyBytes(nil); key != nil || err != nil {
		t.Errorf("the rule %x is left (%v)", key, err)
	}
}

func TestRateLimit(t *testing.T) {
	k, hooks, setFilter := filtered(t)
	const burst = 600 // so that a slow run earns only a few more
	setFilter(spec.Filter{Limit: spec.RateLimit{Packets: 1, Burst: burst * time.Second, Bits4: 24, Bits6: 64}, Exempt: prefixList("10.0.0.99/32")})
	passes := func(h hook, client string, segment int) (n int) {
		for in := fromClient(client, 53); n < 2*burst; n++ {
			if got, _ := h.run(in, segment); got != passed {
				break
			}
		}
		return n
	}
	for _, c := range []struct {
		hook          int
		client        string
		segment, want int
	}{
		{0, "10.0.0.1", 0, burst}, {1, "10.0.0.2", 0, 0}, {0, "10.0.0.99", 0, 2 * burst}, {1, "10.0.1.1", 10, burst / 10},
		{1, "2001:db8::1", 0, burst}, {0, "2001:db8::2", 0, 0}, {0, "2001:db8:0:1::1", 0, burst},
	} {
		if got := passes(hooks[c.hook], c.client, c.segment); got < c.want || got > c.want+20 {
			t.Errorf("%d frames from %s passed, want %d", got, c.client, c.want)
		}
	}
	if got := snapshot(t, k).Drops[drop.RateLimited]; got != 5+10 {
		t.Errorf("%d datagrams are counted, want five and a train of ten", got)
	}
}
