package top

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"charm.land/lipgloss/v2"

	"weir/cmd/internal/api"
)

// Once prints one screen, with the rates over one interval.
func Once(ctx context.Context, daemon api.Client, interval time.Duration, out io.Writer) error {
	var h history
	for _, wait := range []time.Duration{0, interval} {
		time.Sleep(wait)
		s, err := fetch(ctx, daemon, h.talkers.Talkers)
		if err != nil {
			return err
		}
		h.add(s)
	}
	_, err := lipgloss.Fprintln(out, strings.Join(screen{width: 100, height: 100}.draw(&h), "\n"))
	return err
}

// Run takes over the terminal until the user quits. It needs a daemon to begin
// with, and then outlasts its restarts.
func Run(ctx context.Context, daemon api.Client, interval time.Duration) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	first, err := fetch(ctx, daemon, nil)
	if err != nil {
		return err
	}
	m := &model{screen: screen{width: 80, height: 23}, poll: func(last []api.Talker) tea.Cmd {
		return tea.Every(interval, func(time.Time) tea.Msg {
			s, err := fetch(ctx, daemon, last)
			return polled{s, err}
		})
	}}
	m.history.add(first)
	if _, err = tea.NewProgram(m, tea.WithFPS(10)).Run(); errors.Is(err, tea.ErrInterrupted) {
		return nil
	}
	return err
}

type polled struct {
	sample
	err error
}

type model struct {
	screen
	history history
	poll    func(last []api.Talker) tea.Cmd
	paused  bool
	failure error // of the last poll
}

func (m *model) Init() tea.Cmd { return m.poll(nil) }

func (m *model) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	switch msg := msg.(type) {
	case polled:
		if m.failure = msg.err; msg.err == nil && !m.paused {
			m.history.add(msg.sample)
		}
		return m, m.poll(msg.talkers.Talkers)
	case tea.WindowSizeMsg:
		m.width, m.height = msg.Width, max(msg.Height-1, 0) // the last line is the footer's
	case tea.KeyPressMsg:
		return m, m.press(msg.String())
	}
	return m, nil
}

func (m *model) press(key string) tea.Cmd {
	page := max(m.height-summaryLines-1, 1)
	switch key {
	case "q", "ctrl+c":
		return tea.Quit
	case "p", "space":
		m.paused = !m.paused
	case "0", "esc":
		m.zoom = 0
	case "1", "2", "3", "4", "5":
		m.zoom, m.scroll = int(key[0]-'0'), 0
	default:
		m.scroll += map[string]int{"down": 1, "j": 1, "up": -1, "k": -1, "pgdown": page, "pgup": -page}[key]
	}
	if m.zoom > 0 {
		m.scroll = max(0, min(m.scroll, len(m.history.panels()[m.zoom-1].rows)-page))
	}
	return nil
}

func (m *model) View() tea.View {
	lines := make([]string, m.height+1)
	copy(lines, m.draw(&m.history))
	footer := faint.Render(fit("1-5 one panel   0 all   ↑↓ scroll   p pause   q quit", m.width))
	if m.failure != nil {
		footer = bad.Render(fit("Stale: "+m.failure.Error(), m.width))
	} else if m.paused {
		footer = strong.Render(fit("Paused. p goes on.", m.width))
	}
	lines[m.height] = footer
	view := tea.NewView(strings.Join(lines, "\n"))
	view.AltScreen = true
	return view
}
