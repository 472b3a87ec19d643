package workload

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"weir/internal/clock"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/report"
	"weir/tools/bench/internal/rig"
	"weir/tools/bench/internal/sink"
	"weir/tools/internal/swarm"
)

const (
	// Each tick sends probesPerTick probes, to flows and peers in turn. That
	// reaches every one of 1,024 buckets about five times a second.
	probeTick     = time.Millisecond
	probesPerTick = 6
	// probeStride is prime, and scatters the probes over the flows and peers.
	probeStride = 7919
)

// crowded is a node with many peers and ten times as many flows.
type crowded struct {
	*gateway
	flows         int
	relay, tunnel load.Path
	wire          *load.Wire
	far           *sink.Sink
}

// upgradePause times probes while a crowded node is upgraded.
func upgradePause(ctx context.Context, t *trial) (sampler, error) {
	c := &crowded{gateway: &gateway{trial: t}, flows: 10 * t.spec.Peers}
	if err := c.start(ctx); err != nil {
		return nil, err
	}
	flow, payload := -1, make([]byte, smallSize)
	opening := t.loop(load.NewStock(c.wire, func(dst []byte) []byte {
		flow++
		return c.relay.Frame(dst, flow, payload)
	}), c.far.Packets)
	if err := t.onLoadCPU(func() error {
		_, err := opening.Packets(c.flows, time.Minute)
		return err
	}); err != nil {
		return nil, err
	}
	return c.measureUpgrade, c.connect(ctx)
}

func (c *crowded) start(ctx context.Context) (err error) {
	if c.swarm, err = swarm.New(peerSeed, c.spec.Peers, gatewayKey.Public()); err != nil {
		return err
	}
	tunnel := contestant.Tunnel{PrivateKey: gatewayKey, Port: tunnelPort, Address: gatewayAddress}
	for i := range c.swarm.Len() {
		tunnel.Peers = append(tunnel.Peers, contestant.Peer{PublicKey: c.swarm.PublicKey(i), Allowed: netip.PrefixFrom(peerAddress(i), 32)})
	}
	relay := contestant.Relay{Listen: netip.AddrPortFrom(rig.Front, rig.Port)}
	for i := range manyBackends {
		relay.Backends = append(relay.Backends, netip.AddrPortFrom(load.Offset(rig.Pool.Addr(), i+1), rig.Port))
	}
	if err := c.trial.start(1, func(h contestant.Host) (*contestant.Running, error) {
		return contestant.StartBoth(ctx, h, c.spec, relay, tunnel)
	}); err != nil {
		return err
	}
	var errs [4]error
	c.relay, errs[0] = c.rig.Path(rig.Port)
	c.tunnel, errs[1] = c.rig.Path(tunnelPort)
	c.far, errs[2] = c.echoes()
	c.wire, errs[3] = c.trial.wire(c.rig.Clients, c.relay)
	if c.conn, err = c.rig.Clients.DialUDP(gatewayOuter); err == nil {
		c.onClose(func() { c.conn.Close() })
	}
	return errors.Join(append(errs[:], err)...)
}

// probe is a round trip of a flow, or a peer's packet that the node routes back
// to the clients. Both end at the same sink.
func (c *crowded) probe(number int) error {
	payload := make([]byte, smallSize)
	binary.NativeEndian.PutUint32(payload, uint32(number))
	frame := c.relay.Frame(nil, number*probeStride%c.flows, payload)
	if number%2 == 0 {
		peer := number / 2 * probeStride % c.swarm.Len()
		inner := load.Packet(nil, netip.AddrPortFrom(peerAddress(peer), rig.Port), netip.AddrPortFrom(rig.Client, rig.Port), payload)
		frame = c.tunnel.Frame(nil, peer, c.swarm.Seal(nil, peer, inner))
	}
	return c.wire.Send(frame, len(frame))
}

func (c *crowded) measureUpgrade(ctx context.Context) (report.Sample, error) {
	var sent []time.Duration
	probeUntil := func(done func() bool) error {
		for ; !done() && len(sent)+probesPerTick < sink.MaxNumber; time.Sleep(probeTick) {
			for range probesPerTick {
				sent = append(sent, clock.Now())
				if err := c.probe(len(sent)); err != nil {
					return err
				}
			}
		}
		return nil
	}
	began, upgraded := time.Now(), make(chan error, 1)
	go func() { upgraded <- c.device.Upgrade(ctx, c.Binaries[contestant.Weir]) }()
	err := probeUntil(func() bool { return len(upgraded) > 0 })
	if err = errors.Join(err, <-upgraded); err != nil {
		return nil, err
	}
	ended := time.Now()
	if err := probeUntil(func() bool { return time.Since(ended) > time.Second }); err != nil {
		return nil, err
	}
	time.Sleep(warmUp)
	status, err := c.device.Status(ctx)

	var micros []float64
	worst, worstAt := time.Duration(0), time.Duration(0)
	for i, at := range sent {
		if delay := c.far.Arrival(i+1) - at; delay >= 0 {
			micros = append(micros, float64(delay)/float64(time.Microsecond))
			if delay > worst {
				worst, worstAt = delay, at-sent[0]
			}
		}
	}
	if len(micros) == 0 {
		return nil, errors.New("no probe arrived")
	}
	fmt.Fprintf(c.Progress, "%s: upgraded in %.2f s; the longest wait, %.1f ms, began at %.2f s\n",
		c.spec.Name, ended.Sub(began).Seconds(), 1e3*worst.Seconds(), worstAt.Seconds())
	slices.Sort(micros)
	return report.Sample{
		report.P50: report.Percentile(micros, 500), report.P999: report.Percentile(micros, 999), report.Longest: micros[len(micros)-1],
		report.Loss: 1 - float64(len(micros))/float64(len(sent)), report.Startup: ended.Sub(began).Seconds(),
		report.Held: float64(status.Flows), report.HeldPeers: float64(c.swarm.Len()),
	}, err
}
