package lab

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/internal/pop"
)

// POP is Demo for a point of presence: a BIRD 2 router that spreads clients
// over three nodes, which are drained, cut off and killed. It runs "self demo --pop".
func POP(ctx context.Context, self string, out io.Writer) error {
	if _, err := pop.FindBIRD(); err != nil {
		return fmt.Errorf("this demo needs a router: %w", err)
	}
	return isolate(ctx, out, performPOP, self, "demo", "--pop")
}

// popShow is that demo as it plays.
type popShow struct {
	*pop.POP
	printer
	clients  []*pop.Client
	noTunnel error // why there is none
}

func performPOP(ctx context.Context, out io.Writer) error {
	// Some scenes wait for a long time, and the kernel clears up all that we started.
	defer context.AfterFunc(ctx, func() { os.Exit(1) })()
	began := time.Now()
	s := popShow{printer: printer{out}}
	err := netlab.Furnish()
	if err == nil {
		err = os.Mkdir(dir, 0o700)
	}
	if err == nil {
		s.POP, err = pop.New(dir, 3)
	}
	if err != nil {
		return fmt.Errorf("set up the demo: %w", err)
	}
	defer s.Close()
	for _, scene := range []func() error{s.start, s.announce, s.spread, s.drain, s.cut, s.kill} {
		if err := scene(); err != nil {
			return err
		}
	}
	s.heading("Done in %.1f s. Nothing is left behind.", time.Since(began).Seconds())
	return nil
}

func (s *popShow) start() error {
	fmt.Fprintln(s.out, "Six throwaway network namespaces, with no link to this machine's network")
	s.line("clients  ──  BIRD router, with ECMP and BFD  ══  3 weir nodes, all %v  ══  3 backends", pop.VIP4)
	if _, err := s.Serve(pop.Backends...); err != nil {
		return err
	}
	if _, err := s.StartRouter(func(*pop.Node, int) string { return pop.Dialled + " bfd on;" }); err != nil {
		return err
	}
	tunnel, err := s.Tunnel()
	if err != nil {
		return err
	}
	if s.noTunnel = unix.Access("/dev/net/tun", unix.R_OK|unix.W_OK); s.noTunnel != nil {
		tunnel = ""
	}
	for _, n := range s.Nodes {
		anycast := fmt.Sprintf("[anycast]\nprefixes = [%q, %q]\ndrain_delay = \"1s\"\ndrain_quiet = \"1s\"\n", pop.VIP4, pop.VIP6)
		if err := n.Configure("[node]\nworkers = 1\n" + pop.Service(2*time.Second) + tunnel + anycast + n.Neighbors(", bfd = true")); err != nil {
			return err
		}
		if err := n.Start("/proc/self/exe"); err != nil { // the binary's own path may lie under /run
			return err
		}
	}
	return nil
}

// command shows a weir command and what it prints.
func (s *popShow) command(n *pop.Node, args ...string) error {
	s.line("%v$ weir %s", n, strings.Join(args, " "))
	out, err := n.Weir.Run(args...)
	for line := range strings.Lines(out) {
		if line = strings.TrimSpace(line); line != "" {
			s.line("  %s", line)
		}
	}
	return err
}

func (s *popShow) announce() error {
	s.heading("BGP: each node announces its addresses once its backends answer")
	for _, n := range s.Nodes {
		if err := n.AwaitBFD(); err != nil {
			return err
		}
	}
	if _, err := s.AwaitPaths(pop.VIP4, s.Nodes...); err != nil {
		return err
	}
	return s.command(s.Nodes[0], "anycast", "list")
}

func (s *popShow) bars() {
	for i, count := range s.Spread(s.clients) {
		s.bar(s.Nodes[i].String(), count, len(s.clients), "clients")
	}
}

func (s *popShow) spread() (err error) {
	const clients = 120
	s.heading("ECMP: the router spreads %d clients over the nodes", clients)
	if s.clients, err = s.Connect(pop.VIP4, clients); err == nil {
		s.bars()
	}
	return err
}

func (s *popShow) drain() error {
	n := s.Nodes[0]
	s.heading("Drain: %v leaves under numbered requests", n)
	stop := pop.Load(s.clients)
	err := s.command(n, "node", "drain", "--reason", "demo", "--wait")
	r, failure := stop()
	if err != nil {
		return err
	} else if failure != nil {
		return failure
	}
	s.bars()
	s.line("%s requests, %d lost; %d clients changed node, and none changed backend", commas(r.Sent), r.Lost, r.Rerouted)
	if err := s.command(n, "node", "enable"); err != nil {
		return err
	}
	_, err = s.AwaitPaths(pop.VIP4, s.Nodes...)
	return err
}

func (s *popShow) cut() error {
	n := s.Nodes[1]
	s.heading("Cut: the link to %v goes silent; BFD's deadline is %d ms", n, pop.BFDDeadline.Milliseconds())
	mend, err := n.Cut()
	if err != nil {
		return err
	}
	took, err := s.AwaitPaths(pop.VIP4, s.Others(n)...)
	if err != nil {
		return err
	}
	s.line("the router dropped the node after %d ms", took.Milliseconds())
	if err := mend(); err != nil {
		return err
	}
	if took, err = s.AwaitPaths(pop.VIP4, s.Nodes...); err == nil {
		s.line("mended, it was back after %.1f s", took.Seconds())
	}
	return err
}

func (s *popShow) kill() (err error) {
	n := s.Nodes[2]
	var peer *pop.Peer
	if s.noTunnel != nil {
		s.heading("kill -9 on %v; WireGuard is left out, as it needs a TUN device (%v)", n, s.noTunnel)
	} else {
		if peer, err = s.ConnectPeer(); err != nil {
			return err
		}
		if n, err = peer.Node(s.Nodes); err != nil {
			return err
		}
		s.heading("kill -9 on %v, which ends a wireguard-go client's tunnel", n)
	}
	n.Weir.Signal(syscall.SIGKILL)
	took, err := s.AwaitPaths(pop.VIP4, s.Others(n)...)
	if err != nil {
		return err
	}
	s.line("the router dropped the node after %d ms", took.Milliseconds())
	if _, err := pop.Load(s.clients)(); err != nil {
		return err
	}
	s.bars()
	if peer == nil {
		return nil
	}
	s.line("only the dead node had the session's keys; WireGuard shakes hands again after 15 s of silence")
	gap, err := peer.AwaitReply()
	if err != nil {
		return err
	}
	if n, err = peer.Node(s.Others(n)); err == nil {
		s.line("the client, unchanged, was back through %v after %.1f s", n, (took + gap).Seconds())
	}
	return err
}
