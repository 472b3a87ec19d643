package workload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"

	"weir/internal/netlab"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/rig"
	"weir/tools/internal/swarm"
)

// stream is tunnel-bulk: iperf3 between a wireguard-go client and the backend.
// All three run on the load's CPU.
func stream(down bool) func(context.Context, *trial) (sampler, error) {
	return func(ctx context.Context, t *trial) (sampler, error) {
		if _, err := t.startGateway(ctx, 1); err != nil {
			return nil, err
		}
		backend := netip.PrefixFrom(rig.Backend, 32)
		client, err := contestant.StartTunnel(ctx,
			contestant.Host{NS: t.rig.Clients, Binaries: t.Binaries, CPUs: []int{t.LoadCPU}},
			contestant.Spec{Name: "the client", Program: contestant.WireGuardGo},
			contestant.Tunnel{
				PrivateKey: swarm.PrivateKey(peerSeed, 0), Port: tunnelPort, Address: netip.PrefixFrom(peerAddress(0), 32),
				Peers: []contestant.Peer{{PublicKey: gatewayKey.Public(), Allowed: backend, Endpoint: gatewayOuter}},
			})
		if err != nil {
			return nil, err
		}
		t.onClose(client.Close)
		port := rig.Port
		return func(ctx context.Context) (report.Sample, error) {
			port++ // the last window's sockets may linger
			return t.measureStream(ctx, uint16(port), down)
		}, t.rig.Clients.SetRoutes(netlab.Route{To: backend.String(), Dev: client.Interface})
	}
}

func (t *trial) measureStream(ctx context.Context, port uint16, down bool) (report.Sample, error) {
	sender, receiver := t.rig.Clients, t.rig.Backends
	client := []string{"--client", rig.Backend.String(), "--time", "0", "--zerocopy"}
	if down {
		sender, receiver, client = receiver, sender, append(client, "--reverse")
	}
	// A megabyte shows that the control messages are over and the stream runs.
	flowing := func(s tcpState) bool { return s.received > 1<<20 }
	stopServer, err := t.iperf(ctx, t.rig.Backends, port, t.rig.Backends, func(s tcpState) bool { return s.sockets > 0 }, "--server")
	if err != nil {
		return nil, err
	}
	defer stopServer()
	stopClient, err := t.iperf(ctx, t.rig.Clients, port, receiver, flowing, client...)
	if err != nil {
		return nil, err
	}
	defer stopClient()

	return t.measure(func(d time.Duration) (load.Tally, error) {
		sent0, err1 := readTCP(sender, port)
		got0, err2 := readTCP(receiver, port)
		time.Sleep(d)
		got, err3 := readTCP(receiver, port)
		sent, err4 := readTCP(sender, port)
		delivered := got.received - got0.received
		return load.Tally{Delivered: delivered, Sent: delivered + sent.resent - sent0.resent}, errors.Join(err1, err2, err3, err4)
	})
}

// iperf starts iperf3 in ns, and waits until the sockets of watched are ready.
func (t *trial) iperf(ctx context.Context, ns *netlab.NS, port uint16, watched *netlab.NS, ready func(tcpState) bool, args ...string) (stop func(), err error) {
	var output bytes.Buffer
	cmd := exec.Command("iperf3", slices.Concat(args, []string{"-4", "--interval", "0", "--port", fmt.Sprint(port)})...)
	cmd.Stderr = &output
	p, err := ns.Start(cmd, netlab.OnCPUs(t.LoadCPU))
	if err != nil {
		return nil, err
	}
	stop = func() { _ = p.Stop(syscall.SIGKILL) } // it has nothing to save
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	for ; ; time.Sleep(10 * time.Millisecond) {
		state, err := readTCP(watched, port)
		if err == nil && ready(state) {
			return stop, nil
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			stop()
			return nil, fmt.Errorf("wait for iperf3 %s: %w %s", args[0], err, output.Bytes())
		}
	}
}

// tcpState sums up the TCP sockets of one port, in bytes of payload.
type tcpState struct {
	sockets          int
	received, resent uint64
}

func readTCP(ns *netlab.NS, port uint16) (state tcpState, err error) {
	err = ns.Do(func() error {
		sockets, err := netlink.SocketDiagTCPInfo(syscall.AF_INET)
		for _, s := range sockets {
			if id := s.InetDiagMsg.ID; s.TCPInfo != nil && (id.SourcePort == port || id.DestinationPort == port) {
				state.sockets++
				state.received += s.TCPInfo.Bytes_received
				state.resent += s.TCPInfo.Bytes_retrans
			}
		}
		return err
	})
	return state, err
}
