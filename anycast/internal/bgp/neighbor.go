package bgp

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"weir/internal/spec"
	"weir/internal/stats"
)

func (s *Server) setNeighbors(want []spec.Neighbor) (err error) {
	for address, n := range s.neighbors {
		if slices.Contains(want, n) {
			continue
		}
		if err := s.bgp.DeletePeer(context.Background(), &api.DeletePeerRequest{Address: address.String()}); err != nil {
			return fmt.Errorf("remove neighbor %v: %w", address, err)
		}
		delete(s.neighbors, address)
		s.mu.Lock()
		delete(s.history, address)
		s.mu.Unlock()
	}
	for _, n := range want {
		if _, exists := s.neighbors[n.Address]; exists {
			continue
		}
		if failure := s.addNeighbor(n); failure != nil {
			err = errors.Join(err, fmt.Errorf("add neighbor %v: %w", n.Address, failure))
		}
	}
	return err
}

func (s *Server) addNeighbor(n spec.Neighbor) error {
	if n.BFDInterval > 0 && !s.hasBFD {
		if err := checkBFDPort(); err != nil {
			return err
		}
		s.hasBFD = true
	}
	s.mu.Lock()
	s.history[n.Address] = history{since: time.Now()}
	s.mu.Unlock()
	if err := s.bgp.AddPeer(context.Background(), &api.AddPeerRequest{Peer: peer(n)}); err != nil {
		return err
	}
	s.neighbors[n.Address] = n
	return nil
}

// peer offers no graceful restart: a router that kept the routes of a dead
// node would drop its share of the traffic.
func peer(n spec.Neighbor) *api.Peer {
	family := &api.Family{Afi: api.Family_AFI_IP, Safi: api.Family_SAFI_UNICAST}
	if n.Address.Is6() {
		family.Afi = api.Family_AFI_IP6
	}
	hold := uint64(n.HoldTime / time.Second)
	p := &api.Peer{
		Conf:      &api.PeerConf{NeighborAddress: n.Address.String(), PeerAsn: n.ASN, AuthPassword: n.Password},
		Transport: &api.Transport{RemotePort: uint32(n.Port), PassiveMode: n.Passive},
		AfiSafis:  []*api.AfiSafi{{Config: &api.AfiSafiConfig{Family: family, Enabled: true}}},
		// By default GoBGP dials every 120 s, and idles for 30 s after a reset.
		Timers: &api.Timers{Config: &api.TimersConfig{HoldTime: hold, KeepaliveInterval: hold / 3, ConnectRetry: 2, IdleHoldTimeAfterReset: 1}},
	}
	if n.LocalAddress.IsValid() {
		p.Transport.LocalAddress = n.LocalAddress.String()
	}
	if n.TTLSecurity {
		p.TtlSecurity = &api.TtlSecurity{Enabled: true, TtlMin: 256 - uint32(n.Hops)}
	} else if n.Hops > 1 {
		p.EbgpMultihop = &api.EbgpMultihop{Enabled: true, MultihopTtl: uint32(n.Hops)}
	}
	if us := uint32(n.BFDInterval.Microseconds()); us > 0 {
		p.Bfd = &api.BfdPeerConfig{Enabled: true, DesiredMinimumTxInterval: us, RequiredMinimumReceive: us, DetectionMultiplier: uint32(n.BFDMultiplier)}
	}
	return p
}

// history is what GoBGP tells of a session only as it happens.
type history struct {
	up        bool
	since     time.Time
	lastError string
}

func (s *Server) record(e *apiutil.WatchEventMessage_PeerEvent, at time.Time) {
	state := e.Peer.State
	s.mu.Lock()
	defer s.mu.Unlock()
	h, known := s.history[state.NeighborAddress]
	if !known || e.Type != apiutil.PEER_EVENT_STATE {
		return
	}
	if up := state.SessionState == packet.BGP_FSM_ESTABLISHED; up != h.up {
		h.up, h.since = up, at
	}
	if state.SessionState == packet.BGP_FSM_IDLE && state.DisconnectMessage != "" {
		h.lastError = state.DisconnectMessage[:min(len(state.DisconnectMessage), 300)]
	}
	s.history[state.NeighborAddress] = h
}

// Neighbors describes the sessions, ordered by address.
func (s *Server) Neighbors() (list []stats.Neighbor) {
	bfd := map[string]string{}
	s.bgp.ListBfdPeer(context.Background(), func(address string, p *api.BfdPeerState) {
		bfd[address] = word(p.GetSessionState().String(), "BFD_SESSION_STATE_")
	})
	_ = s.bgp.ListPeer(context.Background(), &api.ListPeerRequest{}, func(p *api.Peer) { // fails only once stopped
		address, _ := netip.ParseAddr(p.GetConf().GetNeighborAddress())
		s.mu.Lock()
		h := s.history[address]
		s.mu.Unlock()
		n := stats.Neighbor{
			Address: address, ASN: p.GetConf().GetPeerAsn(), State: word(p.GetState().GetSessionState().String(), "SESSION_STATE_"),
			Since: h.since, BFD: "off", LastError: h.lastError,
		}
		if state, on := bfd[address.String()]; on {
			n.BFD = state
		}
		list = append(list, n)
	})
	slices.SortFunc(list, func(a, b stats.Neighbor) int { return a.Address.Compare(b.Address) })
	return list
}

func word(constant, prefix string) string {
	return strings.ToLower(strings.TrimPrefix(constant, prefix))
}
