package steering

import (
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/handover"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestSwapChangesWhoseProgramsForward(t *testing.T) {
	for name, mode := range map[string]spec.OffloadMode{"xdp": spec.OffloadXDP, "tcx": spec.OffloadTC, "clsact": spec.OffloadTC} {
		t.Run(name, func(t *testing.T) {
			if name == "clsact" {
				withoutTCX(t)
			}
			n := newNetwork(t, true)
			old := n.attach(t, Config{Offload: mode, OffloadFlows: 8})
			c := old.config
			c.Files = new(handover.Files)
			c.From = old.Export(c.Files)
			for i, fd := range *c.Files {
				var err error
				(*c.Files)[i], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
				labtest.Must(t, err)
			}
			var next *Kernel
			labtest.Must(t, n.node.Do(func() (err error) {
				next, err = Load(c)
				return err
			}))
			t.Cleanup(func() { _ = n.node.Do(next.Close) })

			e := flow4
			client, backend := openUDP(t, n.client, e.client), openUDP(t, n.backend, e.backend)
			entries := map[*Kernel]spec.OffloadHandle{}
			for _, k := range []*Kernel{old, next} {
				entries[k] = install(t, k, e.offload())
			}
			wantForwarder := func(k *Kernel) {
				t.Helper()
				before := k.Counts(entries[k]).UpPackets
				carries(t, client, e.listen, backend, e.upstream, 1, 100)
				if k.Counts(entries[k]).UpPackets != before+1 {
					t.Fatal("the other programs forwarded the packet")
				}
			}
			wantForwarder(old)
			for _, k := range []*Kernel{next, old, next} {
				labtest.Must(t, k.Swap())
				wantForwarder(k)
			}
			if got := snapshot(t, next).Offload.Forwarded.Packets; got != 4 {
				t.Errorf("%d packets counted, want the 4 of both", got)
			}
			next.Commit()
			labtest.Must(t, n.node.Do(next.Close))
			if filters, _ := n.node.Netlink.FilterList(device(t, n.node, "front"), netlink.HANDLE_MIN_INGRESS); len(filters) > 0 {
				t.Errorf("filters are left: %v", filters)
			}
		})
	}
}
