package inet

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
)

// Prefixes finds the value of the longest prefix that holds an address. It
// never changes, so any number of workers may read it. A nil *Prefixes is empty.
type Prefixes[V any] struct {
	// The prefixes are flattened into ranges, each ending where the next starts.
	v4, v6 []span[V]
}

type span[V any] struct {
	high, low uint64 // its first address
	value     V
}

// NewPrefixes returns nil for no prefixes. They must be masked.
func NewPrefixes[V any](values map[netip.Prefix]V) *Prefixes[V] {
	if len(values) == 0 {
		return nil
	}
	sorted := slices.SortedFunc(maps.Keys(values), netip.Prefix.Compare)
	split := len(sorted)
	if i := slices.IndexFunc(sorted, func(p netip.Prefix) bool { return p.Addr().Is6() }); i >= 0 {
		split = i
	}
	return &Prefixes[V]{flatten(sorted[:split], values), flatten(sorted[split:], values)}
}

func flatten[V any](sorted []netip.Prefix, values map[netip.Prefix]V) (spans []span[V]) {
	var open []netip.Prefix // each inside the one before
	begin := func(at netip.Addr) {
		ip := IPFrom(at)
		s := span[V]{high: binary.BigEndian.Uint64(ip[:]), low: binary.BigEndian.Uint64(ip[8:])}
		if len(open) > 0 {
			s.value = values[open[len(open)-1]]
		}
		spans = append(spans, s)
	}
	closeUntil := func(at netip.Addr) {
		for len(open) > 0 && !open[len(open)-1].Contains(at) {
			after := lastOf(open[len(open)-1]).Next()
			if open = open[:len(open)-1]; after.IsValid() {
				begin(after)
			}
		}
	}
	for _, p := range sorted {
		closeUntil(p.Addr())
		open = append(open, p)
		begin(p.Addr())
	}
	closeUntil(netip.Addr{})
	return spans
}

func lastOf(p netip.Prefix) netip.Addr {
	b := p.Addr().AsSlice()
	for bit := p.Bits(); bit < 8*len(b); bit++ {
		b[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(b)
	return last
}

// Find returns the zero value for an address that no prefix holds.
func (p *Prefixes[V]) Find(ip *IP) (value V) {
	if p == nil {
		return value
	}
	spans := p.v6
	if ip.Is4() {
		spans = p.v4
	}
	high, low := binary.BigEndian.Uint64(ip[:]), binary.BigEndian.Uint64(ip[8:])
	for len(spans) > 0 { // to the last span that starts at or before ip
		middle := len(spans) / 2
		if s := &spans[middle]; s.high < high || s.high == high && s.low <= low {
			value, spans = s.value, spans[middle+1:]
		} else {
			spans = spans[:middle]
		}
	}
	return value
}

// Mask returns the netmask of a prefix length, over all 16 bytes.
func Mask(bits int, is4 bool) (mask IP) {
	if is4 {
		bits += 96
	}
	for bit := range min(bits, 128) {
		mask[bit/8] |= 0x80 >> (bit % 8)
	}
	return mask
}
