package e2e

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"weir/internal/netlab/labtest"
)

func TestTopInATerminal(t *testing.T) {
	t.Parallel()
	r := newRig(t, tuned)
	g := r.newGateway(0)
	c := g.addClient(g.endpoint())
	r.start(r.echoService(v4), g.table())
	flows := r.open(12, vip(v4, echoPort), small)

	socket := filepath.Join(r.dir, "tmux")
	tmux := func(args ...string) string {
		return r.run(r.Node, "tmux", slices.Concat([]string{"-u", "-f", "/dev/null", "-S", socket}, args)...)
	}
	r.spawn(r.Node, exec.Command(labtest.NeedProgram(t, "tmux"), "-u", "-f", "/dev/null", "-S", socket, "-D"), "")
	r.eventually("tmux to start", func() bool { return exec.Command("tmux", "-S", socket, "-N", "list-sessions").Run() == nil })
	tmux("new-session", "-d", "-x", "80", "-y", "24", r.binary, "top", "--interval", "500ms", "--run-dir", r.weir.RunDir())
	shows := func(phrases ...string) {
		t.Helper()
		var screen string
		defer func() { t.Log("\n" + screen) }()
		r.eventually("the screen to show "+strings.Join(phrases, ", "), func() bool {
			screen = tmux("capture-pane", "-p")
			return !slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(screen, p) })
		})
	}

	finish := r.load(flows[0])
	shows("One huge flow: "+flows[0].Client().String(), "worker 1", "3/3 healthy", "ipv4/192.0.2.2:7", "5 DROPS", "█", "q quit")
	finish()

	for _, b := range r.busyBuckets() {
		r.must(r.weir.Move(b.ID, 1))
	}
	finish = r.load(append(flows, c.flows(small)...)...)
	shows("Poor spread: worker 1")
	tmux("send-keys", "4")
	shows(c.public()[:20], flows[11].Client().String())
	answer := ask[struct {
		Sampled int
		Talkers []struct {
			Rate float64 `json:"packets_per_second"`
		}
	}](r, "top")
	if answer.Sampled != len(flows)+1 || len(answer.Talkers) == 0 || answer.Talkers[0].Rate == 0 {
		t.Errorf("weir top --json gives %+v, want %d sampled and their rates", answer, len(flows)+1)
	}
	if page := r.cli("top", "--interval", "500ms"); !strings.Contains(page, "4 TALKERS") || strings.Contains(page, "\x1b") {
		t.Errorf("into a pipe, weir top prints %q", page)
	}
	finish()

	r.stop(syscall.SIGTERM)
	shows("Stale: no daemon")
	tmux("send-keys", "q")
	r.eventually("weir top to end", func() bool { return tmux("list-sessions") == "" })
}
