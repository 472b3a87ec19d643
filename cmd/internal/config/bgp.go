package config

import (
	"errors"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

const maxPassword = 80 // TCP_MD5SIG_MAXKEYLEN

var (
	neighborSection = section{
		name: "a neighbor",
		keys: []string{
			"address", "asn", "port", "local_address", "password", "password_file", "passive", "multihop", "ttl_security", "hold_time", "bfd",
		},
		required: []string{"address", "asn"},
	}
	bfdSection = section{name: "a neighbor's bfd", keys: []string{"interval", "multiplier"}}
)

// speaker reads the keys of [anycast] that say who hears of the prefixes.
func (d *decoder) speaker(anycast *value) (s spec.Speaker) {
	f := anycast.fields
	if table := f["kernel_table"]; table != nil {
		if s.KernelTable = uint32(d.int(table, 1, 1, math.MaxInt32)); s.KernelTable >= 253 && s.KernelTable <= 255 {
			d.failf(table, "%d is one of the kernel's own tables; choose one that no rule consults, such as 100", s.KernelTable)
		}
		d.refuseBesideTable(f, "asn", "router_id", "neighbors", "listen")
		return s
	}
	if len(d.errs) == 0 && (f["neighbors"] == nil || f["asn"] == nil) {
		d.errs.Addf(anycast.at, `[anycast] needs the keys "asn" and "neighbors", or else "kernel_table"`)
	}
	s.ASN = d.asn(f["asn"])
	s.RouterID, _ = parsed(d, f["router_id"], "an IPv4 address", func(s string) (netip.Addr, error) {
		a, err := netip.ParseAddr(s)
		if err != nil || !a.Is4() || a.IsUnspecified() {
			return a, errors.New("is not an IPv4 address other than 0.0.0.0, which BGP needs even over IPv6")
		}
		return a, nil
	})
	for _, item := range d.list(f["listen"], 0, spec.MaxNeighbors) {
		addrs, ok := parsed(d, item, `an address and port such as ":179"`, d.host.parseListen)
		if s.Listen = append(s.Listen, addrs...); ok && addrs[0].Port() != s.Listen[0].Port() {
			d.failf(item, "BGP listens on one port, which is %d", s.Listen[0].Port())
		}
	}
	for _, item := range d.list(f["neighbors"], 1, spec.MaxNeighbors) {
		s.Neighbors = append(s.Neighbors, d.neighbor(item, &s))
	}
	return s
}

func (d *decoder) refuseBesideTable(f map[string]*value, keys ...string) {
	for _, key := range keys {
		if f[key] != nil {
			d.failf(f[key], "with kernel_table, BGP is the routing daemon's business; set this there")
		}
	}
}

func (d *decoder) asn(v *value) uint32 {
	const transition = 23456 // RFC 6793
	n := d.int(v, 1, 1, math.MaxUint32-1)
	if n == transition {
		d.failf(v, "%d is reserved", n)
	}
	return uint32(n)
}

func (d *decoder) neighbor(v *value, s *spec.Speaker) spec.Neighbor {
	f := d.table(v, neighborSection)
	n := spec.Neighbor{
		ASN:         d.asn(f["asn"]),
		Port:        uint16(d.int(f["port"], 179, 1, math.MaxUint16)),
		Password:    d.password(f["password"], f["password_file"]),
		Passive:     d.bool(f["passive"], false),
		Hops:        uint8(d.int(f["multihop"], 1, 1, math.MaxUint8)),
		TTLSecurity: d.bool(f["ttl_security"], false),
		HoldTime:    d.duration(f["hold_time"], 9*time.Second, 3*time.Second, time.Hour).Truncate(time.Second),
	}
	n.BFDInterval, n.BFDMultiplier = d.bfd(f["bfd"])
	var ok, local bool
	n.Address, ok = parsed(d, f["address"], "an IP address", parseSpecific)
	n.LocalAddress, local = parsed(d, f["local_address"], "an IP address", parseSpecific)
	switch {
	case !ok:
	case n.Address.Is6() && n.Address.IsLinkLocalUnicast():
		d.failf(f["address"], "link-local neighbors are not supported; use kernel_table beside a routing daemon")
	case slices.ContainsFunc(s.Neighbors, func(o spec.Neighbor) bool { return o.Address == n.Address }):
		d.failf(f["address"], "%v is listed twice", n.Address)
	case local && n.LocalAddress.Is4() != n.Address.Is4():
		d.failf(f["local_address"], "neighbor %v needs an %s address here", n.Address, family(n.Address))
	case n.Passive && !slices.ContainsFunc(s.Listen, func(l netip.AddrPort) bool { return l.Addr().Is4() == n.Address.Is4() }):
		d.failf(f["passive"], `it needs an %s address in listen, as in listen = ":179" in [anycast]`, family(n.Address))
	case n.BFDInterval > 0 && n.Hops > 1:
		d.failf(f["bfd"], "BFD works over one hop only, and multihop is %d", n.Hops)
	}
	return n
}

func (d *decoder) bfd(v *value) (interval time.Duration, multiplier uint8) {
	var f map[string]*value
	if v != nil && v.kind == unstable.Table {
		f = d.table(v, bfdSection)
	} else if !d.bool(v, false) {
		return 0, 0
	}
	return d.duration(f["interval"], 300*time.Millisecond, 10*time.Millisecond, time.Minute), uint8(d.int(f["multiplier"], 3, 2, math.MaxUint8))
}

// password never quotes what it reads.
func (d *decoder) password(inline, file *value) string {
	source, password := inline, ""
	switch {
	case inline == nil && file == nil:
		return ""
	case inline != nil && file != nil:
		d.failf(file, "give either this or password")
		return ""
	case file != nil:
		path, ok := d.string(file, "the path of a file")
		if !ok {
			return ""
		}
		if !filepath.IsAbs(path) {
			path = filepath.Join(filepath.Dir(file.at.File), path)
		}
		raw, err := d.host.readFile(path, 1<<20)
		if err == nil {
			password, _, err = text.Decode(raw)
		}
		if err != nil {
			d.failf(file, "%s: %v", path, withoutPath(err))
			return ""
		}
		source, password = file, strings.TrimRight(password, "\r\n")
	case inline.kind == unstable.String:
		password = inline.text
	}
	if password == "" || len(password) > maxPassword || strings.ContainsRune(password, utf8.RuneError) || strings.ContainsAny(password, "\r\n") {
		d.failf(source, "want a string of 1 to %d bytes of UTF-8, on one line", maxPassword)
	}
	return password
}

var wellKnownCommunities = map[string]uint32{
	"no-export": 0xffffff01, "no-advertise": 0xffffff02, "no-export-subconfed": 0xffffff03, "no-peer": 0xffffff04,
}

func parseCommunity(s string) (uint32, error) {
	if c, ok := wellKnownCommunities[strings.ReplaceAll(strings.ToLower(s), "_", "-")]; ok {
		return c, nil
	}
	if n := numbers(s, 16); len(n) == 2 {
		return n[0]<<16 | n[1], nil
	}
	if len(numbers(s, 32)) == 3 {
		return 0, errors.New("belongs in large_communities")
	}
	return 0, errors.New(`is not two numbers up to 65535, such as "65000:100", or a name such as "no-export"`)
}

func parseLargeCommunity(s string) ([3]uint32, error) {
	if n := numbers(s, 32); len(n) == 3 {
		return [3]uint32(n), nil
	}
	return [3]uint32{}, errors.New(`is not three numbers up to 4294967295, such as "65000:1:2"`)
}

// numbers reads "A:B:...", or returns nil.
func numbers(s string, bits int) (all []uint32) {
	for part := range strings.SplitSeq(s, ":") {
		n, err := strconv.ParseUint(part, 10, bits)
		if err != nil {
			return nil
		}
		all = append(all, uint32(n))
	}
	return all
}
