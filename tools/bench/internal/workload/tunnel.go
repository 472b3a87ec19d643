package workload

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/rig"
	"weir/tools/bench/internal/sink"
	"weir/tools/internal/swarm"
)

const (
	tunnelPort = 51820
	peerSeed   = "peers"
	// maxStock bounds the packets that are encrypted ahead, to about 800 MB.
	maxStock = 4_000_000
)

var (
	gatewayKey     = swarm.PrivateKey("gateway", 0)
	gatewayAddress = netip.MustParsePrefix("10.64.0.1/10")
	gatewayOuter   = netip.AddrPortFrom(rig.Front, tunnelPort)
)

// peerAddress is the inner address of a peer.
func peerAddress(peer int) netip.Addr { return load.Offset(gatewayAddress.Addr(), peer+1) }

// gateway is a contestant with a swarm of peers.
type gateway struct {
	*trial
	swarm *swarm.Swarm
	conn  *net.UDPConn // for handshakes

	connected    time.Time
	handshakeCPU time.Duration
}

// startGateway starts the contestant with its peers, none of them connected.
func (t *trial) startGateway(ctx context.Context, cpus int) (*swarm.Swarm, error) {
	peers, err := swarm.New(peerSeed, t.spec.Peers, gatewayKey.Public())
	if err != nil {
		return nil, err
	}
	job := contestant.Tunnel{PrivateKey: gatewayKey, Port: tunnelPort, Address: gatewayAddress}
	for i := range peers.Len() {
		job.Peers = append(job.Peers, contestant.Peer{PublicKey: peers.PublicKey(i), Allowed: netip.PrefixFrom(peerAddress(i), 32)})
	}
	return peers, t.start(cpus, func(h contestant.Host) (*contestant.Running, error) {
		return contestant.StartTunnel(ctx, h, t.spec, job)
	})
}

func (t *trial) connectedGateway(ctx context.Context, cpus int) (g *gateway, err error) {
	g = &gateway{trial: t}
	if g.swarm, err = t.startGateway(ctx, cpus); err != nil {
		return nil, err
	}
	if g.conn, err = t.rig.Clients.DialUDP(gatewayOuter); err != nil {
		return nil, err
	}
	t.onClose(func() { g.conn.Close() })
	return g, g.connect(ctx)
}

// connect gives every peer new keys, and notes what that cost the device.
func (g *gateway) connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, device.RekeyAttemptTime+device.RekeyAfterTime/2)
	defer cancel()
	g.connected = time.Now()
	before, err1 := g.cpuTime()
	err2 := g.onLoadCPU(func() error { return g.swarm.Connect(ctx, g.conn) })
	after, err3 := g.cpuTime()
	g.handshakeCPU = after - before
	if err := errors.Join(err1, err2, err3); err != nil {
		return fmt.Errorf("shake hands: %w", err)
	}
	fmt.Fprintf(g.Progress, "%s: %d peers connected in %.1f s\n", g.spec.Name, g.swarm.Len(), time.Since(g.connected).Seconds())
	return nil
}

// smallPackets is tunnel-small: each peer in turn, from a port of its own,
// sends a packet to the backend.
func (t *trial) smallPackets(ctx context.Context, cpus int, measure func(driver) (report.Sample, error)) (sampler, error) {
	g, err := t.connectedGateway(ctx, cpus)
	if err != nil {
		return nil, err
	}
	path, err := t.rig.Path(tunnelPort)
	if err != nil {
		return nil, err
	}
	far, err1 := t.sink(t.rig.Backends, sink.CountTC)
	wire, err2 := t.wire(t.rig.Clients, path)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	stock := load.NewStock(wire, g.sealer(path))
	loop := t.loop(stock, far.Packets)

	// A first round moves every peer to its own port, and hints at the rate.
	began := time.Now()
	first, err := loop.Packets(max(g.swarm.Len(), 10_000), 20*time.Second)
	rate := float64(first.Delivered) / time.Since(began).Seconds()
	return func(ctx context.Context) (report.Sample, error) {
		if time.Since(g.connected)+t.Duration+5*time.Second > device.RejectAfterTime {
			stock.Discard()
			if err := g.connect(ctx); err != nil {
				return nil, err
			}
		}
		stock.Fill(min(int(2*rate*(warmUp+t.Duration).Seconds()), maxStock))
		s, err := measure(loop.For)
		if err != nil {
			return nil, err
		}
		rate = max(rate, s[report.Throughput]/t.unit.each)
		s[report.Held], s[report.Startup], s[report.HandshakeCPU] = float64(g.swarm.Len()), t.device.Startup.Seconds(), g.handshakeCPU.Seconds()
		memory, err := meter.ReadMemory(t.device.PID())
		addMemory(s, memory)
		return s, err
	}, err
}

// sealer appends a frame of each peer in turn.
func (g *gateway) sealer(path load.Path) func(dst []byte) []byte {
	var (
		peer          int
		inner, sealed []byte
		payload       = make([]byte, smallSize-load.Headers)
	)
	return func(dst []byte) []byte {
		peer = (peer + 1) % g.swarm.Len()
		inner = load.Packet(inner[:0], netip.AddrPortFrom(peerAddress(peer), rig.Port), netip.AddrPortFrom(rig.Backend, rig.Port), payload)
		sealed = g.swarm.Seal(sealed[:0], peer, inner)
		return path.Frame(dst, peer, sealed)
	}
}

func tunnelRate(ctx context.Context, t *trial) (sampler, error) {
	return t.smallPackets(ctx, 1, func(drive driver) (report.Sample, error) { return t.measure(drive) })
}

func tunnelSyscalls(cpus int) func(context.Context, *trial) (sampler, error) {
	return func(ctx context.Context, t *trial) (sampler, error) {
		return t.smallPackets(ctx, cpus, t.measureSyscalls)
	}
}
