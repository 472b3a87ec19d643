package door

import (
	"io"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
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

// dawdler is a socket whose Accept is slow to return what it has taken.
type dawdler struct {
	socket
	taken chan struct{}
}

func (s dawdler) Accept() (net.Conn, error) {
	c, err := s.socket.Accept()
	if err == nil {
		close(s.taken)
		time.Sleep(50 * time.Millisecond)
	}
	return c, err
}

func TestNoRequestSlipsInAsTheDoorShuts(t *testing.T) {
	path, d, taken := filepath.Join(t.TempDir(), "s"), New(nil), make(chan struct{})
	l := must[net.Listener](t)(d.listen(path, true, func(net.Listener) (net.Listener, error) {
		return dawdler{must[net.Listener](t)(unixsock.Listen(path)).(socket), taken}, nil
	}))
	defer l.Close()
	var acted atomic.Bool
	var server sync.WaitGroup
	server.Go(func() {
		c, err := l.Accept()
		if err != nil {
			t.Error(err)
			return
		}
		defer c.Close()
		n, _ := c.Read([]byte{0})
		acted.Store(n > 0)
	})
	ask(t, path, "?")
	<-taken
	if err := d.Shut(0, time.Minute); err != nil {
		t.Fatal(err)
	}
	before := acted.Load()
	d.Leave(time.Minute)
	if server.Wait(); acted.Load() != before {
		t.Error("a request was acted on behind the shut door")
	}
}
