package top

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
)

// panel is a table. All have the same columns, so that they line up.
type panel struct {
	title   string
	headers [3]string
	rows    []row
}

type row struct {
	name    string
	note    string
	cells   [3]string
	size    float64 // orders the rows, and is the length of the bar
	history []float64
	alarm   bool
}

const panelCount = 5

func (h *history) panels() [panelCount]panel {
	all := [...]panel{h.workers(), h.services(), h.backendPanel(), h.talkerPanel(), h.drops()}
	for _, p := range all[1:] {
		// What is wrong comes first, since few rows may fit.
		rank := map[bool]int{true: 1}
		slices.SortStableFunc(p.rows, func(a, b row) int {
			return cmp.Or(cmp.Compare(rank[b.alarm], rank[a.alarm]), cmp.Compare(b.size, a.size))
		})
	}
	return all
}

func (h *history) trafficRow(name string, count int) row {
	packets := h.of("packets", name)
	return row{
		name: name, size: packets.now(), history: packets.rates,
		cells: [3]string{short(float64(count)), short(packets.now()), short(8 * h.of("bytes", name).now())},
	}
}

var trafficHeaders = [3]string{"FLOWS", "PKT/S", "BIT/S"}

func (h *history) workers() panel {
	p := panel{title: "WORKERS, by load", headers: [3]string{"CLIENTS", "PKT/S", "BIT/S"}}
	for _, w := range h.Workers {
		r := h.trafficRow(workerName(w), w.Flows+w.Peers)
		r.size, r.note = w.LoadPerSecond, fmt.Sprintf("%s%.0f%% CPU", table.If(w.Drained, "drained, "), 100*h.of("cpu", r.name).now())
		p.rows = append(p.rows, r)
	}
	return p
}

func (h *history) services() panel {
	p := panel{title: "SERVICES", headers: trafficHeaders}
	for _, s := range h.Services {
		r := h.trafficRow(s.Name, s.Flows)
		r.note, r.alarm = fmt.Sprintf("%d/%d healthy", s.HealthyBackends, s.Backends), s.HealthyBackends == 0
		p.rows = append(p.rows, r)
	}
	return p
}

func (h *history) backendPanel() panel {
	p := panel{title: "BACKENDS", headers: trafficHeaders}
	for _, b := range h.backends {
		r := h.trafficRow(backendName(b), b.Flows)
		if r.alarm = b.Health == "down"; r.alarm {
			r.note = b.Health
		} else if b.State != "active" {
			r.note = b.State
		}
		p.rows = append(p.rows, r)
	}
	return p
}

func (h *history) talkerPanel() panel {
	p := panel{title: "TALKERS", headers: [3]string{"WORKER", "PKT/S", "BIT/S"}}
	if t := h.talkers; t.Sampled < t.Total {
		p.title += fmt.Sprintf(", of %s sampled", short(float64(t.Sampled)))
	}
	for _, t := range h.talkers.Talkers {
		p.rows = append(p.rows, row{
			name: talkerName(t), note: cmp.Or(t.Service, t.Tunnel), size: t.PacketsPerSecond,
			cells: [3]string{carrier(t), short(t.PacketsPerSecond), short(8 * t.BytesPerSecond)},
		})
	}
	return p
}

func carrier(t api.Talker) string {
	if t.Offloaded {
		return "kernel"
	}
	return strconv.Itoa(t.Worker)
}

func (h *history) drops() panel {
	p := panel{title: "DROPS", headers: [3]string{"TOTAL", "PKT/S"}}
	for _, reason := range slices.Sorted(maps.Keys(h.Drops)) {
		s := h.of("drops", reason)
		p.rows = append(p.rows, row{name: reason, cells: [3]string{short(s.total), short(s.now())}, size: s.now(), history: s.rates, alarm: s.now() > 0})
	}
	return p
}

// short writes n in at most five characters: 987, 12.3k, 456M.
func short(n float64) string {
	units := []string{"", "k", "M", "G", "T", "P", "E"}
	for ; n >= 999.5 && len(units) > 1; units = units[1:] {
		n /= 1000
	}
	if units[0] == "" || n >= 99.95 {
		return fmt.Sprintf("%.0f%s", n, units[0])
	}
	return fmt.Sprintf("%.1f%s", n, units[0])
}

// bar is part of whole, to an eighth of a cell.
func bar(part, whole float64, width int) string {
	eighths := 0
	if whole > 0 {
		eighths = int(8 * float64(width) * min(1, part/whole))
	}
	return strings.Repeat("█", eighths/8) + [...]string{"", "▏", "▎", "▍", "▌", "▋", "▊", "▉"}[eighths%8]
}

// sparkline draws the last values against their own peak.
func sparkline(values []float64, width int) string {
	values = values[max(0, len(values)-width):]
	levels, line := []rune("▁▂▃▄▅▆▇█"), []rune(strings.Repeat(" ", width-len(values)))
	for _, v := range values {
		line = append(line, levels[int(7*v/max(slices.Max(values), 1))])
	}
	return string(line)
}
