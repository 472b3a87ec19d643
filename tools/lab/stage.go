package lab

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/quicfile"
	"weir/tools/internal/site"
)

const (
	workers  = 2
	dnsPort  = 53
	quicPort = 443
	echoPort = 7

	// dir is on the tmpfs that netlab.Furnish mounts.
	dir = "/run/demo"
)

// stage is the network, the servers and the daemon of the demo.
type stage struct {
	site.Site
	weir     *node.Node
	identity *quicfile.Identity
	keys     tunnelKeys
	noTunnel error // why there is none
	undo     []func()
}

func (s *stage) later(f func()) { s.undo = append(s.undo, f) }

func (s *stage) close() {
	for _, f := range slices.Backward(s.undo) {
		f()
	}
}

func (s *stage) build() error {
	for _, step := range []func() error{netlab.Furnish, s.wire, s.startBackends, s.startWeir} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// wire makes our own namespace the clients', so that any goroutine can be one.
func (s *stage) wire() (err error) {
	if s.Clients, err = netlab.Current(); err != nil {
		return err
	}
	s.later(s.Clients.Close)
	for _, ns := range []**netlab.NS{&s.Node, &s.Backends} {
		if *ns, err = netlab.New(); err != nil {
			return err
		}
		s.later((*ns).Close)
	}
	return s.Wire()
}

func (s *stage) startBackends() (err error) {
	if s.identity, err = quicfile.NewIdentity(); err != nil {
		return err
	}
	for _, addr := range site.V4.Backends {
		for _, start := range []func(netip.Addr) (func(), error){s.serveDNS, s.serveQUIC, s.serveEcho} {
			stop, err := start(addr)
			if err != nil {
				return fmt.Errorf("start backend %s: %w", addr, err)
			}
			s.later(stop)
		}
	}
	return nil
}

func (s *stage) serveQUIC(addr netip.Addr) (stop func(), err error) {
	socket, err := s.Backends.ListenUDP(netip.AddrPortFrom(addr, quicPort))
	if err != nil {
		return nil, err
	}
	return s.identity.Serve(socket)
}

func (s *stage) serveEcho(addr netip.Addr) (stop func(), err error) {
	echo, err := numbered.Listen(s.Backends, netip.AddrPortFrom(addr, echoPort))
	if err != nil {
		return nil, err
	}
	return echo.Close, nil
}

// open starts a numbered flow, and waits for its first reply.
func (s *stage) open(to netip.AddrPort, shape numbered.Shape) (*numbered.Flow, error) {
	conn, err := s.Clients.DialUDP(to)
	if err != nil {
		return nil, err
	}
	s.later(func() { _ = conn.Close() })
	flow := numbered.NewFlow(conn, shape)
	return flow, flow.Exchange(1).Err()
}

func vip(port uint16) netip.AddrPort { return netip.AddrPortFrom(site.V4.VIPs[0], port) }

// config leaves offload and rebalancing off: the demo is about the workers,
// and makes its own moves.
func config() string {
	var b strings.Builder
	fmt.Fprintf(&b, "[node]\nworkers = %d\ninterfaces = [%q]\noffload = \"off\"\nrebalance = false\n", workers, site.Front)
	for _, service := range []struct {
		name, protocol string
		port           uint16
	}{{"dns", "dns", dnsPort}, {"quic", "quic", quicPort}, {"echo", "udp", echoPort}} {
		fmt.Fprintf(&b, "[[service]]\nname = %q\nprotocol = %q\nlisten = %q\nbackends = [", service.name, service.protocol, vip(service.port))
		for i, addr := range site.V4.Backends {
			fmt.Fprintf(&b, "{ address = %q, weight = %d }, ", netip.AddrPortFrom(addr, service.port), 1+i/2)
		}
		b.WriteString("]\n")
	}
	return b.String()
}

func (s *stage) startWeir() (err error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	tunnel, err := s.prepareTunnel()
	if err != nil {
		return err
	}
	const file = dir + "/weir.toml"
	if err := os.WriteFile(file, []byte(config()+tunnel), 0o600); err != nil {
		return err
	}
	// The binary's own path may lie under /run, which is covered now.
	s.weir, err = node.Start(s.Node, node.Config{Binary: "/proc/self/exe", Dir: dir, Args: []string{"-c", file}})
	if err != nil {
		return err
	}
	s.later(func() { _ = s.weir.Stop(syscall.SIGTERM) })
	return nil
}
