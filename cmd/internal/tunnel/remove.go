package tunnel

import (
	"errors"
	"fmt"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

// match is a peer that a tunnel or its file has.
type match struct {
	t       *tunnel
	key     spec.Key
	file    *wgconf.Stored
	fileErr error // why file is nil
}

// RemovePeer removes a peer from its tunnel and from the tunnel's file.
func (s *Set) RemovePeer(selector api.PeerSelector) (api.PeerEdit, error) {
	if selector.Peer == "" {
		return api.PeerEdit{}, api.Invalid("the request needs a peer's key or name")
	}
	s.editing.Lock()
	defer s.editing.Unlock()
	tunnels, err := s.selected(selector.Tunnel)
	if err != nil {
		return api.PeerEdit{}, err
	} else if len(tunnels) == 0 {
		return api.PeerEdit{}, errNoTunnels
	}
	peers := 0
	defer func() { returnMemory(peers) }()
	var matches []match
	var unread error
	for _, t := range tunnels {
		found, err := t.find(selector.Peer)
		matches, unread = append(matches, found...), errors.Join(unread, err)
		peers += t.State().Peers
	}
	switch {
	case len(matches) > 1:
		return api.PeerEdit{}, fmt.Errorf("%d peers match %s; give a public key and --tunnel", len(matches), text.Quote(selector.Peer))
	case len(matches) == 1:
		return matches[0].remove()
	case unread != nil:
		return api.PeerEdit{}, fmt.Errorf("no running peer matches, but a file could not be checked: %w", unread)
	}
	return api.PeerEdit{Result: api.PeerUnchanged}, nil
}

// find looks among the running peers and in the file, which may have been
// edited since the start.
func (t *tunnel) find(peer string) (matches []match, fileErr error) {
	keys := map[spec.Key]bool{}
	for p := range t.matching(peer) {
		keys[p.PublicKey] = true
	}
	file, fileErr := wgconf.Open(t.path)
	if fileErr = oneLine(fileErr); fileErr == nil {
		for _, key := range keysOf(peer, file.Names()) {
			if _, listed := file.Peer(key); listed {
				keys[key] = true
			}
		}
	}
	for key := range keys {
		matches = append(matches, match{t, key, file, fileErr})
	}
	return matches, fileErr
}

// remove cuts the peer off even if the file cannot be written: that is the
// urgent half of a revocation.
func (m match) remove() (api.PeerEdit, error) {
	t, fileErr := m.t, m.fileErr
	if fileErr == nil {
		_, fileErr = m.file.Save(m.file.Without(m.key))
	}
	running, _ := t.datapath.Peer(t.name, m.key)
	if err := t.apply(spec.PeerChange{PublicKey: m.key, Remove: true, ReplaceAllowedIPs: true}, running.AllowedIPs, nil); err != nil {
		return api.PeerEdit{}, errors.Join(err, fileErr)
	}
	t.setName(m.key, "")
	edit := t.edited(m.key, api.PeerRemoved)
	if fileErr != nil {
		return api.PeerEdit{}, fmt.Errorf("the peer is out of %s but not out of its file, so a restart would bring it back: %w", t.name, fileErr)
	}
	return edit, nil
}
