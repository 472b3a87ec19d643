package e2e

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"weir/tools/internal/numbered"
	"weir/tools/internal/swarm"
)

// anonymousKiB is the resident memory of a process, less its binary's.
func (r *rig) anonymousKiB(pid int) (kib int) {
	r.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	r.must(err)
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	_, err = fmt.Sscan(rest, &kib)
	r.must(err)
	return kib
}

// wantStreamed reads a list of count rows or more under traffic, and stops
// reading twice on the way.
func (r *rig) wantStreamed(count int, traffic []*numbered.Flow, args ...string) {
	r.t.Helper()
	allocated := func() float64 { return r.scrape()["go_memstats_alloc_bytes_total"] }
	start, daemonBefore := allocated(), r.anonymousKiB(r.weir.PID())
	stop := numbered.Start(r.t.Context(), traffic...)
	defer stop()
	cmd := exec.CommandContext(r.t.Context(), built("weir"), append(args, "--run-dir", r.weir.RunDir())...)
	out, err := cmd.StdoutPipe()
	r.must(err)
	r.must(cmd.Start())
	var early float64
	var rows, daemon, client int
	for lines := bufio.NewScanner(out); lines.Scan(); rows++ {
		if rows != count/10 && rows != count*9/10 {
			continue
		}
		answered := traffic[0].Answered()
		r.eventually("traffic to go on while the reader rests", func() bool { return traffic[0].Answered() > answered+100 })
		early = cmp.Or(early, allocated()-start)
		daemon, client = max(daemon, r.anonymousKiB(r.weir.PID())), max(client, r.anonymousKiB(cmd.Process.Pid))
	}
	r.must(cmd.Wait())
	report, whole := stop(), allocated()-start
	r.must(report.Err())
	r.t.Logf("%v: %d rows beside %d datagrams; the daemon went from %d to %d KiB, and the command took %d", args, rows, report.Sent, daemonBefore, daemon, client)
	// The collector lets a heap grow by a quarter.
	if rows < count || early > whole/2 || daemon > daemonBefore*5/4+16<<10 || client > 32<<10 {
		r.t.Errorf("want %d rows in flat memory; the first tenth took %.0f of %.0f allocated bytes", count, early, whole)
	}
}

// WEIR_E2E_FLOWS=1000000 runs this at full size.
func TestLongListsStream(t *testing.T) {
	t.Parallel()
	const peers, batch = 100_000, 1000
	flows, err := strconv.Atoi(cmp.Or(os.Getenv("WEIR_E2E_FLOWS"), "50000"))
	r := newRig(t, tuned)
	r.must(err)
	delete(r.settings, "interfaces") // XDP would give the veths a short ring
	g := r.newGateway(0)
	open := g.addClients(1)
	crowded := r.newGateway(1, "Table = off")
	nth := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}) }
	for i := range peers {
		crowded.addPeer(swarm.Key(sha256.Sum256(fmt.Append(nil, i))), host(nth(i)))
	}
	var backends []netip.AddrPort
	for port := range uint16(200) {
		backends = append(backends, at(1000+port, v4.Backends[0])...)
	}
	r.start(r.echoService(v4), service("many", at(9, v4.VIPs[0]), backends, `idle_timeout = "1h"`), g.table(), crowded.table())
	traffic := append(r.open(1, vip(v4, echoPort), lockstep), open()[0])

	for made, have := 0, 0; have < flows; made += batch {
		var packets [][]byte
		for i := range batch {
			packets = append(packets, r.udpPacket(at(4000, nth(made+i))[0], vip(v4, 9), 0, nil))
		}
		r.inject(v4.VIPs[0], packets...)
		r.exchange(1, traffic...) // which keeps us from outrunning the node
		if made+batch >= flows {
			have = r.status().Flows
		}
	}
	r.wantStreamed(flows, traffic, "flow", "list", "--json")
	r.wantStreamed(peers, traffic, "peer", "list")
	if e := r.explain(nth(77)); len(e.Flows) != 1 || len(e.Peers) != 1 {
		t.Errorf("found %d flows and %d peers of one address, want one of each", len(e.Flows), len(e.Peers))
	}
}
