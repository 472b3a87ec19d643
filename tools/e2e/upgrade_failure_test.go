package e2e

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"weir/tools/internal/swarm"
)

// install points a symbolic link at target. weir is started by that link, while
// its commands go on using the real binary.
func (r *rig) install(target string) {
	r.t.Helper()
	link := filepath.Join(r.dir, "installed")
	r.must(os.Symlink(target, link+".new"))
	r.must(os.Rename(link+".new", link))
	r.wrapper = []string{"sh", "-c", `shift; exec "$0" "$@"`, link}
}

func (r *rig) installScript(commands string) {
	r.t.Helper()
	script := r.write("script", "#!/bin/sh\n"+commands+"\n")
	r.must(os.Chmod(script, 0o700))
	r.install(script)
}

// failUpgrade checks that the command says why, and that the same process serves on.
func (r *rig) failUpgrade(cause string, flags ...string) {
	r.t.Helper()
	err := r.weir.Upgrade(flags...)
	if err == nil || !strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), "exit status 1") {
		r.t.Fatalf("weir upgrade gave %v, want %q", err, cause)
	}
	if pid := ask[struct{ PID int }](r, "status").PID; pid != r.weir.PID() {
		r.t.Fatalf("process %d serves, want %d", pid, r.weir.PID())
	}
}

func TestUpgradeToWhatIsNoWeir(t *testing.T) {
	each(t, []mode{plain}, func(_ *testing.T, r *rig) {
		r.install(built("weir"))
		r.start(r.echoService(v4))
		flows := r.open(4, vip(v4, echoPort), small)
		r.install("nowhere")
		r.failUpgrade("no such file")
		r.install(r.write("text", "hello"))
		r.failUpgrade("permission denied")
		for script, cause := range map[string]string{
			"exit 3":                                      "exit status 3",
			"seq 100 >&3":                                 "a weir",
			built("weir") + ` "$@"; exit`:                 "must exec",
			"exec " + built("weir") + " run --bad":        "exit status 2",
			"exec " + built("weir") + ` "$@" --workers 3`: "has 2 workers",
		} {
			r.installScript(script)
			r.failUpgrade(cause)
		}
		r.installScript("exec sleep 60")
		r.failUpgrade("hung", "--timeout", "200ms")
		r.exchange(10, flows...)
		r.install(built("weir"))
		r.upgrade()
		r.exchange(10, flows...)
		r.wantDrops(nil)
	})
}

// witness watches both ends of a crowd's tunnel for what must never happen twice.
type witness struct {
	*crowd
	outside, inside socket
	sent            [][]byte // since the last handshakes
	serial          uint64

	mu        sync.Mutex
	nonces    map[[12]byte]bool // receiver index and counter
	delivered map[uint64]bool
}

// watch echoes what comes out of the tunnel, so that the gateway uses its keys.
func (c *crowd) watch() *witness {
	r := c.r
	w := &witness{
		crowd: c, outside: r.wrap(r.dial(c.gateway.endpoint())), inside: r.listen(r.Node, c.gateway.host(1)[0], 0),
		nonces: map[[12]byte]bool{}, delivered: map[uint64]bool{},
	}
	var reading sync.WaitGroup
	read := func(s socket, note func([]byte, netip.AddrPort)) {
		for b := make([]byte, 2048); ; {
			n, from, err := s.ReadFromUDPAddrPort(b)
			if err != nil {
				return
			}
			w.mu.Lock()
			note(b[:n], from)
			w.mu.Unlock()
		}
	}
	reading.Go(func() {
		read(w.outside, func(m []byte, _ netip.AddrPort) {
			if nonce := [12]byte(m[4:]); swarm.Kind(m[0]) == swarm.Data {
				if w.nonces[nonce] {
					r.t.Errorf("index and counter %x were used twice", nonce)
				}
				w.nonces[nonce] = true
			}
		})
	})
	reading.Go(func() {
		read(w.inside, func(payload []byte, from netip.AddrPort) {
			serial := binary.BigEndian.Uint64(payload)
			if w.delivered[serial] {
				r.t.Errorf("packet %d was accepted twice", serial)
			}
			w.delivered[serial] = true
			_, _ = w.inside.WriteToUDPAddrPort(payload, from)
		})
	})
	r.t.Cleanup(func() {
		_, _ = w.outside.Close(), w.inside.Close()
		reading.Wait()
	})
	return w
}

// round has every peer send a new packet.
func (w *witness) round() {
	for i := range w.Len() {
		w.serial++
		packet := w.r.udpPacket(at(9, w.addrs[i]...)[0], w.inside.addr(), 0, binary.BigEndian.AppendUint64(nil, w.serial))
		w.sent = append(w.sent, w.Seal(nil, i, packet))
		_, _ = w.outside.Write(w.sent[len(w.sent)-1])
	}
	time.Sleep(3 * time.Millisecond)
}

// recover replays the latest packets, makes the gateway send with whatever keys
// it has left, and checks that new handshakes bring every peer back.
func (w *witness) recover() {
	w.r.t.Helper()
	for i, message := range w.sent[max(0, len(w.sent)-100*w.Len()):] {
		if _, _ = w.outside.Write(message); i%64 == 63 {
			time.Sleep(time.Millisecond)
		}
	}
	for _, addrs := range w.addrs {
		w.inside.send(at(9, addrs...)[0], random(8))
	}
	time.Sleep(25 * time.Millisecond) // the least between a peer's initiations is 20 ms
	w.sent = nil
	w.connect(w.gateway.endpoint())
	w.r.eventually("every peer to be heard", func() bool {
		w.round()
		w.mu.Lock()
		defer w.mu.Unlock()
		for i := range uint64(w.Len()) {
			if !w.delivered[w.serial-i] {
				return false
			}
		}
		return len(w.nonces) >= w.Len()
	})
}

func TestFailedUpgradeIsTakenBack(t *testing.T) {
	// A step is the message before which the signal comes, and its number.
	kills := []string{
		"KILL hello 1", "KILL daemon 1", "KILL node 1", "KILL peers 1", "KILL ready 1", "KILL hints 1", "KILL buckets 2", "KILL adopted 10",
		"KILL tables 1", "KILL swapped 1", "KILL switch 1", "KILL reading 1", "KILL serving 1",
	}
	steps := map[mode][]string{
		tuned: kills, offloadModes[1]: {"KILL adopted 10", "KILL serving 1"}, plain: {"KILL switch 1", "STOP adopted 10", "STOP serving 1"},
	}
	each(t, []mode{offloadModes[1], tuned, plain}, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(16)
		if !r.mode.offloads() {
			delete(r.settings, "interfaces")
		}
		r.install(built("weir"))
		r.start(r.echoService(v4), g.table())
		flows, w := r.open(8, vip(v4, echoPort), small), peers.watch()
		w.recover()
		self, err := os.Executable()
		r.must(err)
		for _, step := range steps[r.mode] {
			r.installScript(fmt.Sprintf(`%s=%q exec %q %q "$@"`, sabotageEnv, step, self, built("weir")))
			var sending sync.WaitGroup
			failed := make(chan struct{})
			sending.Go(func() {
				for {
					select {
					case <-failed:
						return
					default:
						w.round()
					}
				}
			})
			func() {
				defer sending.Wait()
				defer close(failed)
				r.failUpgrade(map[string]string{"KILL": "signal: killed", "STOP": "hung"}[step[:4]])
			}()
			w.recover()
			r.exchange(4, flows...)
			if t.Failed() {
				t.Fatal("after", step)
			}
		}
		if r.mode.offloads() {
			time.Sleep(2200 * time.Millisecond) // until the dead process's programs would have stopped forwarding
			before := r.workerPackets()
			if r.exchange(50, flows...); r.workerPackets() > before+len(flows)*50 {
				t.Error("the old programs are not back")
			}
		}
		r.install(built("weir"))
		r.upgrade()
		r.exchange(4, flows...)
		w.recover()
	})
}
