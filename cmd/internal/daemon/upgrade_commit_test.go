package daemon

import (
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/handover"
)

// The socket reports EPIPE if the predecessor dies before "serving" is sent,
// and ECONNRESET if it dies without reading it.
func TestPredecessorsDeathIsACommit(t *testing.T) {
	for _, before := range []string{"serving", "commit"} {
		conn, theirs, err := handover.Pair()
		if err != nil {
			t.Fatal(err)
		}
		conn.Before = func(name string) {
			if name == before {
				_ = unix.Close(theirs)
			}
		}
		if err := awaitCommit(conn); err != nil {
			t.Errorf("a death before %q ends the successor too: %v", before, err)
		}
		conn.Close()
	}
}
