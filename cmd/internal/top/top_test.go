package top

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"charm.land/lipgloss/v2"

	"weir/cmd/internal/api"
)

func TestVerdict(t *testing.T) {
	for _, c := range []struct {
		loads   [2]float64
		talker  float64 // on worker 1
		drained bool    // worker 0
		want    string
	}{
		{[2]float64{0, 100}, 100, false, "light"},
		{[2]float64{9000, 10000}, 10000, false, "evenly"},
		{[2]float64{1000, 10000}, 9000, false, "One huge flow: big is 90% of worker 1"},
		{[2]float64{1000, 10000}, 1000, false, "Poor spread: worker 1 has 1.8x"},
		{[2]float64{0, 10000}, 1000, true, "evenly"},
	} {
		workers := []api.Worker{{LoadPerSecond: c.loads[0], Drained: c.drained}, {ID: 1, LoadPerSecond: c.loads[1]}}
		if got, _ := verdict(workers, []api.Talker{{PublicKey: "k", Name: "big", Worker: 1, LoadPerSecond: c.talker}}); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestRatesStartAgainWithTheDaemon(t *testing.T) {
	var h history
	for _, c := range []struct {
		pid, uptime, drops int
		want               []float64
	}{{1, 10, 50, nil}, {1, 12, 70, []float64{10}}, {1, 13, 70, []float64{10, 0}}, {2, 20, 5, nil}} {
		h.add(sample{Status: api.Status{PID: c.pid, UptimeSeconds: float64(c.uptime), Drops: api.Drops{"x": uint64(c.drops)}}})
		if got := h.of("drops", "x").rates; !slices.Equal(got, c.want) {
			t.Errorf("%+v: rates %v", c, got)
		}
	}
}

func TestABigNodeFitsEveryScreen(t *testing.T) {
	m := &model{}
	for second := range uint64(70) {
		s := sample{Status: api.Status{UptimeSeconds: float64(second), Drops: api.Drops{"socket_full": second << 40}}}
		for i := range 64 {
			s.Workers = append(s.Workers, api.Worker{ID: i, Flows: 1e6, LoadPerSecond: 1e6, In: api.Traffic{Packets: second * 999_949}})
			s.backends = append(s.backends, api.Backend{Service: strings.Repeat("s", 63), Address: fmt.Sprint(i), State: "draining"})
			s.talkers.Talkers = append(s.talkers.Talkers, api.Talker{PublicKey: "k", Name: "\x1b[2J" + strings.Repeat("界", i), Tunnel: "wg0"})
		}
		m.history.add(s)
	}
	for _, size := range [][2]int{{80, 24}, {200, 60}, {40, 10}, {1, 1}} {
		for _, key := range []string{"0", "1", "pgdown", "3", "4", "pgup"} {
			m.width, m.height = size[0], size[1]-1
			m.press(key)
			view := m.View().Content
			if w, h := lipgloss.Size(view); h != size[1] || w > max(size[0], 25) || strings.Contains(view, "\x1b[2J") {
				t.Errorf("%v after %s is %dx%d:\n%s", size, key, w, h, view)
			}
		}
	}
}
