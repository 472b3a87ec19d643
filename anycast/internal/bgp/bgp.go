// Package bgp announces routes through GoBGP. Only the speaker process runs it.
package bgp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"
	"golang.org/x/sys/unix"

	"weir/anycast/internal/speaker"
	"weir/internal/spec"
)

// Server is a speaker.Voice. It has no gRPC listener, and no way to the
// kernel's routing tables.
type Server struct {
	bgp       *server.BgpServer
	asn       uint32
	prepends  prepends
	hasBFD    bool // the port is ours
	neighbors map[netip.Addr]spec.Neighbor
	routes    map[netip.Prefix]speaker.Route

	mu      sync.Mutex
	history map[netip.Addr]history
}

// Open starts a server with no neighbours and no routes.
func Open(c spec.Speaker, log *slog.Logger) (*Server, error) {
	s := &Server{
		bgp: server.NewBgpServer(server.LoggerOption(log, new(slog.LevelVar))), asn: c.ASN,
		neighbors: map[netip.Addr]spec.Neighbor{}, routes: map[netip.Prefix]speaker.Route{}, history: map[netip.Addr]history{},
	}
	go s.bgp.Serve() // until Stop
	if err := s.start(c); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Server) start(c spec.Speaker) error {
	id, err := routerID(c)
	if err != nil {
		return err
	}
	global := &api.Global{Asn: c.ASN, RouterId: id.String(), ListenPort: -1}
	for _, a := range c.Listen {
		global.ListenPort, global.ListenAddresses = int32(a.Port()), append(global.ListenAddresses, a.Addr().String())
	}
	switch err := s.bgp.StartBgp(context.Background(), &api.StartBgpRequest{Global: global}); {
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("start BGP: %w; a port below 1024 needs root or CAP_NET_BIND_SERVICE", err)
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("start BGP: %w; beside another routing daemon, use kernel_table", err)
	case err != nil:
		return fmt.Errorf("start BGP: %w", err)
	}
	if err := s.assignPolicies(); err != nil {
		return fmt.Errorf("set the BGP policy: %w", err)
	}
	return s.bgp.WatchEvent(context.Background(), server.WatchEventMessageCallbacks{OnPeerUpdate: s.record}, server.WatchPeer())
}

// Apply disturbs only the sessions and routes that have changed. A fault in
// one part does not keep the others from being done.
func (s *Server) Apply(c spec.Speaker, routes []speaker.Route) error {
	return errors.Join(s.withdraw(routes), s.setPrepends(c, routes), s.announce(routes), s.setNeighbors(c.Neighbors))
}

func (s *Server) withdraw(keep []speaker.Route) error {
	for prefix, r := range s.routes {
		if slices.ContainsFunc(keep, func(k speaker.Route) bool { return k.Prefix == prefix }) {
			continue
		}
		p, err := path(r)
		if err == nil {
			err = s.bgp.DeletePath(apiutil.DeletePathRequest{Paths: []*apiutil.Path{p}})
		}
		if err != nil {
			return fmt.Errorf("withdraw %v: %w", prefix, err)
		}
		delete(s.routes, prefix)
	}
	return nil
}

func (s *Server) announce(routes []speaker.Route) error {
	for _, r := range routes {
		if reflect.DeepEqual(s.routes[r.Prefix], r) {
			continue
		}
		p, err := path(r)
		if err == nil {
			_, err = s.bgp.AddPath(apiutil.AddPathRequest{Paths: []*apiutil.Path{p}})
		}
		if err != nil {
			return fmt.Errorf("announce %v: %w", r.Prefix, err)
		}
		s.routes[r.Prefix] = r
	}
	return nil
}

// path leaves the next hop unspecified, which makes it each session's own address.
func path(r speaker.Route) (*apiutil.Path, error) {
	nlri, err := packet.NewIPAddrPrefix(r.Prefix)
	if err != nil {
		return nil, err
	}
	p := &apiutil.Path{Family: packet.RF_IPv4_UC, Nlri: nlri}
	var nextHop packet.PathAttributeInterface
	if r.Prefix.Addr().Is4() {
		nextHop, err = packet.NewPathAttributeNextHop(netip.IPv4Unspecified())
	} else {
		p.Family = packet.RF_IPv6_UC
		nextHop, err = packet.NewPathAttributeMpReachNLRI(p.Family, []packet.PathNLRI{{NLRI: nlri}}, netip.IPv6Unspecified())
	}
	if r.Draining { // RFC 8326
		r.LocalPref = 0
		if tag := uint32(packet.COMMUNITY_PLANNED_SHUT); !slices.Contains(r.Communities, tag) {
			r.Communities = append(slices.Clone(r.Communities), tag)
		}
	}
	p.Attrs = append(p.Attrs, packet.NewPathAttributeOrigin(packet.BGP_ORIGIN_ATTR_TYPE_IGP), nextHop, packet.NewPathAttributeLocalPref(r.LocalPref))
	if r.MED != nil {
		p.Attrs = append(p.Attrs, packet.NewPathAttributeMultiExitDisc(*r.MED))
	}
	if len(r.Communities) > 0 {
		p.Attrs = append(p.Attrs, packet.NewPathAttributeCommunities(r.Communities))
	}
	var large []*packet.LargeCommunity
	for _, c := range r.LargeCommunities {
		large = append(large, packet.NewLargeCommunity(c[0], c[1], c[2]))
	}
	if len(large) > 0 {
		p.Attrs = append(p.Attrs, packet.NewPathAttributeLargeCommunities(large))
	}
	return p, err
}

// Close ends each session with a Cease, which takes its routes with it.
func (s *Server) Close() { s.bgp.Stop() }

// checkBFDPort fails if another BFD daemon runs here. GoBGP would share the
// port with it, and one of the two would miss its packets.
func checkBFDPort() error {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: server.BfdServerPort})
	if err != nil {
		return fmt.Errorf("start BFD: %w; beside another routing daemon, use kernel_table", err)
	}
	return conn.Close()
}
