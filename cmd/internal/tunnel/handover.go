package tunnel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"weir/cmd/internal/link"
	"weir/cmd/internal/uapi"
	"weir/cmd/internal/wgconf"
	"weir/internal/handover"
	"weir/internal/spec"
	"weir/internal/stats"
)

// State is a tunnel on its way to another process. The datapath passes on the
// device and the peers.
type State struct {
	Name      string           `json:"name"`
	Path      string           `json:"path"`
	Socket    string           `json:"socket"`
	OwnsDir   bool             `json:"owns_dir"` // that of Socket
	Fallbacks []stats.Fallback `json:"fallbacks"`
	Link      link.State       `json:"link"`
	MTU       mtuState         `json:"mtu"`
	File      fileState        `json:"file"`
}

type mtuState struct {
	Current   int          `json:"current"`
	Automatic bool         `json:"automatic"`
	Floor     int          `json:"floor"`
	Endpoints []netip.Addr `json:"endpoints"`
}

// fileState is what the wg-quick file last said, as far as a reload compares it.
type fileState struct {
	PrivateKey []byte          `json:"private_key"`
	ListenPort uint16          `json:"listen_port"`
	FwMark     uint32          `json:"fwmark"`
	Addresses  []netip.Prefix  `json:"addresses"`
	MTU        int             `json:"mtu"`
	Table      int64           `json:"table"`
	Hooks      []hookState     `json:"hooks"` // those that may run
	Names      []nameState     `json:"names"`
	Endpoints  []endpointState `json:"endpoints"`
}

type hookState struct {
	Stage   string `json:"stage"`
	Command string `json:"command"`
	Line    int    `json:"line"`
}

type nameState struct {
	Key  []byte `json:"key"`
	Name string `json:"name"`
}

type endpointState struct {
	Key     []byte         `json:"key"`
	Address netip.AddrPort `json:"address,omitzero"`
	Host    string         `json:"host,omitempty"`
	Port    uint16         `json:"port,omitempty"`
}

// Export describes the tunnels. The caller must Hold them.
func (s *Set) Export() (states []State) {
	for _, t := range s.all() {
		t.linkMu.Lock()
		states = append(states, State{
			Name: t.name, Path: t.path, Socket: t.socket, OwnsDir: t.ownsDir, Fallbacks: t.fallbacks, Link: t.link.Export(),
			MTU: mtuState{t.mtu.current, t.mtu.automatic, t.mtu.floor, t.mtu.endpoints}, File: t.exportFile(),
		})
		t.linkMu.Unlock()
	}
	return states
}

func (t *tunnel) exportFile() fileState {
	s := &t.settings
	f := fileState{PrivateKey: s.PrivateKey[:], ListenPort: s.ListenPort, FwMark: s.FwMark, Addresses: s.Addresses, MTU: s.MTU, Table: int64(s.Table)}
	for _, h := range t.hooks {
		f.Hooks = append(f.Hooks, hookState{string(h.Stage), h.Command, h.Line})
	}
	for key, name := range t.names { // only holders of Set.editing write to it
		f.Names = append(f.Names, nameState{key[:], name})
	}
	for key, e := range t.endpoints {
		f.Endpoints = append(f.Endpoints, endpointState{key[:], e.address, e.name.Host, e.name.Port})
	}
	return f
}

// Adopt is Start for tunnels that the datapath has inherited. It runs no hook
// and changes nothing on the host, even if it fails. Resume follows once the
// other process has let go.
func Adopt(states []State, o Options) (*Set, error) {
	s := &Set{options: o, failed: make(chan error, 2*spec.MaxTunnels)}
	tunnels := make([]*tunnel, len(states))
	for i := range states {
		var err error
		if tunnels[i], err = adopt(&states[i], o); err != nil {
			return nil, fmt.Errorf("take over %s: %w", states[i].Name, err)
		}
	}
	s.tunnels.Store(&tunnels)
	return s, nil
}

func adopt(s *State, o Options) (*tunnel, error) {
	t := &tunnel{name: s.Name, path: s.Path, socket: s.Socket, ownsDir: s.OwnsDir, fallbacks: s.Fallbacks, datapath: o.Datapath, log: o.Log.With("tunnel", s.Name)}
	t.mtu = &mtuKeeper{t: t, current: s.MTU.Current, automatic: s.MTU.Automatic, floor: s.MTU.Floor, endpoints: s.MTU.Endpoints}
	if err := t.restoreFile(&s.File); err != nil {
		return nil, err
	}
	if err := t.openLink(&t.settings); err != nil {
		return nil, err
	}
	t.link.Restore(s.Link)
	if t.ownsDir {
		t.undo = append(t.undo, func() { _ = os.Remove(filepath.Dir(t.socket)) }) // unless another program uses it by now
	}
	l, err := o.Door.Unix(t.socket)
	if err != nil {
		return nil, err
	}
	t.undo = append(t.undo, uapi.Serve(l, t, t.log))
	return t, nil
}

func (t *tunnel) restoreFile(f *fileState) (err error) {
	key := func(raw []byte) (k spec.Key) {
		if copy(k[:], raw); len(raw) != len(k) {
			err = handover.ErrDamaged
		}
		return k
	}
	t.settings = wgconf.Interface{PrivateKey: key(f.PrivateKey), ListenPort: f.ListenPort, FwMark: f.FwMark, Addresses: f.Addresses, MTU: f.MTU, Table: wgconf.Table(f.Table)}
	for _, h := range f.Hooks {
		t.hooks = append(t.hooks, wgconf.Hook{Stage: wgconf.Stage(h.Stage), Command: h.Command, Line: h.Line})
	}
	t.names, t.endpoints = make(map[spec.Key]string, len(f.Names)), make(map[spec.Key]filedEndpoint, len(f.Endpoints))
	for _, n := range f.Names {
		t.names[key(n.Key)] = n.Name
	}
	for _, e := range f.Endpoints {
		t.endpoints[key(e.Key)] = filedEndpoint{address: e.Address, name: wgconf.Endpoint{Host: e.Host, Port: e.Port}}
	}
	return err
}

// Resume starts the adopted tunnels' work in the background.
func (s *Set) Resume(ctx context.Context) {
	s.editing.Lock()
	defer s.editing.Unlock()
	for _, t := range slices.Backward(s.all()) {
		var unresolved []failedLookup
		for key, e := range t.endpoints {
			if e.name.Host == "" {
				continue
			}
			if p, ok := t.datapath.Peer(t.name, key); ok && !p.Endpoint.IsValid() {
				unresolved = append(unresolved, failedLookup{wgconf.Hostname{Endpoint: e.name, PublicKey: key}, errors.New(e.name.Host + " had no address before the upgrade")})
			}
		}
		t.keepUp(ctx, unresolved, s.failed)
	}
}
