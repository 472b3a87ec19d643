package uapi

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// Limits of one request. `wg syncconf` may remove a full set of peers and add another.
const (
	maxPeerChanges = 2 * spec.MaxPeers
	maxLines       = 16 * spec.MaxPeers
)

// readChange reads a set request to its end, even after an error, as the
// client is not listening yet. A request that breaks off is refused: applying
// half of a `wg setconf` would remove the other half of the peers.
func readChange(in *bufio.Scanner) (c spec.TunnelChange, err error) {
	for n := 1; in.Scan(); n++ {
		key, value, ok := strings.Cut(in.Text(), "=")
		switch {
		case !ok && key == "":
			return c, err
		case err != nil:
		case !ok:
			err = fmt.Errorf("line %d has no '=': %w", n, unix.EPROTO)
		case n > maxLines || len(c.Peers) > maxPeerChanges:
			err = fmt.Errorf("more than %d lines or %d peers: %w", maxLines, maxPeerChanges, unix.E2BIG)
		case !set(&c, key, value):
			err = fmt.Errorf("line %d, %s: %w", n, text.Quote(key), unix.EINVAL)
		}
	}
	return c, fmt.Errorf("the request broke off: %w", unix.EPROTO)
}

func set(c *spec.TunnelChange, key, value string) (ok bool) {
	if key == "public_key" {
		k, ok := parseKey(value)
		c.Peers = append(c.Peers, spec.PeerChange{PublicKey: *k})
		return ok
	}
	if len(c.Peers) > 0 {
		return setPeer(&c.Peers[len(c.Peers)-1], key, value)
	}
	switch key {
	case "private_key":
		c.PrivateKey, ok = parseKey(value)
	case "listen_port":
		c.ListenPort, ok = parseNumber[uint16](value)
	case "fwmark":
		c.FwMark, ok = parseNumber[uint32](value)
	case "replace_peers":
		c.ReplacePeers, ok = true, value == "true"
	}
	return ok
}

func setPeer(p *spec.PeerChange, key, value string) (ok bool) {
	switch key {
	case "remove":
		p.Remove, ok = true, value == "true"
	case "update_only":
		p.UpdateOnly, ok = true, value == "true"
	case "preshared_key":
		p.PresharedKey, ok = parseKey(value)
	case "endpoint":
		a, err := netip.ParseAddrPort(value)
		p.Endpoint, ok = netip.AddrPortFrom(a.Addr().Unmap(), a.Port()), err == nil
	case "persistent_keepalive_interval":
		p.Keepalive, ok = parseNumber[uint16](value)
	case "replace_allowed_ips":
		p.ReplaceAllowedIPs, p.AllowedIPs, ok = true, nil, value == "true"
	case "allowed_ip":
		value, remove := strings.CutPrefix(value, "-")
		prefix, err := netip.ParsePrefix(value)
		p.AllowedIPs, ok = append(p.AllowedIPs, spec.AllowedIP{Prefix: prefix.Masked(), Remove: remove}), err == nil
	case "protocol_version":
		ok = value == "1"
	}
	return ok
}

func parseKey(s string) (*spec.Key, bool) {
	k := new(spec.Key)
	if len(s) != hex.EncodedLen(len(k)) {
		return k, false
	}
	_, err := hex.Decode(k[:], []byte(s))
	return k, err == nil
}

func parseNumber[T uint16 | uint32](s string) (*T, bool) {
	n, err := strconv.ParseUint(s, 10, 32)
	return new(T(n)), err == nil && uint64(T(n)) == n
}
