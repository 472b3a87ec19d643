package text

import (
	"encoding/binary"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func TestEncodingsRoundTrip(t *testing.T) {
	encodings := []Encoding{
		{}, {mark: "\xef\xbb\xbf"},
		{"\xff\xfe", binary.LittleEndian}, {"\xfe\xff", binary.BigEndian},
		{utf16: binary.LittleEndian}, {utf16: binary.BigEndian},
	}
	rapid.Check(t, func(t *rapid.T) {
		want, saved := "# "+rapid.String().Draw(t, "text"), rapid.SampledFrom(encodings).Draw(t, "encoding")
		got, detected, err := Decode(saved.Encode(want))
		if got != want || detected != saved || err != nil {
			t.Fatalf("got %q in %v, %v; want %q in %v", got, detected, err, want, saved)
		}
	})
}

func TestEscapeLeavesOnlyVisibleText(t *testing.T) {
	if got, want := Escape("Zoë\x1b[2J\n\xff\u202e"), `Zoë\x1b[2J\n\xff\u202e`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	rapid.Check(t, func(t *rapid.T) {
		got := Escape(string(rapid.SliceOf(rapid.Byte()).Draw(t, "bytes")))
		if strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsGraphic(r) }) || Escape(got) != got {
			t.Fatalf("got %q", got)
		}
	})
}

func TestReadFileHasALimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "big")
	for size, fits := range map[int]bool{1 << 20: true, 1<<20 + 1: false} {
		if err := os.WriteFile(path, make([]byte, size), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := ReadFile(path, 1<<20); (err == nil) != fits {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

func TestProblemsHaveALimit(t *testing.T) {
	var ps Problems
	for line := 1000; line > 0; line-- {
		ps.Addf(Place{File: "f", Line: line}, "bad")
	}
	ps.Sort()
	if len(ps) != maxProblems+1 || !strings.HasSuffix(ps.Error(), "the rest are not shown") {
		t.Errorf("got %d problems, the last %v", len(ps), ps[len(ps)-1])
	}
}
