package api

import (
	"errors"
	"iter"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"weir/cmd/internal/unixsock"
	"weir/internal/stats"
)

// endless is a Node whose flows never end, so only a stream can list them.
type endless struct{ Node }

func (endless) Flows(stats.FlowFilter) (iter.Seq[Flow], error) {
	return func(yield func(Flow) bool) {
		for f := (Flow{}); yield(f); {
			f.Bucket++
		}
	}, nil
}

func serve(t *testing.T) (Client, func()) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("longer-than-a-sockaddr", 6))
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(dir, "control.sock")
	l, err := unixsock.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	stop := Serve(l, endless{}, slog.New(slog.DiscardHandler))
	t.Cleanup(stop)
	return Client{Sockets: []string{path + ".none", path}}, stop
}

func TestListStreamsAndReportsABreak(t *testing.T) {
	c, stop := serve(t)
	n := 0
	for f, err := range List[Flow](t.Context(), c, "flows", nil) {
		if err != nil && n > 10_000 {
			return
		} else if err != nil || f.Bucket != n {
			t.Fatalf("flow %d: got %+v, %v", n, f, err)
		}
		if n++; n == 10_001 {
			stop()
		}
	}
	t.Error("a list that broke off ended like a whole one")
}

func TestBadRequests(t *testing.T) {
	c, _ := serve(t)
	for _, r := range []struct {
		route, body string
		want        int
	}{
		{"nothing", "{}", http.StatusNotFound},
		{"workers/x/drain", "", http.StatusBadRequest},
		{"buckets/1/move", "{}", http.StatusBadRequest},
		{"buckets/1/move", `{"worker": 1, "pinned": true}`, http.StatusBadRequest},
		{"flows/kill", "{}", http.StatusBadRequest},
		{"flows/kill", `{"client": "x"}`, http.StatusBadRequest},
		{"flows/pin", `{"client": "::1"}`, http.StatusBadRequest},
		{"peers/add", strings.Repeat(" ", maxBody) + "{}", http.StatusBadRequest},
	} {
		_, err := call[Moved](t.Context(), c, http.MethodPost, r.route, []byte(r.body))
		if failure, ok := errors.AsType[*Error](err); !ok || failure.Status != r.want {
			t.Errorf("%s %.40q: got %v, want status %d", r.route, r.body, err, r.want)
		}
	}
}

func TestFilter(t *testing.T) {
	for client, want := range map[string]struct {
		prefix string
		port   uint16
	}{
		"192.0.2.7": {"192.0.2.7/32", 0}, "192.0.2.7:53": {"192.0.2.7/32", 53}, "192.0.2.7/24": {"192.0.2.0/24", 0},
		"::1": {"::1/128", 0}, "[fe80::1%a]:53": {"fe80::1/128", 53}, "::ffff:192.0.2.0/120": {"192.0.2.0/24", 0},
	} {
		got, err := FlowSelector{Client: client}.Filter()
		if err != nil || got.Client != netip.MustParsePrefix(want.prefix) || got.Port != want.port {
			t.Errorf("%s: got %+v, %v", client, got, err)
		}
	}
}
