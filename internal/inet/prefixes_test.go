package inet

import (
	"flag"
	"net/netip"
	"testing"

	"pgregory.net/rapid"
)

func init() { _ = flag.Set("rapid.seed", "1") }

// Few bytes vary, so that prefixes nest and reach both ends of their family.
var crowded = rapid.Custom(func(t *rapid.T) netip.Addr {
	part := rapid.SampledFrom([]byte{0, 1, 0x80, 0xfe, 0xff})
	b := make([]byte, rapid.SampledFrom([]int{4, 16}).Draw(t, "size"))
	fill := part.Draw(t, "fill")
	for i := range b {
		b[i] = fill
	}
	b[0], b[len(b)-1] = part.Draw(t, "first"), part.Draw(t, "last")
	a, _ := netip.AddrFromSlice(b)
	return a
})

func TestPrefixesAgreeWithASearch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := map[netip.Prefix]int{}
		for i, a := range rapid.SliceOf(crowded).Draw(t, "addresses") {
			values[netip.PrefixFrom(a, rapid.IntRange(0, a.BitLen()).Draw(t, "bits")).Masked()] = i + 1
		}
		table := NewPrefixes(values)
		for _, a := range rapid.SliceOfN(crowded, 50, 50).Draw(t, "probes") {
			longest := netip.Prefix{}
			for p := range values {
				if p.Contains(a) && p.Bits() > longest.Bits() {
					longest = p
				}
			}
			if ip := IPFrom(a); table.Find(&ip) != values[longest] {
				t.Fatalf("%v has %d, want that of %v in %v", a, table.Find(&ip), longest, values)
			}
		}
	})
}
