package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/internal/swarm"
)

// ping sends a few small and a few fragmented requests; all must be answered.
func (r *rig) ping(ns *netlab.NS, to netip.Addr) {
	r.t.Helper()
	for _, size := range []string{"56", "3000"} {
		r.run(ns, "ping", "-n", "-q", "-c", "1", "-w", "20", "-s", size, to.String())
	}
}

const iperfPort = 5201

// iperf runs one iperf3 test: 16 MiB over TCP, unless flags say otherwise.
func (r *rig) iperf(client, server *netlab.NS, to netip.AddrPort, flags ...string) {
	r.t.Helper()
	addr, port := to.Addr().String(), strconv.Itoa(int(to.Port()))
	daemon := r.spawn(server, exec.Command(labtest.NeedProgram(r.t, "iperf3"), "-s", "-1", "--forceflush", "-B", addr, "-p", port), "listening")
	want := 16 << 20
	args := append([]string{"-J", "-c", addr, "-p", port}, flags...)
	if strings.Contains(strings.Join(flags, " "), "-u") {
		// Nothing paces UDP by the receiver, so send no more than its buffer holds.
		want = 60 * 1200
		args = append(args, "-l", "1200", "-b", "5M")
	}
	var result struct {
		Error string
		End   struct {
			Received struct {
				Bytes int
				Lost  int `json:"lost_packets"`
			} `json:"sum_received"`
		}
	}
	r.must(json.Unmarshal([]byte(r.run(client, "iperf3", append(args, "-n", strconv.Itoa(want))...)), &result))
	// The receiver stops counting when the sender has written its last byte.
	if got := result.End.Received; result.Error != "" || got.Bytes == 0 || got.Lost != 0 {
		r.t.Fatalf("iperf3 %v: %d of %d bytes arrived and %d packets were lost. %s", args, got.Bytes, want, got.Lost, result.Error)
	}
	<-daemon.Done()
}

// wgNames numbers WireGuard devices, whose sockets share /var/run/wireguard.
var wgNames atomic.Int32

func newWGName() string { return fmt.Sprint("wg", wgNames.Add(1)) }

// wgDevice is an interface of wireguard-go or of weir.
type wgDevice struct {
	r    *rig
	ns   *netlab.NS
	name string
	key  swarm.Key
}

func newWGDevice(r *rig, ns *netlab.NS) wgDevice {
	r.t.Helper()
	labtest.NeedTUN(r.t)
	name := newWGName()
	return wgDevice{r, ns, name, swarm.PrivateKey(name, 0)}
}

func (d wgDevice) public() string { return d.key.Public().String() }

// wg runs a subcommand of the stock wg on the device.
func (d wgDevice) wg(subcommand string, args ...string) string {
	d.r.t.Helper()
	return strings.TrimSpace(d.r.run(d.ns, "wg", append([]string{subcommand, d.name}, args...)...))
}

// keyFile writes a key where wg can read it.
func (r *rig) keyFile(key swarm.Key) string {
	r.t.Helper()
	return r.write(fmt.Sprintf("%x.key", key[:8]), key.String())
}

// wireguardGo starts the wireguard-go binary with a device that has addrs.
func (r *rig) wireguardGo(d wgDevice, port uint16, addrs ...netip.Addr) server {
	r.t.Helper()
	cmd := exec.Command(built("wireguard-go"), "-f", d.name)
	cmd.Env = []string{"LOG_LEVEL=verbose"}
	process := r.spawn(d.ns, cmd, "UAPI listener started")
	d.wg("set", "private-key", r.keyFile(d.key), "listen-port", strconv.Itoa(int(port)))
	r.must(d.ns.SetUp(d.name))
	for _, addr := range addrs {
		r.must(d.ns.AddAddrs(d.name, host(addr)))
	}
	r.eventually(d.name+" to listen", func() bool {
		return r.run(d.ns, "ss", "--udp", "--all", "--numeric", "--no-header", fmt.Sprint("sport = :", port)) != ""
	})
	return process
}

// route sends addrs into the device.
func (d wgDevice) route(addrs ...netip.Addr) {
	d.r.t.Helper()
	for _, addr := range addrs {
		d.r.must(d.ns.SetRoutes(netlab.Route{To: host(addr), Dev: d.name}))
	}
}
