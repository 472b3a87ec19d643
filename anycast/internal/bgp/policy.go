package bgp

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"

	"github.com/osrg/gobgp/v4/api"

	"weir/anycast/internal/speaker"
	"weir/internal/spec"
)

// prepends is what the export policy depends on. Prepending is done there and
// for eBGP alone, since an iBGP neighbour takes its own AS in a path for a loop.
type prepends struct {
	external []string // neighbours, as prefixes
	counts   map[netip.Prefix]uint8
}

// assignPolicies lets only our own routes in or out. Left alone, GoBGP would
// make a node with two uplinks their transit.
func (s *Server) assignPolicies() error {
	if err := s.bgp.SetPolicies(context.Background(), s.policies(prepends{})); err != nil {
		return err
	}
	for name, direction := range map[string]api.PolicyDirection{
		"import": api.PolicyDirection_POLICY_DIRECTION_IMPORT, "export": api.PolicyDirection_POLICY_DIRECTION_EXPORT,
	} {
		err := s.bgp.SetPolicyAssignment(context.Background(), &api.SetPolicyAssignmentRequest{Assignment: &api.PolicyAssignment{
			Name: "global", Direction: direction, Policies: []*api.Policy{{Name: name}}, DefaultAction: api.RouteAction_ROUTE_ACTION_REJECT,
		}})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) policies(p prepends) *api.SetPoliciesRequest {
	acceptOurs := func(name string) *api.Statement {
		return &api.Statement{
			Name:       name,
			Conditions: &api.Conditions{RouteType: api.Conditions_ROUTE_TYPE_LOCAL},
			Actions:    &api.Actions{RouteAction: api.RouteAction_ROUTE_ACTION_ACCEPT},
		}
	}
	export := &api.Policy{Name: "export"}
	r := &api.SetPoliciesRequest{Policies: []*api.Policy{{Name: "import", Statements: []*api.Statement{acceptOurs("import")}}, export}}
	if len(p.counts) > 0 {
		r.DefinedSets = []*api.DefinedSet{{DefinedType: api.DefinedType_DEFINED_TYPE_NEIGHBOR, Name: "external", List: p.external}}
	}
	for prefix, count := range p.counts {
		name, bits := prefix.String(), uint32(prefix.Bits())
		r.DefinedSets = append(r.DefinedSets, &api.DefinedSet{
			DefinedType: api.DefinedType_DEFINED_TYPE_PREFIX, Name: name,
			Prefixes: []*api.Prefix{{IpPrefix: name, MaskLengthMin: bits, MaskLengthMax: bits}},
		})
		statement := acceptOurs(name)
		statement.Conditions.PrefixSet = &api.MatchSet{Type: api.MatchSet_TYPE_ANY, Name: name}
		statement.Conditions.NeighborSet = &api.MatchSet{Type: api.MatchSet_TYPE_ANY, Name: "external"}
		statement.Actions.AsPrepend = &api.AsPrependAction{Asn: s.asn, Repeat: uint32(count)}
		export.Statements = append(export.Statements, statement)
	}
	export.Statements = append(export.Statements, acceptOurs("export"))
	return r
}

func (s *Server) setPrepends(c spec.Speaker, routes []speaker.Route) error {
	var want prepends
	for _, n := range c.Neighbors {
		if n.ASN != s.asn {
			want.external = append(want.external, netip.PrefixFrom(n.Address, n.Address.BitLen()).String())
		}
	}
	want.counts = map[netip.Prefix]uint8{}
	changed := false // for a route that is out already
	for _, r := range routes {
		if r.Prepend > 0 && len(want.external) > 0 {
			want.counts[r.Prefix] = r.Prepend
		}
		if _, out := s.routes[r.Prefix]; out && want.counts[r.Prefix] != s.prepends.counts[r.Prefix] {
			changed = true
		}
	}
	if reflect.DeepEqual(want, s.prepends) {
		return nil
	}
	err := s.bgp.SetPolicies(context.Background(), s.policies(want))
	if err == nil && changed {
		err = s.bgp.ResetPeer(context.Background(), &api.ResetPeerRequest{Soft: true, Direction: api.ResetPeerRequest_DIRECTION_OUT})
	}
	if err != nil {
		return fmt.Errorf("set the BGP policy: %w", err)
	}
	s.prepends = want
	return nil
}
