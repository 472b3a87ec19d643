package pool

import (
	"strings"
	"testing"

	"weir/cmd/internal/health"
	"weir/internal/spec"
)

// A backend is up (+), down (-) or not probed yet (?), and may be a backup
// (b), drained (d) and overdue (o). It ends up with new clients (N), keeping
// its flows (k), losing them (x) or evicted (e).
func TestDecide(t *testing.T) {
	for _, c := range []struct {
		backends       string
		starting, drop bool
		want           string
	}{
		{backends: "+ + - +b", want: "NNxk"},
		{backends: "- - +b -b", want: "xxNx"},
		{backends: "+d + +do -d", want: "kNex"},
		{backends: "+d +b", want: "kN"},
		{backends: "+d +db", want: "kk"},
		{backends: "- - -b -d +d", want: "NNxxk"},
		{backends: "+d -b", want: "kN"},
		{backends: "- -b +d", drop: true, want: "xxk"},
		{backends: "+ ? - ?b", starting: true, want: "NNxk"},
		{backends: "+ ?", want: "Nk"},
		{backends: "? +b", want: "kN"},
		{backends: "- ? ?b", want: "xNk"},
	} {
		s := spec.Service{FailOpen: !c.drop}
		var standings []standing
		for word := range strings.FieldsSeq(c.backends) {
			s.Backends = append(s.Backends, spec.Backend{Weight: 1})
			standings = append(standings, standing{
				status: map[byte]health.Status{'+': health.Up, '-': health.Down}[word[0]],
				backup: strings.Contains(word, "b"), drained: strings.Contains(word, "d"), overdue: strings.Contains(word, "o"),
			})
		}
		decide(s.Backends, standings, c.starting)
		got := ""
		for _, b := range s.Effective() {
			switch {
			case b.Open():
				got += "N"
			case b.Evict > 0:
				got += "e"
			case b.Down:
				got += "x"
			default:
				got += "k"
			}
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
