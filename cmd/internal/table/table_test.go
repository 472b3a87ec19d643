package table

import (
	"strings"
	"testing"
)

func TestWrite(t *testing.T) {
	var out strings.Builder
	err := Write(&out, []Column[string]{
		Left("NAME", func(s string) string { return s }),
		Right("N", func(s string) string { return Count(len(s) * 1000) }),
	}, Rows([]string{"Zoë", "", "a\x1bb"}))
	if want := "NAME        N\nZoë     4,000\n-           0\na\\x1bb  3,000\n"; out.String() != want || err != nil {
		t.Errorf("got %v:\n%swant:\n%s", err, &out, want)
	}
}

func TestWriteStreams(t *testing.T) {
	var out strings.Builder
	_ = Write(&out, []Column[int]{Right("N", Count[int])}, func(yield func(int, error) bool) {
		for n := range lookahead {
			yield(n, nil)
		}
		if out.Len() == 0 {
			t.Error("nothing was printed before the end")
		}
	})
}

func TestUnits(t *testing.T) {
	for _, c := range [][2]string{
		{Count(1234567), "1,234,567"}, {Count(999), "999"},
		{Bytes(1023), "1023B"}, {Bytes(1<<20 - 1), "1.0MiB"}, {Bytes(1<<64 - 1), "16.0EiB"},
		{Seconds(0.25), "0.2s"}, {Seconds(120), "2m"}, {Seconds(3725), "1h2m"}, {Seconds(90000), "1d1h"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}
