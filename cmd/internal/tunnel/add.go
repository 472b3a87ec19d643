package tunnel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"weir/cmd/internal/api"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
	"weir/internal/stats"
)

const maxAddedPrefixes = 4096

// AddPeer adds a peer to a tunnel and to its file, or sets some of its fields
// in both. If it fails, neither changes.
func (s *Set) AddPeer(request api.PeerAdd) (api.PeerEdit, error) {
	p, err := parseAdd(request)
	if err != nil {
		return api.PeerEdit{}, err
	}
	s.editing.Lock()
	defer s.editing.Unlock()
	tunnels, err := s.selected(request.Tunnel)
	switch {
	case err != nil:
		return api.PeerEdit{}, err
	case len(tunnels) == 0:
		return api.PeerEdit{}, errNoTunnels
	case len(tunnels) > 1:
		return api.PeerEdit{}, api.Invalid("this node has %d tunnels; name one with --tunnel", len(tunnels))
	}
	t := tunnels[0]
	defer returnMemory(t.State().Peers)
	result, err := t.add(p)
	if err != nil {
		return api.PeerEdit{}, err
	}
	return t.edited(p.PublicKey, result), nil
}

func (t *tunnel) edited(key spec.Key, result string) api.PeerEdit {
	edit := api.PeerEdit{Tunnel: t.name, PublicKey: wgconf.FormatKey(key), ConfigFile: t.path, Result: result}
	if result != api.PeerUnchanged {
		t.log.Info(result+" a peer", "public_key", edit.PublicKey)
	}
	return edit
}

func parseAdd(r api.PeerAdd) (p wgconf.Peer, err error) {
	p = wgconf.Peer{Name: r.Name, Keepalive: r.KeepaliveSeconds}
	if p.PublicKey, err = wgconf.ParseKey(r.PublicKey); err != nil {
		return p, api.Invalid("public key: %v", err)
	}
	if p.PublicKey == (spec.Key{}) {
		return p, api.Invalid("the public key is all zeros")
	}
	if err := wgconf.CheckName(r.Name); err != nil {
		return p, api.Invalid("%v", err)
	}
	if r.PresharedKey != "" {
		p.PresharedKey = new(spec.Key)
		if *p.PresharedKey, err = wgconf.ParseKey(r.PresharedKey); err != nil {
			return p, api.Invalid("preshared key: %v", err)
		}
	}
	if r.Endpoint != "" {
		if p.Endpoint, err = wgconf.ParseEndpoint(r.Endpoint); err != nil {
			return p, api.Invalid("endpoint: %v", err)
		}
	}
	if len(r.AllowedIPs) > maxAddedPrefixes {
		return p, api.Invalid("more than %d allowed IPs; put them in the file", maxAddedPrefixes)
	}
	for _, prefix := range r.AllowedIPs {
		switch {
		case !prefix.IsValid():
			return p, api.Invalid("an allowed IP is empty")
		case prefix != prefix.Masked():
			return p, api.Invalid("%v has host bits set; give %v for the one address, or %v for the network", prefix, prefix.Addr(), prefix.Masked())
		case !slices.Contains(p.AllowedIPs, prefix):
			p.AllowedIPs = append(p.AllowedIPs, prefix)
		}
	}
	return p, nil
}

func (t *tunnel) add(given wgconf.Peer) (result string, err error) {
	key := given.PublicKey
	if state := t.State(); key == state.PublicKey {
		return "", api.Invalid("that is the public key of %s itself", t.name)
	} else if key == state.PrivateKey {
		return "", api.Invalid("that is the private key of %s", t.name)
	}
	file, err := wgconf.Open(t.path)
	if err != nil {
		return "", oneLine(err)
	}
	// A peer that only one side knows is copied to the other.
	filed, inFile := file.Peer(key)
	running, isRunning := t.datapath.Peer(t.name, key)
	toFile, toTunnel := given, given
	switch {
	case !inFile && !isRunning && len(given.AllowedIPs) == 0:
		return "", api.Invalid("a new peer needs --allowed-ips")
	case !isRunning:
		toTunnel = given.Over(filed)
	case !inFile:
		toFile = given.Over(settingsOf(&running))
	}
	content, err := file.With(toFile)
	if err != nil {
		return "", err
	}
	change, err := changeFor(toTunnel)
	if err != nil {
		return "", err
	}
	saved, err := file.Save(content)
	if err != nil {
		return "", err
	}
	if err := t.apply(change, running.AllowedIPs, toTunnel.AllowedIPs); err != nil {
		if saved {
			err = errors.Join(err, file.Revert())
		}
		return "", err
	}
	t.setName(key, given.Over(filed).Name)
	t.noteEndpoint(key, toTunnel.Endpoint)
	switch {
	case !isRunning:
		return api.PeerAdded, nil
	case saved || differs(&running, &change, toTunnel.AllowedIPs):
		return api.PeerUpdated, nil
	}
	return api.PeerUnchanged, nil
}

// settingsOf leaves out the endpoint, which may only be where the peer roamed to.
func settingsOf(p *stats.Peer) wgconf.Peer {
	settings := wgconf.Peer{AllowedIPs: p.AllowedIPs}
	if p.PresharedKey != (spec.Key{}) {
		settings.PresharedKey = &p.PresharedKey
	}
	if p.Keepalive != 0 {
		settings.Keepalive = &p.Keepalive
	}
	return settings
}

func changeFor(p wgconf.Peer) (c spec.PeerChange, err error) {
	c = spec.PeerChange{PublicKey: p.PublicKey, PresharedKey: p.PresharedKey, Keepalive: p.Keepalive, ReplaceAllowedIPs: len(p.AllowedIPs) > 0}
	for _, prefix := range p.AllowedIPs {
		c.AllowedIPs = append(c.AllowedIPs, spec.AllowedIP{Prefix: prefix})
	}
	if p.Endpoint.Host != "" {
		if c.Endpoint, err = resolve(context.Background(), p.Endpoint); err != nil {
			return c, fmt.Errorf("resolve the endpoint: %w", err)
		}
	}
	return c, nil
}

func differs(p *stats.Peer, c *spec.PeerChange, prefixes []netip.Prefix) bool {
	return c.PresharedKey != nil && *c.PresharedKey != p.PresharedKey ||
		c.Keepalive != nil && *c.Keepalive != p.Keepalive ||
		c.Endpoint.IsValid() && c.Endpoint != p.Endpoint ||
		c.ReplaceAllowedIPs && len(without(prefixes, p.AllowedIPs))+len(without(p.AllowedIPs, prefixes)) > 0
}

// apply changes a peer whose prefixes go from had to has, with their routes.
func (t *tunnel) apply(c spec.PeerChange, had, has []netip.Prefix) error {
	if !c.ReplaceAllowedIPs {
		has = had
	}
	t.linkMu.Lock()
	defer t.linkMu.Unlock()
	err := t.link.AddRoutes(has)
	if err == nil {
		err = t.datapath.ChangeTunnel(t.name, spec.TunnelChange{Peers: []spec.PeerChange{c}})
	}
	if err != nil {
		return errors.Join(err, t.link.RemoveRoutes(without(has, had)))
	}
	t.report(t.link.RemoveRoutes(without(had, has)))
	return nil
}

// without returns the prefixes of all that are not among some.
func without(all, some []netip.Prefix) []netip.Prefix {
	sorted := slices.SortedFunc(slices.Values(some), netip.Prefix.Compare)
	return slices.DeleteFunc(slices.Clone(all), func(p netip.Prefix) bool {
		_, found := slices.BinarySearchFunc(sorted, p, netip.Prefix.Compare)
		return found
	})
}
