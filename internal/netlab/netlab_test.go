package netlab_test

import (
	"bytes"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func cable(t *testing.T) (a, b *netlab.NS) {
	t.Helper()
	a, b = labtest.NS(t), labtest.NS(t)
	labtest.Must(t, netlab.Veth{
		A:   netlab.End{NS: a, Name: "a", Addrs: []string{"192.0.2.1/24", "2001:db8::1/64"}},
		B:   netlab.End{NS: b, Name: "b", Addrs: []string{"192.0.2.2/24", "2001:db8::2/64"}},
		MTU: 9000, Queues: 2,
	}.Create())
	return a, b
}

func TestFirstDatagramFollowsARoute(t *testing.T) {
	a, b := cable(t)
	labtest.Must(t, b.AddAddrs("lo", "203.0.113.1/32", "2001:db8:f::1/128"))
	labtest.Must(t, a.SetRoutes(netlab.Route{To: "0.0.0.0/0", Via: "192.0.2.2"}, netlab.Route{To: "::/0", Via: "2001:db8::2"}))
	for _, text := range []string{"203.0.113.1:7", "[2001:db8:f::1]:7"} {
		addr := netip.MustParseAddrPort(text)
		server, err := b.ListenUDP(addr)
		labtest.Must(t, err)
		defer server.Close()
		client, err := a.DialUDP(addr)
		labtest.Must(t, err)
		defer client.Close()
		_, err = client.Write([]byte("hello"))
		labtest.Must(t, err)
		labtest.Must(t, server.SetDeadline(time.Now().Add(10*time.Second)))
		if n, err := server.Read(make([]byte, 9)); n != 5 {
			t.Errorf("%s received %d bytes (%v), want 5", addr, n, err)
		}
	}
}

func TestEthtoolSeesOurFeatures(t *testing.T) {
	a, _ := cable(t)
	labtest.Must(t, a.SetFeatures("a", true, netlab.GRO, netlab.UDPGROForwarding))
	labtest.Must(t, a.SetFeatures("a", false, netlab.TxChecksum, netlab.RxChecksum, netlab.UDPSegmentation, netlab.TSO, netlab.TSO6))
	var out bytes.Buffer
	cmd := exec.Command(labtest.NeedProgram(t, "ethtool"), "-k", "a")
	cmd.Stdout = &out
	labtest.Must(t, a.Run(cmd))
	for _, want := range []string{"generic-receive-offload: on", "rx-udp-gro-forwarding: on", "tx-checksum-ip-generic: off", "tx-udp-segmentation: off"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("ethtool -k lacks %q:\n%s", want, &out)
		}
	}
	if a.SetFeatures("a", true, "no-such-feature") == nil {
		t.Error("an unknown feature was accepted")
	}
}

func TestSysctlStaysInItsNamespace(t *testing.T) {
	labtest.Must(t, labtest.Here(t).Sysctl("net/ipv4/ip_default_ttl", "61"))
	labtest.Must(t, labtest.NS(t).Sysctl("net/ipv4/ip_default_ttl", "62"))
	if got, err := os.ReadFile("/proc/sys/net/ipv4/ip_default_ttl"); string(got) != "61\n" {
		t.Errorf("our TTL is %q (%v), want 61", got, err)
	}
}

func TestProcessOutlivesOtherThreads(t *testing.T) {
	ns := labtest.NS(t)
	p, err := ns.Start(exec.Command("sleep", "60"))
	labtest.Must(t, err)
	for range 100 { // each call destroys a thread
		labtest.Must(t, ns.Do(func() error { return nil }))
	}
	if err := p.Stop(syscall.SIGTERM); err == nil || err.Error() != "signal: terminated" {
		t.Errorf("the process ended with %v, want our SIGTERM", err)
	}
}
