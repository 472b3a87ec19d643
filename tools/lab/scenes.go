package lab

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

// show is the demo as it plays.
type show struct {
	stage
	printer
}

func perform(ctx context.Context, out io.Writer) error {
	began := time.Now()
	s := show{printer: printer{out}}
	if err := s.play(ctx); err != nil {
		return err
	}
	s.heading("Done in %.1f s. Nothing was lost, and nothing is left behind.", time.Since(began).Seconds())
	return nil
}

func (s *show) play(ctx context.Context) error {
	defer s.close()
	if err := s.build(); err != nil {
		return fmt.Errorf("set up the demo: %w", err)
	}
	for _, scene := range []func(context.Context) error{s.introduce, s.dns, s.quic, s.spread, s.moves, s.tunnel} {
		if err := scene(ctx); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (s *show) introduce(context.Context) error {
	status, err := node.Ask[node.Status](s.weir, "status")
	if err != nil {
		return err
	}
	fmt.Fprintln(s.out, "Three throwaway network namespaces, with no link to this machine's network")
	s.line("clients %s  ──  weir %s  ──  backends %s to %s", site.V4.Clients[0], site.V4.VIPs[0], site.V4.Backends[0], site.V4.Backends[2])
	xdp := ""
	for _, dev := range status.Interfaces {
		xdp = ", XDP in " + dev.XDPMode + " mode"
	}
	s.line("%d workers, %s engine, %s steering%s", len(status.Workers), status.Engine, status.Steering, xdp)
	for i, f := range status.Fallbacks {
		s.line("fell back from %s to %s", f.Feature, f.Using)
		if next := i + 1; next == len(status.Fallbacks) || status.Fallbacks[next].Cause != f.Cause {
			s.line("  (%s)", f.Cause)
		}
	}
	return nil
}

func (s *show) dns(ctx context.Context) error {
	const queries = 2000
	s.heading("DNS: %s queries, each from a new port, to backends weighted 1:1:2", commas(queries))
	answers := map[string]int{}
	for i := range queries {
		backend, err := resolve(ctx, fmt.Sprintf("host%d.example.", i))
		if err != nil {
			return err
		}
		answers[backend]++
	}
	for _, addr := range site.V4.Backends {
		s.bar(addr.String(), answers[addr.String()], queries, "answers")
	}
	return nil
}

func (s *show) quic(ctx context.Context) error {
	const connections, size = 24, 1 << 20
	s.heading("QUIC: %d connections each upload 1 MiB, fetch it back and compare", connections)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4)
	for range connections {
		group.Go(func() error {
			socket, err := s.Clients.ListenUDP(netip.AddrPortFrom(site.V4.Clients[0], 0))
			if err != nil {
				return err
			}
			defer socket.Close()
			return s.identity.Transfer(ctx, socket, vip(quicPort), size)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	backends, err := node.Ask[[]node.Backend](s.weir, "backend", "list", "--service", "quic")
	if err != nil {
		return err
	}
	for i, b := range backends {
		s.bar(site.V4.Backends[i].String(), b.Flows, connections, "connections")
	}
	return nil
}

func (s *show) spread(context.Context) error {
	status, err := node.Ask[node.Status](s.weir, "status")
	if err != nil {
		return err
	}
	s.heading("Workers: each flow has one owner; %s of %s packets had to be handed to it", commas(status.Handoffs), commas(status.In.Packets))
	for _, w := range status.Workers {
		s.bar(fmt.Sprintf("worker %d", w.ID), w.Flows, status.Flows, "flows")
	}
	return nil
}

func (s *show) moves(ctx context.Context) error {
	const clients, duration = 32, 3 * time.Second
	s.heading("Moves: the buckets of %d busy flows change workers for %v", clients, duration)
	var flows []*numbered.Flow
	for range clients {
		flow, err := s.open(vip(echoPort), numbered.Shape{Size: 200, Window: 4})
		if err != nil {
			return err
		}
		flows = append(flows, flow)
	}
	listed, err := node.Ask[[]node.Flow](s.weir, "flow", "list", "--service", "echo")
	if err != nil {
		return err
	}
	owners := map[int]int{}
	for _, f := range listed {
		owners[f.Bucket] = f.Worker
	}
	return s.moveUnder(ctx, flows, owners, duration)
}

// moveUnder keeps moving the buckets in owners while flows run.
func (s *show) moveUnder(ctx context.Context, flows []*numbered.Flow, owners map[int]int, duration time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, duration)
	defer cancel()
	stop := numbered.Start(ctx, flows...)
	defer stop()
	moves := 0
	for ctx.Err() == nil {
		for bucket, worker := range owners {
			owners[bucket] = (worker + 1) % workers
			if err := s.weir.Move(bucket, owners[bucket]); err != nil {
				return err
			}
			moves++
		}
	}
	r := stop()
	s.line("%s moves under %s numbered datagrams", commas(moves), commas(r.Sent))
	s.line("%d lost, %d duplicated, %d reordered, %d changes of source port", r.Lost, r.Duplicated, r.Reordered, r.Rerouted)
	return r.Err()
}
