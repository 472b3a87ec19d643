package steering

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

func TestAutoChoosesXDPOnlyWhereNothingIsLost(t *testing.T) {
	nic := deviceFacts{kind: "device", mtu: 1500, features: xdpRedirects | xdpSends, featuresKnown: true}
	if mode, _, err := chooseMode(spec.OffloadAuto, nic); mode != spec.OffloadXDP || err != nil {
		t.Errorf("a capable NIC: %s, %v", mode, err)
	}
	for word, change := range map[string]func(*deviceFacts){
		"veth":            func(f *deviceFacts) { f.kind = "veth" },
		"vlan":            func(f *deviceFacts) { f.kind = "vlan" },
		"bond":            func(f *deviceFacts) { f.enslaved = true },
		"driver":          func(f *deviceFacts) { f.noDriverXDP = unix.EOPNOTSUPP },
		"this kernel":     func(f *deviceFacts) { f.featuresKnown = false },
		"cannot send":     func(f *deviceFacts) { f.features = xdpRedirects },
		"IPv6 forwarding": func(f *deviceFacts) { f.notForwarding = []string{"IPv6"} },
		"jumbo":           func(f *deviceFacts) { f.mtu = 9000 },
		"eth0.7":          func(f *deviceFacts) { f.virtualExit = "eth0.7, a vlan" },
	} {
		f := nic
		change(&f)
		if mode, why, err := chooseMode(spec.OffloadAuto, f); mode != spec.OffloadTC || !strings.Contains(why, word) || err != nil {
			t.Errorf("%s: %s because %q, %v", word, mode, why, err)
		}
	}
}

func TestAttach(t *testing.T) {
	n := newNetwork(t, false)
	refused := func(k *Kernel, ifname, cause string) {
		t.Helper()
		if err := k.Attach(ifname); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want an error about %q", ifname, err, cause)
		}
	}
	named := load(t, Config{Offload: spec.OffloadXDP, OffloadFlows: 4})
	refused(named, "front", "forwarding")
	refused(named, "lo", "loopback")
	refused(named, "nowhere", "no such device")

	labtest.Must(t, n.node.SetMTU("front", 9000))
	labtest.Must(t, n.client.SetMTU("eth0", 9000))
	first := n.attach(t, Config{})
	labtest.Must(t, first.Attach("front"))
	if got := snapshot(t, first).Interfaces; len(got) != 2 || got[0].XDP != "driver" || first.Offloading() {
		t.Errorf("with offload off: %+v", got)
	}
	second := load(t, Config{})
	if err := second.Attach("front"); !errors.Is(err, errXDPTaken) {
		t.Errorf("over another XDP program: %v", err)
	}
	labtest.Must(t, first.Close())
	labtest.Must(t, second.Attach("front"))

	auto := n.attach(t, Config{Offload: spec.OffloadAuto, OffloadFlows: 4})
	if got := snapshot(t, auto).Interfaces[0]; got.Offload != spec.OffloadTC || !strings.Contains(got.Why, "veth") || !auto.Offloading() {
		t.Errorf("auto on a veth: %+v", got)
	}
}

func TestDevices(t *testing.T) {
	n := newNetwork(t, false)
	labtest.Must(t, n.node.SetFeatures("front", true, netlab.GRO))
	labtest.Must(t, n.node.SetFeatures("back", false, netlab.UDPSegmentation))
	got, err := Devices()
	labtest.Must(t, err)
	want := []stats.Device{{Name: "front", Segmentation: "hardware", GRO: "software"}, {Name: "back", Segmentation: "software", GRO: "off"}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPacketsGoUpTheStackOnTheirOwnersCPU(t *testing.T) {
	var allowed unix.CPUSet
	labtest.Must(t, unix.SchedGetaffinity(0, &allowed))
	var cpus []int
	for cpu := range 1024 {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	cpus = []int{cpus[0], cpus[len(cpus)-1]}
	n := newNetwork(t, false)
	k := n.attach(t, Config{Workers: 2, Buckets: 64, CPUs: cpus})
	for _, e := range []ends{flow4, flow6} {
		sockets := listen(t, k, e.listen.String(), 0)
		for port := range uint16(20) {
			client := netip.AddrPortFrom(e.client.Addr(), 5000+port)
			labtest.Must(t, n.client.Do(func() error { return sendFrom(client, e.listen, make([]byte, 301)) }))
			if got, want := reader(sockets), bucketOf(k, client, e.listen)%2; got != want {
				t.Fatalf("worker %d got it, want %d", got, want)
			}
		}
	}
	if got := snapshot(t, k).Steered.CPU; got == 0 && cpus[0] != cpus[1] {
		t.Error("no packet changed CPU")
	}
}
