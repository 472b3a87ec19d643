package door

import (
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/unixsock"
)

func must[T any](t *testing.T) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

// serve answers each byte with name. A 'w' is reported on waiting, and answered
// only once that is read a second time.
func serve(t *testing.T, d *Door, path string, name byte) (waiting chan struct{}) {
	t.Helper()
	l, waiting := must[net.Listener](t)(d.Unix(path)), make(chan struct{})
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func(c net.Conn) {
				defer c.Close()
				for b := []byte{0}; ; _, _ = c.Write([]byte{name}) {
					if _, err := c.Read(b); err != nil {
						return
					} else if b[0] == 'w' {
						waiting <- struct{}{}
						waiting <- struct{}{}
					}
				}
			}(c)
		}
	}()
	return waiting
}

func ask(t *testing.T, path, request string) net.Conn {
	t.Helper()
	c := must[net.Conn](t)(unixsock.Dial(t.Context(), path))
	t.Cleanup(func() { _ = c.Close() })
	must[int](t)(io.WriteString(c, request))
	return c
}

func wantAnswer(t *testing.T, c net.Conn, want string) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(20 * time.Second))
	if got, err := io.ReadAll(io.LimitReader(c, 1)); string(got) != want || err != nil {
		t.Fatalf("got %q (%v), want %q", got, err, want)
	}
}

func TestCallersWaitForTheNextProcess(t *testing.T) {
	path, old := filepath.Join(t.TempDir(), "s"), New(nil)
	serve(t, old, path, 'a')
	kept := ask(t, path, "?")
	wantAnswer(t, kept, "a")
	if err := old.Shut(0, time.Minute); err != nil {
		t.Fatal(err)
	}
	late := ask(t, path, "?")
	must[int](t)(io.WriteString(kept, "?"))

	sockets := must[map[string]int](t)(old.Sockets())
	for name, fd := range sockets {
		sockets[name] = must[int](t)(unix.Dup(fd))
	}
	next := New(sockets)
	serve(t, next, path, 'b')
	old.Leave(time.Minute)
	next.Open()
	wantAnswer(t, late, "b")
	wantAnswer(t, kept, "") // broken off, and never acted on
}

func TestShutRefusesToCutACommandShort(t *testing.T) {
	path, d := filepath.Join(t.TempDir(), "s"), New(nil)
	waiting := serve(t, d, path, 'a')
	slow := ask(t, path, "w")
	<-waiting
	if d.Shut(0, 10*time.Millisecond) == nil {
		t.Error("the door shut on a request")
	}
	late := ask(t, path, "?")
	d.Open()
	<-waiting
	wantAnswer(t, slow, "a")
	wantAnswer(t, late, "a")
}
