package handover

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func pair(t *testing.T) (a, b *Conn) {
	t.Helper()
	a, fd, err := Pair()
	if err == nil {
		b, err = Open(fd)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(a.Close)
	t.Cleanup(b.Close)
	return a, b
}

func TestMessageCarriesManyDescriptors(t *testing.T) {
	a, b := pair(t)
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	body := []byte(strings.Repeat("x", 1<<20))
	sent := make(chan error)
	go func() { sent <- a.Send("many", body, slices.Repeat([]int{int(w.Fd())}, 600)...) }()
	got, files, err := b.Receive("many")
	if err = errors.Join(err, <-sent, w.Close()); err != nil || len(files) != 600 || !slices.Equal(got, body) {
		t.Fatalf("got %d bytes, %d descriptors, %v", len(got), len(files), err)
	}
	_, err = unix.Write(files[599], []byte("hi"))
	CloseAll(files)
	if text, _ := io.ReadAll(r); err != nil || string(text) != "hi" {
		t.Errorf("through the last descriptor: %q, %v", text, err)
	}
}

func TestReceiveSaysWhatWentWrong(t *testing.T) {
	newer := append([]byte("node"), make([]byte, headerSize-4)...)
	newer[nameSize] = Version + 1
	for want, other := range map[string]func(*Conn){
		"no such device":     func(c *Conn) { c.Fail(unix.ENODEV) },
		`got "else" instead`: func(c *Conn) { _ = c.Send("else", nil) },
		"EOF":                (*Conn).Close,
		"timeout":            func(*Conn) {},
		"hand-over format 2": func(c *Conn) { _, _ = c.conn.Write(newer) },
	} {
		a, b := pair(t)
		other(a)
		if want == "timeout" {
			b.Timeout = time.Millisecond
		}
		if _, _, err := b.Receive("node"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestRecordsMayGrow(t *testing.T) {
	type old struct{ A uint32 }
	type grown struct{ A, B uint32 }
	rapid.Check(t, func(t *rapid.T) {
		var olds []old
		var want []grown
		for _, a := range rapid.SliceOf(rapid.Uint32()).Draw(t, "values") {
			olds, want = append(olds, old{a}), append(want, grown{A: a})
		}
		s := Sections{Rest: Append(Append(nil, olds), want)}
		if !slices.Equal(Take[grown](&s), want) || !slices.Equal(Take[old](&s), olds) || Take[old](&s) != nil || s.Err != nil {
			t.Fatalf("sections of %v were misread: %v", olds, s.Err)
		}
	})
}

func FuzzSections(f *testing.F) {
	f.Add(Append(nil, []uint64{1, 2}))
	f.Add([]byte{255, 255, 255, 255, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, body []byte) {
		s := Sections{Rest: body}
		if got := Take[uint64](&s); len(got) > len(body) || s.Err != nil && got != nil {
			t.Fatalf("%d records from %d bytes, %v", len(got), len(body), s.Err)
		}
	})
}
