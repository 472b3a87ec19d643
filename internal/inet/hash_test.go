package inet

import (
	"net/netip"
	"testing"
)

// An upgrade hands flows over by bucket, so every release must hash alike.
func TestHashIsThatOfTheHandOverFormat(t *testing.T) {
	key := Key{1, 2}
	for _, c := range []struct {
		client, local string
		want          uint64
	}{
		{"192.0.2.1:4000", "203.0.113.1:53", 0xdee39902cc58b05c},
		{"[2001:db8::1]:4000", "[2001:db8::2]:53", 0x63d95429876a3dcd},
	} {
		client, local := AddrFrom(netip.MustParseAddrPort(c.client)), AddrFrom(netip.MustParseAddrPort(c.local))
		if got := key.Hash(&client, &local); got != c.want || Bucket(got, 1024) != int(c.want%1024) {
			t.Errorf("%s to %s: hash %#x, want %#x", c.client, c.local, got, c.want)
		}
	}
}
