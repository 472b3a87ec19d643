package engine

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

// More sockets become ready at once than there are buffers, or places in the
// completion queue.
func TestThousandsOfReadySockets(t *testing.T) {
	each(t, engines, func(r *rig) {
		const sockets, burst = ringCompletions + 500, 3
		from := r.bind("127.0.0.1", Listener, SocketOptions{})
		var ends []end
		for range sockets {
			ends = append(ends, r.open("127.0.0.1", Upstream))
		}
		for range sockets/groupBuffers + 2 {
			r.turn(0)
		}
		for n := range byte(burst) {
			for _, e := range ends {
				r.must(inject(from, e, []byte{n}))
			}
		}
		// A failure must be found behind all those completions.
		r.out.Send(from.Socket, from.path(), make([]byte, 65508), 65508)
		r.out.Flush()
		if r.drops[drop.TooBig] != 1 {
			r.Errorf("drops after a failed send: %v", r.drops.Named())
		}
		next := map[*Socket]byte{}
		for _, d := range r.take(sockets * burst) {
			if d.data[0] != next[d.socket] {
				r.Fatalf("got datagram %d, want %d", d.data[0], next[d.socket])
			}
			next[d.socket]++
		}
	})
}

func TestBusySocketsStarveNoOther(t *testing.T) {
	each(t, engines, func(r *rig) {
		from := r.bind("127.0.0.1", Listener, SocketOptions{})
		ends, count := map[*Socket]end{}, map[*Socket]int{}
		for i := range 12 {
			e := r.open("127.0.0.1", Kind(i%2))
			ends[e.Socket] = e
			for range 3 * groupBuffers {
				r.must(inject(from, e, []byte("x")))
			}
		}
		served := 0
		r.handle = func(s *Socket, p *Packet) { // so that no queue ever empties
			r.must(inject(from, ends[s], p.Data))
			if count[s]++; count[s] == 4*groupBuffers {
				served++
			}
		}
		r.until("every socket to be served", func() bool { return served == len(ends) })
	})
}

func TestUnwatchLosesNothing(t *testing.T) {
	each(t, engines, func(r *rig) {
		from, to := r.bind("127.0.0.1", Listener, SocketOptions{}), r.open("127.0.0.1", Listener)
		var want [][]byte
		for round := range 30 {
			for range round * 10 {
				want = append(want, fmt.Append(nil, len(want)))
				r.must(inject(from, to, want[len(want)-1]))
			}
			for range round % 3 {
				r.turn(0)
			}
			r.Unwatch(to.Socket)
			r.until("the receive to end", func() bool { return !to.Watched() })
			before := len(r.got)
			r.turn(0)
			if len(r.got) != before {
				r.Fatal("an unwatched socket delivered")
			}
			r.must(r.Watch(to.Socket))
		}
		r.expect(want...)
	})
}

func TestPortsComeFree(t *testing.T) {
	each(t, engines, func(r *rig) {
		idle, e := r.open("127.0.0.1", Listener), r.open("127.0.0.1", Listener)
		r.files = nil
		r.turn(0)
		free := func(e end) bool {
			fd, err := Bind(e.addr, SocketOptions{})
			return err == nil && unix.Close(fd) == nil
		}
		r.Unwatch(e.Socket)
		r.until("the receive to end", func() bool { return !e.Watched() })
		r.must(unix.Close(e.FD))
		r.until("a port beside an idle socket", func() bool { return free(e) })

		r.Close()
		r.Engine = closed{}
		r.must(unix.Close(idle.FD))
		labtest.Eventually(r.T, "the port of a closed engine", func() bool { return free(idle) })
	})
}

type closed struct{ Engine }

func (closed) Close() {}

func TestRefusalByThePeerDoesNotEndAReceive(t *testing.T) {
	each(t, engines, func(r *rig) {
		e, from := r.open("127.0.0.1", Upstream), r.bind("127.0.0.1", Listener, SocketOptions{})
		r.turn(0)
		r.out.Send(e.Socket, &Path{Remote: inet.Addr{IP: e.path().Remote.IP, Port: 1}}, []byte("x"), 1)
		r.turn(0)
		r.must(inject(from, e, []byte("y")))
		r.expect([]byte("y"))
	})
}

// Each ring races with the worker's going to sleep; a lost one costs an hour.
func TestBellIsNeverLost(t *testing.T) {
	each(t, engines, func(r *rig) {
		const rounds = 2000
		var stuck atomic.Bool
		answered, done := make(chan struct{}, rounds), make(chan struct{})
		go func() {
			defer close(done)
			for range rounds {
				r.bell.Ring()
				select {
				case <-answered:
				case <-time.After(20 * time.Second):
					stuck.Store(true)
					_, _ = unix.Write(r.bell.fd, one[:])
					return
				}
			}
		}()
		for n := 0; n < rounds && !stuck.Load(); {
			r.must(r.Wait(time.Hour))
			r.Deliver(r)
			if r.bell.Answer() {
				n++
				answered <- struct{}{}
			}
		}
		if <-done; stuck.Load() {
			r.Error("the worker slept through the bell")
		}
	})
}

func TestIdleEngineSleeps(t *testing.T) {
	each(t, engines, func(r *rig) {
		from, to := r.bind("127.0.0.1", Listener, SocketOptions{}), r.open("127.0.0.1", Listener)
		for range 2 {
			r.must(inject(from, to, nil))
			r.expect(nil)
			r.until("a wait that lasts", func() bool {
				began := time.Now()
				r.turn(20 * time.Millisecond)
				return time.Since(began) >= 20*time.Millisecond
			})
			labtest.Eventually(r.T, "the pollers to sleep", func() bool { return !polling() })
			time.AfterFunc(5*time.Millisecond, r.bell.Ring)
			for !r.bell.Answer() {
				r.turn(time.Second)
			}
			time.Sleep(5 * time.Millisecond)
			if polling() {
				r.Errorf("the bell woke the poller")
			}
		}
	})
}

func polling() bool { return strings.Contains(strings.Join(pollers("State"), ""), "running") }

// pollers returns a line of each polling thread's status.
func pollers(field string) (values []string) {
	files, _ := filepath.Glob("/proc/self/task/*/status")
	for _, file := range files {
		if status, _ := os.ReadFile(file); strings.HasPrefix(string(status), "Name:\tiou-sqp") {
			_, rest, _ := strings.Cut(string(status), field+":\t")
			values = append(values, strings.Split(rest, "\n")[0])
		}
	}
	return values
}

func TestPollersArePinnedAndShared(t *testing.T) {
	cpus := usableCPUs(t)
	alone := func(t *testing.T, what string, ok func(cpus string) bool) {
		labtest.Eventually(t, "one poller "+what, func() bool {
			got := pollers("Cpus_allowed_list")
			return len(got) == 1 && ok(got[0])
		})
	}
	t.Run("pinned", func(t *testing.T) {
		last := cpus[len(cpus)-1]
		first := newRig(t, Config{Engine: spec.EngineSQPoll, PollerCPU: last})
		r := newRig(t, Config{Engine: spec.EngineSQPoll, SharePoller: first.Engine})
		alone(t, "on its CPU", func(got string) bool { return got == fmt.Sprint(last) })
		first.Close()
		first.Engine = closed{}
		e := r.open("127.0.0.1", Listener)
		r.out.Send(e.Socket, e.path(), []byte("x"), 1)
		r.expect([]byte("x"))
	})
	t.Run("free", func(t *testing.T) {
		newRig(t, Config{Engine: spec.EngineSQPoll, PollerCPU: -1})
		alone(t, "not tied to its worker's CPU", func(got string) bool { return len(cpus) == 1 || got != fmt.Sprint(cpus[0]) })
	})
}
