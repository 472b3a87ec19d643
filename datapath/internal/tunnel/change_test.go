package tunnel

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"weir/datapath/internal/noise"
	"weir/internal/inet"
	"weir/internal/spec"
)

// plainDevice is what a Device should be after its changes.
type plainDevice struct {
	self   spec.Key
	order  []spec.Key
	owners map[netip.Prefix]spec.Key
}

func (m *plainDevice) unroute(key spec.Key) {
	maps.DeleteFunc(m.owners, func(_ netip.Prefix, owner spec.Key) bool { return owner == key })
}

func (m *plainDevice) remove(key spec.Key) {
	m.unroute(key)
	m.order = slices.DeleteFunc(m.order, func(k spec.Key) bool { return k == key })
}

func (m *plainDevice) change(c *spec.TunnelChange) {
	if c.ReplacePeers {
		m.order = nil
		clear(m.owners)
	}
	if c.PrivateKey != nil {
		m.self = noise.PublicKey(c.PrivateKey)
		m.remove(m.self)
	}
	for _, pc := range c.Peers {
		key, known := pc.PublicKey, slices.Contains(m.order, pc.PublicKey)
		if pc.Remove || key == m.self || !known && pc.UpdateOnly {
			m.remove(key)
			continue
		}
		if !known {
			m.order = append(m.order, key)
		}
		if pc.ReplaceAllowedIPs {
			m.unroute(key)
		}
		for _, a := range pc.AllowedIPs {
			if prefix := a.Prefix.Masked(); !a.Remove {
				m.owners[prefix] = key
			} else if m.owners[prefix] == key {
				delete(m.owners, prefix)
			}
		}
	}
}

func drawChange(t *rapid.T, privates, publics []spec.Key) *spec.TunnelChange {
	rarely := func(label string) bool { return rapid.IntRange(0, 7).Draw(t, label) == 5 }
	c := &spec.TunnelChange{ReplacePeers: rarely("replace peers")}
	if rarely("new key") {
		c.PrivateKey = new(rapid.SampledFrom(privates).Draw(t, "key"))
	}
	for range rapid.IntRange(0, 6).Draw(t, "peers") {
		pc := spec.PeerChange{
			PublicKey: rapid.SampledFrom(publics).Draw(t, "peer"),
			Remove:    rarely("remove"), UpdateOnly: rarely("update only"), ReplaceAllowedIPs: rarely("replace prefixes"),
		}
		for range rapid.IntRange(0, 4).Draw(t, "prefixes") {
			addr := netip.AddrFrom4([4]byte{10, 0, rapid.ByteRange(0, 1).Draw(t, "net"), rapid.ByteRange(0, 3).Draw(t, "host")})
			if rarely("IPv6") {
				addr = netip.AddrFrom16([16]byte{0: 0xfd, 3: addr.As4()[3]})
			}
			prefix := netip.PrefixFrom(addr, rapid.SampledFrom([]int{32, 31, 24, 23, 0}).Draw(t, "bits"))
			pc.AllowedIPs = append(pc.AllowedIPs, spec.AllowedIP{Prefix: prefix, Remove: rarely("take away")})
		}
		if rarely("large") {
			for i := range smallChange + 10 {
				pc.AllowedIPs = append(pc.AllowedIPs, spec.AllowedIP{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}), 32)})
			}
		}
		c.Peers = append(c.Peers, pc)
	}
	return c
}

func ownersIn(r *routes) map[netip.Prefix]spec.Key {
	owners := map[netip.Prefix]spec.Key{}
	for prefix, p := range r.table.All() {
		owners[prefix] = p.key
	}
	return owners
}

func (m *plainDevice) check(t *rapid.T, d *Device, steered map[netip.Prefix]int) {
	var order []spec.Key
	listed, buckets, count := map[netip.Prefix]spec.Key{}, map[netip.Prefix]int{}, 0
	for _, p := range d.Peers() {
		order, count = append(order, p.key), count+len(p.allowed)
		for _, prefix := range p.allowed {
			listed[prefix], buckets[prefix] = p.key, p.Bucket()
		}
	}
	if !slices.Equal(order, m.order) || d.Len() != len(order) || d.gateway.peers != len(order) {
		t.Fatalf("peers %x, want %x", order, m.order)
	}
	if !maps.Equal(ownersIn(d.routes.Load()), m.owners) || !maps.Equal(listed, m.owners) || count != len(listed) || !maps.Equal(steered, buckets) {
		t.Fatalf("the table, the peers' lists or steering differ from %x", m.owners)
	}
	for host := range byte(4) {
		ip, want := inet.IPv4([4]byte{10, 0, 1, host}), spec.Key{}
		for bits := range 33 {
			if owner, ok := m.owners[netip.PrefixFrom(ip.Netip(), bits).Masked()]; ok {
				want = owner
			}
		}
		if got := d.routes.Load().lookup(&ip); got != d.Peer(want) {
			t.Fatalf("%v does not go to %x", ip.Netip(), want)
		}
	}
}

func TestChangeAgreesWithAPlainModel(t *testing.T) {
	privates := []spec.Key{{1: 1}, {1: 2}}
	publics := []spec.Key{{1}, {2}, {3}, {4}, noise.PublicKey(&privates[0]), noise.PublicKey(&privates[1])}
	rapid.Check(t, func(t *rapid.T) {
		d := (&Gateway{peersIn: make([]int, 8)}).NewDevice(1)
		model, steered := plainDevice{owners: map[netip.Prefix]spec.Key{}}, map[netip.Prefix]int{}
		for range 12 {
			c, published, before := drawChange(t, privates, publics), d.routes.Load(), maps.Clone(model.owners)
			outcome := d.Change(c)
			model.change(c)
			for _, prefix := range outcome.Unrouted {
				delete(steered, prefix)
			}
			for _, r := range outcome.Routed {
				steered[r.Prefix] = r.Bucket
			}
			model.check(t, d, steered)
			if !maps.Equal(ownersIn(published), before) {
				t.Fatal("a table changed under the workers")
			}
		}
	})
}

func TestCheckRefuses(t *testing.T) {
	d := (&Gateway{peers: spec.MaxPeers}).NewDevice(1)
	mapped := []spec.AllowedIP{{Prefix: netip.MustParsePrefix("::ffff:10.0.0.1/128")}}
	for want, pc := range map[error]spec.PeerChange{unix.ENOSPC: {}, unix.EINVAL: {AllowedIPs: mapped}, nil: {UpdateOnly: true}} {
		if err := d.Check(&spec.TunnelChange{Peers: []spec.PeerChange{pc}}); !errors.Is(err, want) {
			t.Errorf("%+v: got %v, want %v", pc, err, want)
		}
	}
}
