package tunnel

import (
	"flag"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"weir/internal/spec"
)

func init() { _ = flag.Set("rapid.seed", "1") }

// sections draws from so few keys and prefixes that they often meet.
var sections = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) spec.PeerChange {
	c := spec.PeerChange{
		PublicKey:         spec.Key{rapid.ByteRange(1, 5).Draw(t, "key")},
		Keepalive:         rapid.Ptr(rapid.Uint16Max(1), true).Draw(t, "keepalive"),
		PresharedKey:      rapid.SampledFrom([]*spec.Key{nil, {1}}).Draw(t, "preshared"),
		ReplaceAllowedIPs: rapid.Bool().Draw(t, "replace"),
	}
	for _, n := range rapid.SliceOfN(rapid.ByteMax(7), 0, 3).Draw(t, "prefixes") {
		c.AllowedIPs = append(c.AllowedIPs, spec.AllowedIP{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{n % 6}), 8), Remove: n > 5})
	}
	return c
}), 0, 8)

// The changes give the new file's peers, and mention none that stays the same.
func TestChangesLeadToTheFile(t *testing.T) {
	same := func(a, b *peer) bool {
		return a != nil && b != nil && a.keepalive == b.keepalive && a.presharedKey == b.presharedKey && slices.Equal(a.prefixes, b.prefixes)
	}
	rapid.Check(t, func(t *rapid.T) {
		history := sections.Draw(t, "old")
		from, to := fold(history, spec.Key{}), fold(sections.Draw(t, "new"), spec.Key{})
		removed := map[spec.Key]bool{}
		for _, c := range from.changesTo(&to) {
			if same(from.peers[c.PublicKey], to.peers[c.PublicKey]) {
				t.Fatalf("a bystander is touched: %+v", c)
			}
			history, removed[c.PublicKey] = append(history, c), c.Remove
		}
		got := fold(history, spec.Key{})
		for _, key := range slices.Concat(got.order, to.order) {
			if !removed[key] && !same(got.peers[key], to.peers[key]) || removed[key] && to.peers[key] != nil {
				t.Fatalf("peer %d is %+v, want %+v", key[0], got.peers[key], to.peers[key])
			}
		}
	})
}
