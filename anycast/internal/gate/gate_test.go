package gate

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"weir/internal/spec"
)

func rules() *spec.Prefix {
	return &spec.Prefix{MinBackends: 1, HoldDown: 10 * time.Second, MaxHoldDown: time.Minute}
}

func backends(healthy, unknown int) Evidence {
	return Evidence{Services: []Service{{"dns", healthy, unknown}}}
}

func TestVerdicts(t *testing.T) {
	two := func(a, b int) []Service { return []Service{{"a", a, 0}, {"b", b, 0}} }
	failing := []Fact{{Down, "it is down"}}
	for name, c := range map[string]struct {
		rules    spec.Prefix
		evidence Evidence
		want     Verdict
		reason   string
	}{
		"all up":           {spec.Prefix{MinBackends: 1}, Evidence{Services: two(1, 3)}, Up, "healthy"},
		"all, one down":    {spec.Prefix{MinBackends: 1}, Evidence{Services: two(1, 0)}, Down, "service b has no healthy backend"},
		"any, one down":    {spec.Prefix{MinBackends: 1, RequireAny: true}, Evidence{Services: two(1, 0)}, Up, "service b has no healthy backend"},
		"any, both down":   {spec.Prefix{MinBackends: 1, RequireAny: true}, Evidence{Services: two(0, 0)}, Down, ""},
		"any, by a tunnel": {spec.Prefix{MinBackends: 1, RequireAny: true}, Evidence{Services: two(0, 0), Tunnels: []Fact{{Verdict: Up}}}, Up, ""},
		"any, but a check": {spec.Prefix{MinBackends: 1, RequireAny: true}, Evidence{Services: two(1, 1), Required: failing}, Down, "it is down"},
		"checks alone":     {spec.Prefix{RequireAny: true}, Evidence{}, Up, "healthy"},
		"a tunnel down":    {spec.Prefix{MinBackends: 1}, Evidence{Services: two(1, 1), Tunnels: failing}, Down, "it is down"},
		"too few":          {spec.Prefix{MinBackends: 2}, backends(1, 0), Down, "service dns has 1 of the 2 healthy backends it needs"},
		"perhaps enough":   {spec.Prefix{MinBackends: 2}, backends(1, 1), Unknown, "service dns awaits its probes"},
		"stay, none":       {spec.Prefix{MinBackends: 2, StayAnnounced: true}, backends(0, 0), Up, ""},
		"stay, too few":    {spec.Prefix{MinBackends: 2, StayAnnounced: true}, backends(1, 0), Down, ""},
	} {
		if got, reason := c.evidence.judge(&c.rules, true); got != c.want || c.reason != "" && reason != c.reason {
			t.Errorf("%s: got %d, %q; want %d, %q", name, got, reason, c.want, c.reason)
		}
	}
}

func TestLifeOfAPrefix(t *testing.T) {
	up, down, unknown := backends(1, 0), backends(0, 0), backends(0, 1)
	var g Gate
	p := rules()
	for _, s := range []struct {
		second int
		sees   Evidence
		want   State
	}{
		{0, unknown, Starting}, {1, down, Starting}, {2, up, Open}, {3, unknown, Open},
		{4, down, Withdrawn}, {5, up, Held}, {14, up, Held}, {15, up, Open}, // 10 s
		{16, down, Withdrawn}, {17, up, Held}, {30, down, Withdrawn}, {31, up, Held}, {50, up, Held}, {51, up, Open}, // 20 s, unbroken
		{52, down, Withdrawn}, {53, up, Held}, {92, up, Held}, {93, unknown, Held}, {94, up, Open}, // 40 s
		{95, down, Withdrawn}, {96, up, Held}, {155, up, Held}, {156, up, Open}, // the limit
		{216, down, Withdrawn}, {217, up, Held}, {227, up, Open}, // forgiven
	} {
		if g.Step(time.Unix(int64(s.second), 0), p, s.sees); g.State != s.want {
			t.Fatalf("at %d s the gate is %s (%s), want %s", s.second, g.State, g.Reason, s.want)
		}
	}
	if g.Withdrawals != 5 {
		t.Errorf("counted %d withdrawals, want 5", g.Withdrawals)
	}
}

func TestStayAnnouncedDoesNotStart(t *testing.T) {
	var g Gate
	p := rules()
	p.StayAnnounced = true
	for i, want := range []State{Starting, Open, Open} {
		if g.Step(time.Unix(int64(i), 0), p, backends(i%2, 0)); g.State != want {
			t.Fatalf("step %d: %s, want %s", i, g.State, want)
		}
	}
}

func TestNeverOpenTooSoon(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var g Gate
		var failed time.Time // last, since it first opened
		p, now := rules(), time.Unix(0, 0)
		for range 200 {
			now = now.Add(time.Duration(rapid.IntRange(0, 20).Draw(t, "seconds")) * time.Second)
			healthy := min(rapid.IntRange(0, 5).Draw(t, "healthy"), 1)
			if g.Step(now, p, backends(healthy, 0)); healthy == 0 && g.State != Starting {
				failed = now
			}
			if g.State == Open && (healthy == 0 || now.Sub(failed) < p.HoldDown) {
				t.Fatalf("open %v after a failure", now.Sub(failed))
			}
			if g.State == Held && now.Sub(g.Since) >= p.MaxHoldDown {
				t.Fatalf("held for %v", now.Sub(g.Since))
			}
		}
	})
}

func TestDrainWaitsForTrafficToGo(t *testing.T) {
	d := Drain{Phase: Enabled}
	d.Begin(time.Unix(0, 0), true)
	for _, s := range []struct {
		second, packets int
		want            Phase
	}{{0, 100, Tagged}, {4, 100, Tagged}, {5, 100, Leaving}, {7, 100, Leaving}, {8, 110, Leaving}, {10, 110, Leaving}, {11, 110, Drained}, {12, 120, Drained}} {
		now := time.Unix(int64(s.second), 0)
		d.Begin(now, true) // changes nothing
		if d.Step(now, uint64(s.packets), 5*time.Second, 3*time.Second); d.Phase != s.want {
			t.Fatalf("at %d s the drain is %s, want %s", s.second, d.Phase, s.want)
		}
		if s.second == 8 && d.Rate != 10 {
			t.Errorf("the rate is %v, want 10", d.Rate)
		}
	}
}
