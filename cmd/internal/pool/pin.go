package pool

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"weir/cmd/internal/api"
	"weir/cmd/internal/state"
	"weir/internal/spec"
)

const maxPins = 1024

var errBadKey = errors.New("weir writes no such key")

type pinKey struct {
	service string
	clients netip.Prefix
}

func (k pinKey) String() string { return k.service + "/" + k.clients.String() }

// pin is a record of the saved state, under the key SERVICE/PREFIX.
type pin struct {
	Backend netip.AddrPort `json:"backend"`
}

func (s *Set) savedPins() state.Records[pin] { return state.Table[pin](s.Saved, "backend_pins") }

func (s *Set) loadPins() error {
	saved, err := s.savedPins().All()
	s.pins = make(map[pinKey]pin, len(saved))
	for key, p := range saved {
		service, prefix, _ := strings.Cut(key, "/")
		clients, err := netip.ParsePrefix(prefix)
		k := pinKey{service, clients.Masked()}
		if err != nil || k.String() != key {
			return s.savedPins().Damaged(key, errBadKey)
		} else if !p.Backend.IsValid() {
			return s.savedPins().Damaged(key, errors.New("it has no backend"))
		}
		s.pins[k] = p
	}
	return err
}

// pinsOf leaves out the pins to drained backends, which must get no new flows.
func (s *Set) pinsOf(v *service) (pins []spec.Pin) {
	for k, p := range s.pins {
		if k.service != v.Name {
			continue
		}
		if i := v.index(p.Backend); i >= 0 && !v.standings[i].drained {
			pins = append(pins, spec.Pin{Clients: k.clients, Backend: p.Backend})
		}
	}
	slices.SortFunc(pins, func(a, b spec.Pin) int { return a.Clients.Compare(b.Clients) })
	return pins
}

func (v *service) index(backend netip.AddrPort) int {
	return slices.IndexFunc(v.Backends, func(b spec.Backend) bool { return b.Address == backend })
}

// Pin sends the flows of clients to one backend.
func (s *Set) Pin(clients netip.Prefix, to Ref) (api.BackendPin, error) {
	s.saving.Lock()
	defer s.saving.Unlock()
	if err := s.exists(to); err != nil {
		return api.BackendPin{}, err
	}
	address, err := netip.ParseAddrPort(to.Address)
	if err != nil {
		return api.BackendPin{}, api.Invalid("%s is a name; pin to one of its addresses, which `weir backend list` shows", to.Address)
	}
	k, p := pinKey{to.Service, clients}, pin{address}
	if old, known := s.pins[k]; !known && len(s.pins) >= maxPins { // only holders of saving write to it
		return api.BackendPin{}, fmt.Errorf("there are %d pins already; `weir flow pins` lists them", maxPins)
	} else if old != p {
		if err := s.savedPins().Put(k.String(), p); err != nil {
			return api.BackendPin{}, fmt.Errorf("nothing has changed: %w", err)
		}
		s.Log.Info("pinned clients to a backend", "clients", clients, "backend", to.String())
	}
	err = s.enact(func() { s.pins[k] = p })
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describePin(k), err
}

// Unpin removes the pins of exactly that prefix, and returns how many. An
// empty field of only matches every pin.
func (s *Set) Unpin(clients netip.Prefix, only Ref) (int, error) {
	s.saving.Lock()
	defer s.saving.Unlock()
	var keys []pinKey
	var names []string
	for k, p := range s.pins {
		if address := p.Backend.String(); k == (pinKey{cmp.Or(only.Service, k.service), clients}) && address == cmp.Or(only.Address, address) {
			keys, names = append(keys, k), append(names, k.String())
		}
	}
	if len(keys) == 0 {
		return 0, nil
	}
	if err := s.savedPins().Delete(names...); err != nil {
		return 0, fmt.Errorf("nothing has changed: %w", err)
	}
	s.Log.Info("unpinned clients from their backend", "clients", clients)
	return len(keys), s.enact(func() {
		for _, k := range keys {
			delete(s.pins, k)
		}
	})
}

// Pins lists the pins of a service, or for "" of all, even those that are gone.
func (s *Set) Pins(service string) (pins []api.BackendPin) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k := range s.pins {
		if service == "" || k.service == service {
			pins = append(pins, s.describePin(k))
		}
	}
	slices.SortFunc(pins, func(a, b api.BackendPin) int {
		return cmp.Or(cmp.Compare(a.Service, b.Service), a.Clients.Compare(b.Clients))
	})
	return pins
}

func (s *Set) describePin(k pinKey) api.BackendPin {
	p := api.BackendPin{Service: k.service, Clients: k.clients, Backend: s.pins[k].Backend}
	if v, err := s.service(k.service); err == nil {
		i := v.index(p.Backend)
		p.Active = i >= 0 && !v.standings[i].drained && !v.Effective()[i].Down
	}
	return p
}
