package top

import (
	"fmt"
	"strings"

	"charm.land/lipgloss/v2"

	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

// The terminal's own colours, which suit its background.
var (
	plain   = lipgloss.NewStyle()
	strong  = plain.Bold(true)
	heading = plain.Reverse(true)
	faint   = plain.Faint(true)
	good    = plain.Foreground(lipgloss.Green)
	bad     = plain.Foreground(lipgloss.Red).Bold(true)
	graph   = plain.Foreground(lipgloss.Cyan)
)

// screen is the part of the history that is shown.
type screen struct {
	width, height int
	zoom          int // a panel's number, from 1; 0 for all
	scroll        int // rows of that panel that are above the top
}

const summaryLines = 3

func (s screen) draw(h *history) []string {
	packets := func(whose string) string { return short(h.of("packets", "node "+whose).now()) }
	words, trouble := verdict(h.Workers, h.talkers.Talkers)
	tone, peers := good, 0
	if trouble {
		tone = bad
	}
	for _, t := range h.Tunnels {
		peers += t.Peers
	}
	lines := []string{
		strong.Render(fit(fmt.Sprintf("weir %s  up %s  %s, %s  %s flows  %s peers%s", h.Instance, table.Seconds(h.UptimeSeconds), h.Engine, h.Steering,
			short(float64(h.Flows)), short(float64(peers)), table.If(len(h.Fallbacks) > 0, "  "+text.Count(len(h.Fallbacks), "fallback"))), s.width)),
		fit(fmt.Sprintf("packets/s: %s in, %s out, %s offloaded, %s dropped", packets("in"), packets("out"), packets("offloaded"), short(h.of("drops", "").now())), s.width),
		tone.Render(fit(words, s.width)),
	}
	panels, room := h.panels(), s.height-summaryLines
	if s.zoom > 0 {
		return append(lines, s.drawPanel(s.zoom, panels[s.zoom-1], s.scroll, room-1)...)
	}
	// Each panel in turn gets another row, until the screen is full.
	var shown [panelCount]int
	room -= panelCount
	for round := 0; round < s.height && room > 0; round++ {
		for i, p := range panels {
			if room > 0 && shown[i] < len(p.rows) {
				shown[i]++
				room--
			}
		}
	}
	for i, p := range panels {
		lines = append(lines, s.drawPanel(i+1, p, 0, shown[i])...)
	}
	return lines
}

func (s screen) drawPanel(number int, p panel, first, count int) []string {
	const cellsWidth = 21
	graphWidth := min(max(s.width-cellsWidth-39, 0)/2, 30)
	nameWidth := max(s.width-cellsWidth-2*graphWidth-2, 1)
	columns := func(name string, cells [3]string) string {
		return fmt.Sprintf("%s %7s %6s %5s ", name, cells[0], cells[1], cells[2])
	}
	first = min(first, len(p.rows))
	rows := p.rows[first:min(first+max(count, 0), len(p.rows))]
	title := fmt.Sprint(number, " ", p.title)
	if len(p.rows) == 0 {
		title += ": none"
	} else if len(rows) < len(p.rows) {
		title += fmt.Sprintf(" (%d of %d)", len(rows), len(p.rows))
	}
	lines := []string{heading.Render(fit(columns(fit(title, nameWidth), p.headers), s.width))}
	var largest float64
	for _, r := range p.rows {
		largest = max(largest, r.size)
	}
	for _, r := range rows {
		note := fit(r.note, min(lipgloss.Width(r.note), max(nameWidth-lipgloss.Width(r.name)-1, min(nameWidth/2, 8))))
		tone := plain
		if r.alarm {
			tone = bad
		}
		lines = append(lines, tone.Render(columns(fit(r.name, nameWidth-lipgloss.Width(note)-1)+" "+note, r.cells))+
			graph.Render(fit(bar(r.size, largest, graphWidth), graphWidth))+" "+faint.Render(sparkline(r.history, graphWidth)))
	}
	return lines
}

// fit escapes s, and cuts or pads it to width cells.
func fit(s string, width int) string {
	if width <= 0 {
		return ""
	}
	if s = text.Escape(s); lipgloss.Width(s) > width {
		runes := []rune(s)
		for runes = runes[:min(len(runes), width)]; lipgloss.Width(string(runes)) >= width; {
			runes = runes[:len(runes)-1]
		}
		s = string(runes) + "…"
	}
	return s + strings.Repeat(" ", max(0, width-lipgloss.Width(s)))
}
