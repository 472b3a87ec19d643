package pool

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// Ref names a backend, or by a host name all of its addresses. Every spelling
// of one address gives the same Ref.
type Ref struct{ Service, Address string }

func (r Ref) String() string { return r.Service + "/" + r.Address }

// ParseRef reads SERVICE/ADDRESS.
func ParseRef(s string) (Ref, error) {
	service, address, _ := strings.Cut(s, "/")
	if a, err := netip.ParseAddrPort(address); err == nil && service != "" {
		return Ref{service, netip.AddrPortFrom(a.Addr().Unmap(), a.Port()).String()}, nil
	}
	host, digits, _ := net.SplitHostPort(address)
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || service == "" || host == "" {
		return Ref{}, api.Invalid("%s is not SERVICE/ADDRESS, such as dns/192.0.2.2:53", text.Quote(s))
	}
	return Ref{service, hostPort(host, uint16(port))}, nil
}

func hostPort(host string, port uint16) string {
	return net.JoinHostPort(strings.TrimSuffix(strings.ToLower(host), "."), strconv.Itoa(int(port)))
}

// written is b's address as the configuration has it.
func written(b *spec.Backend) string {
	if b.Host == "" {
		return b.Address.String()
	}
	return hostPort(b.Host, b.Address.Port())
}

func (r Ref) matches(b *spec.Backend) bool {
	return r.Address == b.Address.String() || b.Host != "" && r.Address == written(b)
}

func (s *Set) service(name string) (*service, error) {
	if i := slices.IndexFunc(s.services, func(v *service) bool { return v.Name == name }); i >= 0 {
		return s.services[i], nil
	}
	return nil, api.NotFound("no service is named %s; `weir status` shows them", text.Quote(name))
}

// Check returns an error unless name is a service's, or empty.
func (s *Set) Check(name string) error {
	if name == "" {
		return nil
	}
	return s.locked(func() error {
		_, err := s.service(name)
		return err
	})
}

// find returns one of the backends that r names.
func (s *Set) find(r Ref) (*spec.Backend, error) {
	v, err := s.service(r.Service)
	if err != nil {
		return nil, err
	}
	for _, b := range slices.Concat(v.Backends, v.unresolved) {
		if r.matches(&b) {
			return &b, nil
		}
	}
	return nil, api.NotFound("service %s has no backend %s; `weir backend list` shows them", r.Service, text.Quote(r.Address))
}
