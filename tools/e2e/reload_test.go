package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"weir/tools/internal/numbered"
	"weir/tools/internal/swarm"
)

// edit replaces a part of a file in the rig's directory.
func (r *rig) edit(name, old, replacement string) {
	r.t.Helper()
	text, err := os.ReadFile(filepath.Join(r.dir, name))
	r.must(err)
	if !strings.Contains(string(text), old) {
		r.t.Fatalf("%s lacks %q", name, old)
	}
	r.write(name, strings.Replace(string(text), old, replacement, 1))
}

func TestReloadsWhileFlowsOpen(t *testing.T) {
	each(t, append([]mode{tuned}, poolModes...), func(t *testing.T, r *rig) {
		const reloads, perReload = 10, 100
		backends := at(echoPort, v4.Backends[:]...)
		r.echo(r.Backends, backends...)
		// Each version has another second listener, idle timeout and other service.
		version := func(n uint16) string {
			return service("a", append(at(echoPort, v4.VIPs[0]), vip(v4, 100+n)), backends[:min(2+n, 3)], fmt.Sprintf("idle_timeout = '%dm'", 2+n)) +
				service(fmt.Sprint("other", n), at(200+n%2, v4.VIPs[1]), backends)
		}
		r.start(version(0))
		all := r.open(2, vip(v4, echoPort), small)
		bystanders := numbered.Start(t.Context(), all...)
		defer bystanders()
		for n := range uint16(reloads) {
			var fresh []*numbered.Flow
			for range perReload {
				fresh = append(fresh, numbered.NewFlow(r.dial(vip(v4, echoPort)), lockstep))
			}
			r.edit("weir.toml", version(n), version(n+1))
			var opening sync.WaitGroup
			opening.Go(func() {
				for _, f := range fresh {
					if err := f.Exchange(2).Err(); err != nil {
						t.Error(err)
						return
					}
				}
			})
			_, err := r.weir.Run("reload")
			opening.Wait()
			r.must(err)
			all = append(all, fresh...)
		}
		r.must(bystanders().Err())
		r.exchange(1, all...) // each by its first path
		answered := 0
		for _, f := range all {
			answered += f.Answered()
		}
		r.eventually("the counters to cover every version", func() bool {
			up, _ := r.relayed()
			return up == answered
		})
		r.exchange(1, numbered.NewFlow(r.dial(vip(v4, 100+reloads)), small))
		r.wantDrops(nil)
	})
}

func TestReloadOfPeersSparesTheOthers(t *testing.T) {
	each(t, []mode{tuned, plain}, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		roamer := g.addClient(g.endpoint(), "Endpoint = 198.51.100.3:9")
		edited, leaver, joiner := g.addClient(g.endpoint()), g.addCrowd(1), g.addCrowd(1)
		file, absent := g.name+".conf", swarm.PrivateKey("absent", 0).Public().String()
		table := g.table()
		r.edit(file, joiner.PublicKey(0).String(), absent)
		r.start(table)
		leaver.connect(g.endpoint())
		stop := numbered.Start(t.Context(), slices.Concat(roamer.flows(small), edited.flows(small))...)
		defer stop()
		roamed := roamer.seen().Endpoint

		r.edit(file, absent, joiner.PublicKey(0).String())
		r.edit(file, prefixList(edited.own), prefixList(edited.own)+", 10.9.0.0/16\nPersistentKeepalive = 25")
		r.edit(file, fmt.Sprintf("[Peer]\nPublicKey = %s\nAllowedIPs = %s\n", leaver.PublicKey(0), prefixList(leaver.addrs[0])), "")
		want := fmt.Sprintf("change tunnel %[1]s: 1 route added\nremove peer %[1]s/%[2]s\nremove peer %[1]s/%[3]s\nadd    peer %[1]s/%[4]s\n"+
			"change peer %[1]s/%[5]s: AllowedIPs, PersistentKeepalive\nreloaded with 5 changes\n", g.name, leaver.PublicKey(0), absent, joiner.PublicKey(0), edited.public())
		if got := r.cli("reload"); got != want {
			t.Errorf("got\n%swant\n%s", got, want)
		}
		if got := r.cli("reload"); got != "reloaded with 0 changes\n" {
			t.Errorf("a second reload says\n%s", got)
		}
		joiner.connect(g.endpoint())
		r.must(stop().Err())
		g.wantOneHandshakeEach()
		if got := roamer.seen().Endpoint; got != roamed || len(g.peers()) != 3 {
			t.Errorf("the endpoint went from %v to %v, and there are %d peers", roamed, got, len(g.peers()))
		}
	})
}
