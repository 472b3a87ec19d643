package uapi

import (
	"flag"
	"fmt"
	"iter"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"weir/internal/spec"
	"weir/internal/stats"
)

func init() { _ = flag.Set("rapid.seed", "1") }

// recorder is a Device that only takes note.
type recorder struct {
	state   stats.Tunnel
	peers   []stats.Peer
	changes []spec.TunnelChange
	refusal error
}

func (r *recorder) State() stats.Tunnel         { return r.state }
func (r *recorder) Peers() iter.Seq[stats.Peer] { return slices.Values(r.peers) }

func (r *recorder) Change(c spec.TunnelChange) error {
	r.changes = append(r.changes, c)
	return r.refusal
}

func (r *recorder) ask(request string) string {
	var answer strings.Builder
	converse(strings.NewReader(request), &answer, r, slog.New(slog.DiscardHandler))
	return answer.String()
}

var (
	zeros   = strings.Repeat("0", 64)
	setOne  = "set=1\npublic_key=" + zeros + "\n"
	answers = map[string]string{
		"":                                      "",
		"get=1\n\nget=1\n\n":                    "errno=0\n\nerrno=0\n\n",
		"get=1\nmore\n":                         "errno=71\n\n",
		"get=2\n\nget=1\n\n":                    "errno=-71\n\n",
		"set=1\nreplace_peers=true\n":           "errno=-71\n\n",
		"set=1\nfwmark\n\n":                     "errno=-71\n\n",
		"set=1\n" + strings.Repeat("x", 1<<17):  "errno=-71\n\n",
		"set=1\nlisten_port=65536\n\nget=1\n\n": "errno=-22\n\nerrno=0\n\n",
		"set=1\nreplace_peers=false\n\n":        "errno=-22\n\n",
		"set=1\nallowed_ip=10.0.0.0/8\n\n":      "errno=-22\n\n",
		"set=1\nprivate_key=00\nfwmark=1\n\n":   "errno=-22\n\n",
		setOne + "listen_port=1\n\n":            "errno=-22\n\n",
		setOne + "endpoint=a.example:1\n\n":     "errno=-22\n\n",
		setOne + "protocol_version=2\n\n":       "errno=-22\n\n",
	}
)

func TestBadRequestsChangeNothing(t *testing.T) {
	for request, want := range answers {
		var r recorder
		if got := r.ask(request); got != want || len(r.changes) > 0 {
			t.Errorf("%.80q: got %q and %d changes, want %q", request, got, len(r.changes), want)
		}
	}
}

func TestSet(t *testing.T) {
	r := recorder{refusal: fmt.Errorf("bind: %w", unix.EADDRINUSE)}
	got := r.ask("set=1\nreplace_peers=true\npublic_key=" + zeros + "\nupdate_only=true\nallowed_ip=10.9.0.0/16\nreplace_allowed_ips=true\n" +
		"allowed_ip=10.0.0.5/24\nallowed_ip=-fd00::/8\npublic_key=" + zeros + "\nremove=true\n\n")
	want := spec.TunnelChange{ReplacePeers: true, Peers: []spec.PeerChange{
		{UpdateOnly: true, ReplaceAllowedIPs: true, AllowedIPs: []spec.AllowedIP{
			{Prefix: netip.MustParsePrefix("10.0.0.0/24")}, {Prefix: netip.MustParsePrefix("fd00::/8"), Remove: true},
		}},
		{Remove: true},
	}}
	if got != "errno=-98\n\n" || !reflect.DeepEqual(r.changes, []spec.TunnelChange{want}) {
		t.Errorf("got %q and %+v", got, r.changes)
	}
}

// The settings in an answer to get make a request that sets them.
func TestGetFeedsSet(t *testing.T) {
	keys := rapid.Custom(func(t *rapid.T) spec.Key { return spec.Key(rapid.SliceOfN(rapid.ByteMin(1), 32, 32).Draw(t, "key")) })
	addrs := rapid.Custom(func(t *rapid.T) netip.Addr {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		a, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
		return a.Unmap()
	})
	rapid.Check(t, func(t *rapid.T) {
		r := recorder{state: stats.Tunnel{PrivateKey: keys.Draw(t, "private"), ListenPort: rapid.Uint16Min(1).Draw(t, "port"), FwMark: rapid.Uint32Min(1).Draw(t, "mark")}}
		want := spec.TunnelChange{PrivateKey: &r.state.PrivateKey, ListenPort: &r.state.ListenPort, FwMark: &r.state.FwMark}
		for _, a := range rapid.SliceOfN(addrs, 0, 5).Draw(t, "peers") {
			prefix, _ := a.Prefix(rapid.IntRange(0, a.BitLen()).Draw(t, "bits"))
			p := stats.Peer{
				PublicKey: keys.Draw(t, "public"), PresharedKey: keys.Draw(t, "preshared"), Endpoint: netip.AddrPortFrom(a, 1),
				Keepalive: rapid.Uint16().Draw(t, "keepalive"), AllowedIPs: []netip.Prefix{prefix}, LastHandshake: time.Unix(1, 0),
			}
			r.peers = append(r.peers, p)
			want.Peers = append(want.Peers, spec.PeerChange{
				PublicKey: p.PublicKey, PresharedKey: &p.PresharedKey, Endpoint: p.Endpoint, Keepalive: &p.Keepalive,
				AllowedIPs: []spec.AllowedIP{{Prefix: prefix}},
			})
		}
		counters := "last_handshake_time_sec=1\nlast_handshake_time_nsec=1\ntx_bytes=0\nrx_bytes=0\n"
		settings := strings.NewReplacer(counters, "", "errno=0\n", "").Replace(r.ask("get=1\n\n"))
		if got := r.ask("set=1\n" + settings); got != "errno=0\n\n" || !reflect.DeepEqual(r.changes[0], want) {
			t.Fatalf("got %q and %+v, for:\n%s", got, r.changes, settings)
		}
	})
}

func FuzzConverse(f *testing.F) {
	f.Add(setOne + "endpoint=[::1]:1\nallowed_ip=10.0.0.0/8\npersistent_keepalive_interval=1\n\n")
	for request := range answers {
		f.Add(request[:min(len(request), 500)])
	}
	f.Fuzz(func(t *testing.T, request string) {
		var r recorder
		if answer := r.ask(request); strings.Count(answer, "errno=0\n\n") < len(r.changes) {
			t.Fatalf("%d changes, but the answer is %q", len(r.changes), answer)
		}
		for _, c := range r.changes {
			for _, p := range c.Peers {
				if slices.ContainsFunc(p.AllowedIPs, func(a spec.AllowedIP) bool { return !a.Prefix.IsValid() }) {
					t.Fatalf("passed on %v", p.AllowedIPs)
				}
			}
		}
	})
}
