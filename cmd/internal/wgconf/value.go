package wgconf

import (
	"context"
	"crypto/ecdh"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

var (
	strictBase64 = base64.StdEncoding.Strict()
	errBadKey    = errors.New("a key is 44 characters of base64, ending in '='")
)

// ParseKey reads a key in base64. Its error never shows the input.
func ParseKey(s string) (spec.Key, error) {
	var in [44]byte
	var out [33]byte
	if len(s) != len(in) {
		return spec.Key{}, errBadKey
	}
	copy(in[:], s)
	if n, err := strictBase64.Decode(out[:], in[:]); err != nil || n != len(spec.Key{}) {
		return spec.Key{}, errBadKey
	}
	return spec.Key(out[:32]), nil
}

// FormatKey writes a key in base64; no key gives the empty string.
func FormatKey(k spec.Key) string {
	if k == (spec.Key{}) {
		return ""
	}
	return base64.StdEncoding.EncodeToString(k[:])
}

// PublicKey derives the interface's public key, if it has a private one.
func (i *Interface) PublicKey() spec.Key {
	private, err := ecdh.X25519().NewPrivateKey(i.PrivateKey[:])
	if err != nil || i.PrivateKey == (spec.Key{}) {
		return spec.Key{}
	}
	return spec.Key(private.PublicKey().Bytes())
}

// ParsePrefix reads a prefix or a bare address, and keeps its host bits.
func ParsePrefix(s string) (netip.Prefix, error) {
	host, length, hasLength := strings.Cut(s, "/")
	a, err := netip.ParseAddr(host)
	bits := uint64(a.BitLen())
	if err == nil && hasLength {
		bits, err = strconv.ParseUint(length, 10, 8)
	}
	p := netip.PrefixFrom(a, int(bits))
	if err != nil || a.Zone() != "" || !p.IsValid() {
		return p, fmt.Errorf("%s is not an address or a prefix such as 192.0.2.0/24", text.Quote(s))
	}
	return p, nil
}

// parsePort reads a number, or a name from /etc/services.
func parsePort(s string) (uint16, error) {
	if n, err := strconv.ParseUint(s, 10, 16); err == nil {
		return uint16(n), nil
	}
	if s != "" && strings.Trim(s, "+-0123456789") != "" {
		if n, err := net.DefaultResolver.LookupPort(context.Background(), "udp", s); err == nil {
			return uint16(n), nil
		}
	}
	return 0, fmt.Errorf("%s is not a port from 0 to 65535", text.Quote(s))
}

// Endpoint is where a peer is to be reached.
type Endpoint struct {
	Host string // a name or an address
	Port uint16
}

// ParseEndpoint reads HOST:PORT without looking the host up.
func ParseEndpoint(s string) (Endpoint, error) {
	bad := func() (Endpoint, error) {
		return Endpoint{}, fmt.Errorf("%s is not a host and port, such as vpn.example.com:51820 or [2001:db8::1]:51820", text.Quote(s))
	}
	colon := strings.LastIndexByte(s, ':')
	if colon < 0 {
		return bad()
	}
	e := Endpoint{Host: s[:colon]}
	if strings.HasPrefix(e.Host, "[") && strings.HasSuffix(e.Host, "]") {
		e.Host = e.Host[1 : len(e.Host)-1]
	}
	var err error
	if e.Port, err = parsePort(s[colon+1:]); err != nil || e.Port == 0 {
		return bad()
	}
	if a, ok := e.Numeric(); ok {
		if zone := a.Addr().Zone(); zone != "" && !interfaceName.MatchString(zone) {
			return bad()
		}
	} else if !isHostname(e.Host) {
		return bad()
	}
	return e, nil
}

func isHostname(s string) bool {
	const numeric = "0123456789."
	const rest = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_"
	return len(s) <= 254 && strings.Trim(s, numeric) != "" && strings.Trim(s, numeric+rest) == ""
}

// Numeric returns the endpoint if it needs no lookup.
func (e Endpoint) Numeric() (netip.AddrPort, bool) {
	a, err := netip.ParseAddr(e.Host)
	if err != nil {
		return netip.AddrPort{}, false
	}
	return netip.AddrPortFrom(a.Unmap(), e.Port), true
}

func (e Endpoint) String() string { return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port))) }

// parseOffOr reads "off" as 0, or a number of the given size.
func parseOffOr(s string, bits int) (uint64, error) {
	if strings.EqualFold(s, "off") {
		return 0, nil
	}
	digits, base := s, 10
	if hex, ok := strings.CutPrefix(strings.ToLower(s), "0x"); ok {
		digits, base = hex, 16
	}
	n, err := strconv.ParseUint(digits, base, bits)
	if err != nil {
		return 0, fmt.Errorf(`%s is neither "off" nor a number from 0 to %d`, text.Quote(s), uint64(1)<<bits-1)
	}
	return n, nil
}

// The tunnel MTUs that IPv4 allows inside and UDP outside.
const (
	MinMTU = 68
	MaxMTU = 65535 - 80
)

func parseMTU(s string) (int, error) {
	n, err := strconv.Atoi(s)
	if err != nil || n < MinMTU || n > MaxMTU {
		return 0, fmt.Errorf("%s is not a number from %d to %d", text.Quote(s), MinMTU, MaxMTU)
	}
	return n, nil
}

func parseTable(s string) (Table, error) {
	switch strings.ToLower(s) {
	case "auto":
		return TableAuto, nil
	case "off":
		return TableOff, nil
	case "main", "0":
		return unix.RT_TABLE_MAIN, nil
	case "default":
		return unix.RT_TABLE_DEFAULT, nil
	}
	if n, err := strconv.ParseUint(s, 0, 32); err == nil {
		return Table(n), nil
	}
	if t, ok := namedTable(s); ok {
		return t, nil
	}
	return 0, fmt.Errorf(`%s is not "auto", "off", a number, or a name in /etc/iproute2/rt_tables`, text.Quote(s))
}

// namedTable looks name up where ip(8) does.
func namedTable(name string) (Table, bool) {
	for _, dir := range []string{"/etc/iproute2", "/usr/share/iproute2", "/usr/lib/iproute2"} {
		more, _ := filepath.Glob(dir + "/rt_tables.d/*.conf")
		for _, path := range append(more, dir+"/rt_tables") {
			raw, _ := os.ReadFile(path)
			for l := range lines(string(raw), 0) {
				if f := strings.Fields(l.body); len(f) == 2 && f[1] == name {
					n, err := strconv.ParseUint(f[0], 0, 32)
					return Table(n), err == nil
				}
			}
		}
	}
	return 0, false
}
