package probe

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestMain(m *testing.M) { labtest.Main(m) }

var ping = spec.Probe{Kind: spec.ProbeUDP, Send: "ping", Timeout: time.Minute}

func serve(t *testing.T, addr string, answer func(request []byte, from netip.AddrPort) [][]byte) Target {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
	labtest.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for request := make([]byte, 2000); ; {
			n, from, err := conn.ReadFromUDPAddrPort(request)
			if err != nil {
				return
			}
			for _, reply := range answer(request[:n], from) {
				_, _ = conn.WriteToUDPAddrPort(reply, from)
			}
		}
	}()
	return Target{Address: conn.LocalAddr().(*net.UDPAddr).AddrPort()}
}

func tell(request []byte, from netip.AddrPort) [][]byte {
	return [][]byte{[]byte("noise"), fmt.Appendf(nil, "%x from %v", request, from.Addr())}
}

func TestHeaderSourceAndFailures(t *testing.T) {
	var prober Prober
	defer prober.Close()
	target := serve(t, "127.0.0.2:0", tell)
	target.Source = netip.MustParseAddr("127.0.0.9")
	p := ping
	p.Proxy, p.Expect = true, "0d0a0d0a000d0a515549540a2000000070696e67 from 127.0.0.9"
	labtest.Must(t, prober.Run(t.Context(), p, target))

	hasty := ping
	hasty.Timeout = 20 * time.Millisecond
	for _, c := range []struct {
		spec.Probe
		Target
		want string
	}{
		{hasty, serve(t, "[::1]:0", func([]byte, netip.AddrPort) [][]byte { return nil }), "no answer within 20ms"},
		{ping, Target{Address: netip.MustParseAddrPort("127.0.0.2:9")}, "connection refused"},
		{ping, Target{Address: netip.MustParseAddrPort("192.0.2.1:9")}, "network is unreachable"},
		{ping, Target{target.Address, netip.MustParseAddr("192.0.2.1")}, "cannot send from 192.0.2.1: cannot assign requested address"},
		{spec.Probe{Kind: spec.ProbeTCP, Port: 9, Timeout: time.Minute}, target, "connection refused"},
	} {
		if got := fmt.Sprint(prober.Run(t.Context(), c.Probe, c.Target)); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func TestProbesOutliveTheEphemeralPorts(t *testing.T) {
	const ports = "net/ipv4/ip_local_port_range"
	here := labtest.Here(t)
	labtest.Must(t, here.Sysctl(ports, "40000 40001"))
	defer func() { labtest.Must(t, here.Sysctl(ports, "32768 60999")) }()
	serve(t, "[::]:40000", tell)
	serve(t, "[::]:40001", tell)
	var prober Prober
	defer prober.Close()
	targets := []Target{serve(t, "127.0.0.2:7", tell), serve(t, "127.0.0.3:7", tell), serve(t, "[::1]:7", tell)}
	targets[1].Source = netip.MustParseAddr("127.0.0.9")
	results := make(chan error)
	for range 20 {
		for _, target := range targets {
			go func() { results <- prober.Run(t.Context(), ping, target) }()
		}
		for range targets {
			if err := <-results; err != nil {
				t.Error(err)
			}
		}
	}
}

func TestWireGuardUnderLoadIsHealthy(t *testing.T) {
	p := spec.Probe{PrivateKey: spec.Key{1: 1}, PublicKey: spec.Key{9}}
	x, err := wireGuardExchange(&p)
	labtest.Must(t, err)
	var server device.CookieChecker
	server.Init(device.NoisePublicKey(p.PublicKey))
	cookie, err := server.CreateReply(x.request, binary.LittleEndian.Uint32(x.request[4:]), []byte("source"))
	labtest.Must(t, err)
	var reply bytes.Buffer
	labtest.Must(t, binary.Write(&reply, binary.LittleEndian, cookie))
	labtest.Must(t, x.judge(reply.Bytes()))
}
