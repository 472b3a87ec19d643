package config

import (
	"encoding/hex"
	"errors"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/internal/spec"
)

var quicLBSection = section{
	name:     "quic_lb",
	keys:     []string{"config_id", "server_id_length", "nonce_length", "key"},
	required: []string{"server_id_length", "nonce_length"},
}

// The bounds of draft-ietf-quic-load-balancers-21.
const (
	lbConfigs    = 7
	lbLeastNonce = 4
	lbMostBytes  = 19 // of server ID and nonce together
	lbKeyBytes   = 16
)

func (d *decoder) proxy(v *value) spec.Proxy {
	switch {
	case v != nil && v.kind == unstable.String:
		return choice(d, v, spec.ProxyEvery, spec.ProxyFirst)
	case d.is(v, unstable.Bool, `true, false, "every" or "first"`) && d.bool(v, false):
		return spec.ProxyEvery
	}
	return spec.ProxyOff
}

// quicLB reads a service's QUIC-LB configurations, and checks its backends'
// server IDs against them.
func (d *decoder) quicLB(service map[string]*value, s *spec.Service) {
	before, v := len(d.errs), service["quic_lb"]
	for _, item := range d.list(v, 1, lbConfigs) {
		s.QUICLB = append(s.QUICLB, d.lbConfig(item, s.QUICLB))
	}
	if v != nil && s.Protocol != spec.QUIC {
		d.failf(v, `needs protocol = "quic"`)
	}
	if len(d.errs) > before {
		return
	}
	named := map[string]bool{}
	for _, b := range s.Backends {
		switch id := b.ServerID; {
		case id == "":
			continue
		case named[id]:
			d.failf(service["backends"], "two backends have the server_id %x", id)
		case !slices.ContainsFunc(s.QUICLB, func(c spec.QUICLB) bool { return c.ServerIDLength == len(id) }):
			d.failf(service["backends"], "the server_id %x needs a quic_lb with server_id_length = %d", id, len(id))
		}
		named[b.ServerID] = true
	}
	if v != nil && len(named) == 0 && len(d.errs) == 0 {
		d.failf(v, "no backend has a server_id")
	}
}

func (d *decoder) lbConfig(v *value, earlier []spec.QUICLB) spec.QUICLB {
	f := d.table(v, quicLBSection)
	c := spec.QUICLB{
		ID:             d.int(f["config_id"], 0, 0, lbConfigs-1),
		ServerIDLength: d.int(f["server_id_length"], 1, 1, lbMostBytes-lbLeastNonce),
		NonceLength:    d.int(f["nonce_length"], lbLeastNonce, lbLeastNonce, lbMostBytes-1),
	}
	if c.ServerIDLength+c.NonceLength > lbMostBytes {
		d.failf(v, "server_id_length and nonce_length add up to more than %d", lbMostBytes)
	}
	if slices.ContainsFunc(earlier, func(e spec.QUICLB) bool { return e.ID == c.ID }) {
		d.failf(v, "config_id %d is used twice", c.ID)
	}
	// No message may repeat the key.
	if key := f["key"]; key != nil {
		var err error
		if c.Key, err = parseHex(key.text); err != nil || len(c.Key) != lbKeyBytes || key.kind != unstable.String {
			d.failf(key, "want a string of %d hexadecimal digits", 2*lbKeyBytes)
		}
	}
	return c
}

func (d *decoder) serverID(v *value, b *spec.Backend) string {
	id, ok := parsed(d, v, `hexadecimal digits in a string, such as "0a01"`, parseHex)
	if ok && b.Host != "" {
		d.failf(v, "a host name may stand for several servers; give the backend's address")
	}
	return id
}

func parseHex(s string) (string, error) {
	raw, err := hex.DecodeString(strings.TrimSpace(s))
	if err != nil || len(raw) == 0 {
		return "", errors.New("is not pairs of hexadecimal digits")
	}
	return string(raw), nil
}

// ipsecPorts refuses a backend's port that the relay would pass over: on several
// ports, an ipsec service sends each flow to the port of the same number.
func (d *decoder) ipsecPorts(backends *value, s *spec.Service) {
	ports := map[uint16]bool{}
	for _, a := range s.Listen {
		ports[a.Port()] = true
	}
	if s.Protocol != spec.IPsec || len(ports) < 2 {
		return
	}
	if i := slices.IndexFunc(s.Backends, func(b spec.Backend) bool { return b.Host == "" && !ports[b.Address.Port()] }); i >= 0 {
		d.failf(backends, "%v must have one of the service's ports, as each flow goes to the port it came to", s.Backends[i].Address)
	}
}
