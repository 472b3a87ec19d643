package pool

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"weir/cmd/internal/health"
	"weir/cmd/internal/state"
	"weir/datapath"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// recorder is a Datapath that keeps what it was given last.
type recorder struct {
	sync.Mutex
	services []datapath.Service
	refusal  error
}

func (r *recorder) Apply(services []datapath.Service) error {
	r.Lock()
	defer r.Unlock()
	if r.refusal == nil {
		r.services = services
	}
	return r.refusal
}

func (*recorder) Stats() stats.Node { return stats.Node{} }

func (r *recorder) first() spec.Service {
	r.Lock()
	defer r.Unlock()
	return r.services[0].Service
}

func serviceOf(addresses ...string) []spec.Service {
	s := spec.Service{Name: "a"}
	for _, a := range addresses {
		s.Backends = append(s.Backends, spec.Backend{Address: netip.MustParseAddrPort(a), Weight: 1})
	}
	return []spec.Service{s}
}

func start(t *testing.T, dir string, services []spec.Service, from Memory) (*Set, *recorder) {
	t.Helper()
	saved, err := state.Open(dir)
	labtest.Must(t, err)
	log, r := slog.New(slog.DiscardHandler), &recorder{}
	monitor := health.NewMonitor(log)
	t.Cleanup(monitor.Close)
	s, err := Start(t.Context(), services, Options{Datapath: r, Monitor: monitor, Saved: saved, Log: log, From: from})
	labtest.Must(t, err)
	t.Cleanup(s.Close)
	s.Follow()
	return s, r
}

// The fixture is a promise: it never changes, and every release reads it.
func TestVersion1IsRead(t *testing.T) {
	dir := t.TempDir()
	labtest.Must(t, os.CopyFS(dir, os.DirFS("testdata/version1")))
	s, r := start(t, dir, serviceOf("192.0.2.1:53", "192.0.2.2:53", "192.0.2.3:53"), Memory{})
	got := r.first()
	if b := got.Backends; !b[0].Closed || b[0].Evict != 0 || b[1].Evict == 0 || !b[2].Open() || fmt.Sprint(got.Pins) != "[{2001:db8::/32 192.0.2.3:53}]" {
		t.Errorf("got %+v and pins %v", b, got.Pins)
	}
	_, err := s.Enable(Ref{"gone", "ns.example:53"})
	if got := fmt.Sprint(s.Drained()); err != nil || got != "[a/192.0.2.1:53 a/192.0.2.2:53]" {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := s.Drain(Ref{"a", "192.0.2.3:53"}, nil); err != nil || len(r.first().Pins) > 0 {
		t.Errorf("a drained backend keeps its pins %v, %v", r.first().Pins, err)
	}
}

func TestDeadlineStartsTheEviction(t *testing.T) {
	s, r := start(t, t.TempDir(), serviceOf("192.0.2.1:53"), Memory{})
	ref := Ref{"a", "192.0.2.1:53"}
	first, err := s.Drain(ref, new(time.Hour))
	labtest.Must(t, err)
	if again, err := s.Drain(ref, nil); err != nil || again != first || r.first().Backends[0].Evict != 0 {
		t.Errorf("a repeat turned %+v into %+v, %v", first, again, err)
	}
	_, err = s.Drain(ref, new(200*time.Millisecond))
	labtest.Must(t, err)
	labtest.Eventually(t, "the eviction", func() bool { return r.first().Backends[0].Evict > 0 })
}

func TestHealthOutlastsReloadsAndTheSet(t *testing.T) {
	server, err := net.Listen("tcp", "127.0.0.2:80")
	labtest.Must(t, err)
	defer server.Close()
	probed := func(addresses ...string) []spec.Service {
		s := serviceOf(addresses...)
		s[0].Health = spec.Probe{Kind: spec.ProbeTCP, Interval: time.Hour, Timeout: time.Minute, Rise: 9, Fall: 9}
		return s
	}
	both := probed("127.0.0.2:80", "127.0.0.3:80")
	s, r := start(t, t.TempDir(), both, Memory{})
	for h, changed := s.Health(); !h["a"].Probed; h, changed = s.Health() {
		<-changed
	}
	_ = server.Close() // from here on, only memory says that it is up
	check := func(s *Set, r *recorder) {
		t.Helper()
		h, _ := s.Health()
		if b := r.first().Backends; h["a"] != (Health{Backends: 2, Healthy: 1, Probed: true}) || !b[0].Open() || !b[1].Down {
			t.Errorf("got %+v of %+v", h, b)
		}
	}
	check(s, r)

	plan, err := s.Plan(t.Context(), probed("127.0.0.4:80"))
	labtest.Must(t, err)
	r.refusal = errors.New("no")
	if plan.Apply() == nil {
		t.Error("the refusal is lost")
	}
	check(s, r)
	r.refusal = nil
	labtest.Must(t, plan.Apply())
	plan.Undo()
	check(s, r)

	var memory Memory
	raw, err := json.Marshal(s.Memory())
	labtest.Must(t, errors.Join(err, json.Unmarshal(raw, &memory)))
	check(start(t, t.TempDir(), both, memory))
}

func addresses(list ...string) (all []netip.Addr) {
	for _, a := range list {
		all = append(all, netip.MustParseAddr(a))
	}
	return all
}

func TestFailedLookupsKeepTheAnswer(t *testing.T) {
	last := Answer{Addresses: addresses("192.0.2.1", "2001:db8::1")}
	absent, lost := reply{err: &net.DNSError{IsNotFound: true}}, reply{err: &net.DNSError{IsTimeout: true}}
	two := reply{addresses: addresses("192.0.2.3", "::ffff:192.0.2.2", "192.0.2.3")}
	for _, c := range []struct {
		v4, v6 reply
		want   string
		failed bool
	}{
		{two, absent, "[192.0.2.2 192.0.2.3]", false},
		{two, lost, "[192.0.2.2 192.0.2.3 2001:db8::1]", true},
		{absent, absent, "[192.0.2.1 2001:db8::1]", true},
		{absent, lost, "[192.0.2.1 2001:db8::1]", true},
		{reply{addresses: addresses("0.0.0.0", "224.0.0.1")}, absent, "[192.0.2.1 2001:db8::1]", true},
	} {
		if got := last.after(c.v4, c.v6, time.Now()); fmt.Sprint(got.Addresses) != c.want || (got.Failure != "") != c.failed {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestExpandSkipsWhatCannotServe(t *testing.T) {
	s := serviceOf("192.0.2.2:53")[0]
	s.Listen, s.UpstreamAddresses = []netip.AddrPort{netip.MustParseAddrPort("0.0.0.0:53")}, addresses("192.0.2.1")
	port := netip.AddrPortFrom(netip.Addr{}, 53)
	s.Backends = slices.Insert(s.Backends, 0, spec.Backend{Host: "x", Address: port, Weight: 7}, spec.Backend{Host: "y", Address: port})
	answer := Answer{Addresses: addresses("192.0.2.1", "192.0.2.2", "192.0.2.3", "2001:db8::1"), Local: addresses("192.0.2.1")}
	got, unresolved := expand(s, map[string]Answer{"x": answer}, listenersOf([]spec.Service{s}))
	want := []spec.Backend{{Host: "x", Address: netip.MustParseAddrPort("192.0.2.3:53"), Weight: 7}, s.Backends[2]}
	if !slices.Equal(got, want) || !slices.Equal(unresolved, s.Backends[1:2]) {
		t.Errorf("got %+v, and unresolved %+v", got, unresolved)
	}
}
