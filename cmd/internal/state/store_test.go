package state

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/netlab/labtest"
)

const writerEnv = "WEIR_TEST_WRITER"

func TestMain(m *testing.M) {
	if dir := os.Getenv(writerEnv); dir != "" {
		keepWriting(dir)
	}
	labtest.Main(m)
}

type record struct {
	N    int    `json:"n,omitempty"`
	Text string `json:"text,omitempty"`
}

func open(t *testing.T, dir, content string) Records[record] {
	t.Helper()
	if content != "" {
		labtest.Must(t, os.WriteFile(filepath.Join(dir, fileName), []byte(content), 0o600))
	}
	s, err := Open(dir)
	labtest.Must(t, err)
	return Table[record](s, "t")
}

func all(t *testing.T, table Records[record]) map[string]record {
	t.Helper()
	records, err := table.All()
	labtest.Must(t, err)
	return records
}

func TestWritersShareTheFile(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "made", "late")
	if table := open(t, dir, ""); len(all(t, table)) > 0 {
		t.Fatal("a new store has records")
	} else if _, err := os.Stat(dir); err == nil {
		t.Fatal("reading made the directory")
	}
	var writers sync.WaitGroup
	for i := range 8 {
		table := open(t, dir, "")
		writers.Go(func() {
			if err := table.Put(strconv.Itoa(i), record{N: i}); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	table := open(t, dir, "")
	labtest.Must(t, table.Delete("1", "none"))
	if got := all(t, table); len(got) != 7 || got["7"].N != 7 {
		t.Errorf("got %v", got)
	}
}

func TestWhatIsUnknownIsKept(t *testing.T) {
	table := open(t, t.TempDir(), `{"version": 1, "later": [12345678901234567890], "tables": {"other": 5, "t": {"a": {"n": 1, "text": "old", "why": {"x": 1}}}}}`)
	labtest.Must(t, table.Put("a", record{N: 2}))
	raw, err := os.ReadFile(table.store.Path())
	want := `{"later":[12345678901234567890],"tables":{"other":5,"t":{"a":{"n":2,"why":{"x":1}}}},"version":1}`
	if got := strings.Join(strings.Fields(string(raw)), ""); err != nil || got != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestUnusableFileIsReportedAndLeftAlone(t *testing.T) {
	for content, want := range map[string]string{
		"": "damaged", "\x00\x00": "damaged", "null": "damaged", "{}": "damaged", `{"version": 1`: "damaged",
		`{"version": 1, "tables": null}`:                   "damaged",
		`{"version": 1, "tables": {"t": []}}`:              "damaged",
		`{"version": 1, "tables": {"t": {"a": {"n":""}}}}`: "damaged",
		`{"version": 2, "tables": 7}`:                      "has version 2",
	} {
		table := open(t, t.TempDir(), "")
		path := table.store.Path()
		labtest.Must(t, os.WriteFile(path, []byte(content), 0o600))
		_, reading := table.All()
		for _, err := range []error{reading, table.Put("a", record{})} {
			if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
				t.Errorf("%q: got %v, want %q and the path", content, err, want)
			}
		}
		if raw, _ := os.ReadFile(path); string(raw) != content {
			t.Errorf("%q was overwritten", content)
		}
	}
}

func TestFullDiskLosesNothing(t *testing.T) {
	dir := t.TempDir()
	labtest.Need(t, "a tmpfs", unix.Mount("tmpfs", dir, "tmpfs", 0, "size=256k"))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	table, filler := open(t, dir, ""), filepath.Join(dir, "filler")
	labtest.Must(t, table.Put("a", record{N: 1}))
	_ = os.WriteFile(filler, make([]byte, 1<<20), 0o600)
	for _, err := range []error{table.Put("b", record{}), table.Delete("a")} {
		if !errors.Is(err, unix.ENOSPC) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want no space", err)
		}
	}
	if files, _ := os.ReadDir(dir); len(files) != 2 || fmt.Sprint(all(t, table)) != "map[a:{1 }]" {
		t.Errorf("got %v in %v", all(t, table), files)
	}
	labtest.Must(t, os.Remove(filler))
	labtest.Must(t, table.Put("b", record{}))
}

// keepWriting prints each number once it is saved.
func keepWriting(dir string) {
	table := Table[record](&Store{dir}, "t")
	for n := 1; n < 100_000 && table.Put("a", record{n, strings.Repeat("x", 100_000)}) == nil; n++ {
		fmt.Println(n)
	}
	os.Exit(1)
}

func TestKillAtAnyMoment(t *testing.T) {
	self, err := os.Executable()
	labtest.Must(t, err)
	dir := t.TempDir()
	for round := range 30 {
		writer := exec.Command(self)
		writer.Env = append(os.Environ(), writerEnv+"="+dir)
		out, err := writer.StdoutPipe()
		labtest.Must(t, errors.Join(err, writer.Start()))
		lines, saved := bufio.NewScanner(out), 0
		for lines.Scan() {
			if saved++; saved == 1 {
				time.Sleep(time.Duration(round) * 400 * time.Microsecond)
				labtest.Must(t, writer.Process.Kill())
			}
		}
		_ = writer.Wait()
		if got := all(t, open(t, dir, ""))["a"]; saved == 0 || got.N < saved || got.N > saved+1 || len(got.Text) != 100_000 {
			t.Fatalf("after %d writes, the file has number %d and %d bytes of text", saved, got.N, len(got.Text))
		}
	}
}

func FuzzFile(f *testing.F) {
	f.Add(`{"version": 1, "x": 1, "tables": {"t": {"a": {"n": 1, "y": null}}}}`)
	f.Fuzz(func(t *testing.T, content string) {
		s := &Store{t.TempDir()}
		labtest.Must(t, os.WriteFile(s.Path(), []byte(content), 0o600))
		table := Table[record](s, "t")
		if _, err := table.All(); err == nil {
			labtest.Must(t, table.Put("a", record{N: 7}))
			if got := all(t, table)["a"]; got.N != 7 {
				t.Errorf("got %v", got)
			}
		}
	})
}
