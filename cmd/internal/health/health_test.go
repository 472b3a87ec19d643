package health

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"weir/cmd/internal/probe"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func TestRiseAndFall(t *testing.T) {
	for results, want := range map[string]string{
		"+--+--+": "uuuuuuu",
		"+---+-+": "uuudddd",
		"-++---+": "dduuudd",
	} {
		var s State
		got := ""
		for _, result := range results {
			s = s.after(map[rune]error{'-': errors.New("lost")}[result], time.Now(), 2, 3)
			got += string(s.Status[0])
		}
		if got != want || s.Failure != "lost" {
			t.Errorf("%s: got %s and failure %q, want %s", results, got, s.Failure, want)
		}
	}
}

func listen(t *testing.T) (*net.UDPConn, probe.Target) {
	conn, err := labtest.Here(t).ListenUDP(netip.MustParseAddrPort("127.0.0.2:0"))
	labtest.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn, probe.Target{Address: conn.LocalAddr().(*net.UDPAddr).AddrPort()}
}

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	labtest.Must(t, err)
	return len(open)
}

// The dead never give their sockets back here, and the living are still probed.
func TestThousandsOfDeadServers(t *testing.T) {
	const sockets = 16
	_, silent := listen(t)
	server, alive := listen(t)
	var answered atomic.Int32
	go func() {
		for {
			_, from, err := server.ReadFromUDPAddrPort(make([]byte, 8))
			if err != nil {
				return
			}
			answered.Add(1)
			_, _ = server.WriteToUDPAddrPort([]byte("here"), from)
		}
	}()
	before := descriptors(t)
	m := newMonitor(sockets, slog.New(slog.DiscardHandler))
	p := spec.Probe{Kind: spec.ProbeUDP, Send: "?", Interval: 10 * time.Millisecond, Timeout: time.Hour, Rise: 2, Fall: 3}
	for range 4096 {
		m.Watch(p, silent, State{Status: Down}, func() { t.Error("a dead server changed") })
	}
	var changes atomic.Int32
	w := m.Watch(p, alive, State{}, func() { changes.Add(1) })
	labtest.Eventually(t, "20 probes", func() bool { return answered.Load() >= 20 })
	if used := descriptors(t) - before; used > sockets+1 || w.State().Status != Up || changes.Load() != 1 {
		t.Errorf("%d descriptors, %d changes, and the state %+v", used, changes.Load(), w.State())
	}
	if m.Close(); descriptors(t) != before {
		t.Errorf("%d descriptors are left", descriptors(t)-before)
	}
}
