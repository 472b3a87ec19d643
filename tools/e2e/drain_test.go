package e2e

import (
	"slices"
	"syscall"
	"testing"

	"weir/tools/internal/numbered"
)

func TestDrainedBackendEmpties(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		const name = "ipv4/192.0.2.2:7"
		table, drained := r.echoService(v4), v4.Backends[0]
		r.start(table)
		flows := r.open(48, vip(v4, echoPort), lockstep)
		staying := on(flows, drained)
		if got := ask[struct{ Flows int }](r, "backend", "drain", name); got.Flows != len(staying) || got.Flows == 0 {
			t.Fatalf("the drain reports %d flows, want %d", got.Flows, len(staying))
		}
		noneAdded := func() {
			t.Helper()
			var fresh []*numbered.Flow
			for range 32 {
				fresh = append(fresh, numbered.NewFlow(r.dial(vip(v4, echoPort)), lockstep))
			}
			if r.exchange(1, fresh...); len(on(fresh, drained)) > 0 {
				t.Errorf("the drained backend got %d new flows", len(on(fresh, drained)))
			}
		}
		r.cli("reload")
		noneAdded()
		r.exchange(3, flows...)

		bystanders := numbered.Start(t.Context(), on(flows, v4.Backends[1])[:1]...)
		defer bystanders()
		if out := r.cli("backend", "drain", name, "--wait", "--timeout", "100ms"); out != name+" is drained\n" {
			t.Errorf("got %q", out)
		}
		r.must(bystanders().Err())
		if r.follow(staying); len(on(flows, drained)) > 0 || r.pool("ipv4")[0].Flows > 0 {
			t.Errorf("%d flows are left", len(on(flows, drained)))
		}

		r.stop(syscall.SIGKILL)
		r.start(table)
		noneAdded()
		r.cli("backend", "enable", name)
		if got := r.pool("ipv4")[0]; got.State != "active" {
			t.Errorf("after enable, got %+v", got)
		}
	})
}

func TestPinnedClientsReachTheirBackend(t *testing.T) {
	each(t, poolModes, func(t *testing.T, r *rig) {
		table, canary := r.echoService(v4), v4.Backends[2]
		r.start(table)
		flows := r.open(32, vip(v4, echoPort), lockstep)
		reach := func(canaryOnly bool) {
			t.Helper()
			if r.follow(flows); slices.Equal(on(flows, canary), flows) != canaryOnly {
				t.Errorf("the canary has %d of %d flows", len(on(flows, canary)), len(flows))
			}
		}
		r.cli("flow", "pin", "198.51.0.0/16", "--backend", "ipv4/192.0.2.2:7")
		r.cli("flow", "pin", "198.51.100.0/24", "--backend", "ipv4/192.0.2.4:7")
		reach(true)
		r.stop(syscall.SIGTERM)
		r.start(table)
		reach(true)
		r.cli("flow", "unpin", "198.51.100.0/24")
		reach(false)
	})
}
