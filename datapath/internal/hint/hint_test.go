package hint

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"flag"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"weir/internal/inet"
	"weir/internal/spec"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func unhex(s string) []byte {
	b, _ := hex.DecodeString(s)
	return b
}

const draftKey = "8f95f09245765f80256934e50c66207f"

// From draft-ietf-quic-load-balancers-21. It prints the first byte of the one
// for configuration 3 as 12, which is configuration 0.
var vectors = []struct {
	config           int
	key, server, cid string
}{
	{0, "", "c4605e", "07c4605e4504cc4f"},
	{0, draftKey, "ed793a", "0720b1d07b359d3c"},
	{1, draftKey, "ed793a51d49b8f5fab65", "2fcc381bc74cb4fbad2823a3d1f8fed2"},
	{2, draftKey, "ed793a51d49b8f5f", "504dd2d05a7b0de9b2b9907afb5ecf8cc3"},
	{3, draftKey, "ed793a51d49b8f5fab", "725779c9cc86beb3a3a4a3ca96fce4bfe0cdbc"},
	{0, "fdf726a9893ec05c0632d3956680baf0", "31441a", "0767947d29be054a"},
}

func vectorConfig(i int) spec.QUICLB {
	v := vectors[i]
	return spec.QUICLB{ID: v.config, Key: string(unhex(v.key)), ServerIDLength: len(v.server) / 2, NonceLength: (len(v.cid)-len(v.server))/2 - 1}
}

func TestQUICLBVectors(t *testing.T) {
	scratch := new(Scratch)
	for i, v := range vectors {
		lb, cid := NewQUICLB([]spec.QUICLB{vectorConfig(i)}), unhex(v.cid)
		if got := lb.ServerID(append(cid, "payload"...), scratch); !bytes.Equal(got, unhex(v.server)) {
			t.Errorf("%s: server %x, want %s", v.cid, got, v.server)
		}
		if n := testing.AllocsPerRun(10, func() { lb.ServerID(cid, scratch) }); n != 0 {
			t.Errorf("%s: %v allocations", v.cid, n)
		}
		for _, unroutable := range [][]byte{nil, cid[:len(cid)-1], append([]byte{0xe0}, cid[1:]...), append([]byte{0xa0}, cid[1:]...)} {
			if got := lb.ServerID(unroutable, scratch); got != nil {
				t.Errorf("%x: server %x, want none", unroutable, got)
			}
		}
	}
}

func TestLongHeadersGiveBackTheirIDs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cid := rapid.SliceOfN(rapid.Byte(), 0, 30)
		to, from, version := cid.Draw(t, "to"), cid.Draw(t, "from"), rapid.Uint32Range(0, 2).Draw(t, "version")
		whole := slices.Concat(binary.BigEndian.AppendUint32([]byte{0xc0}, version), []byte{byte(len(to))}, to, []byte{byte(len(from))}, from)
		d := whole[:len(whole)-rapid.IntRange(0, min(len(whole)-1, 3)).Draw(t, "cut")]
		if version == 0 || len(from) < MinCID || len(from) > MaxCID || len(d) < len(whole) {
			from = nil
		}
		if len(to) < MinCID || len(to) > MaxCID || len(d) < 6+len(to) {
			to = nil
		}
		if got, long := QUICDestination(d); !long || !bytes.Equal(got, to) || !bytes.Equal(QUICSource(d), from) {
			t.Fatalf("%x is to %x from %x, want %x and %x", d, got, QUICSource(d), to, from)
		}
	})
}

func TestWireGuardIndexes(t *testing.T) {
	for _, c := range []struct {
		head             string
		size             int
		sender, receiver string
	}{
		{"\x01\x00\x00\x00", 148, "AAAA", ""}, {"\x02\x00\x00\x00", 92, "AAAA", "BBBB"}, {"\x03\x00\x00\x00", 64, "", "AAAA"},
		{"\x04\x00\x00\x00", 32, "", "AAAA"}, {"\x04\x00\x00\x00", 31, "", ""}, {"\x02\x00\x00\x00", 93, "", ""}, {"\x04\x00\x00\x01", 64, "", ""},
	} {
		d := append([]byte(c.head+"AAAABBBB"), make([]byte, c.size-12)...)
		if sender, receiver := WireGuardSender(d), WireGuardReceiver(d); string(sender) != c.sender || string(receiver) != c.receiver {
			t.Errorf("%d bytes of %x: from %q to %q", c.size, c.head, sender, receiver)
		}
	}
}

func FuzzDatagram(f *testing.F) {
	lb := NewQUICLB([]spec.QUICLB{vectorConfig(0), vectorConfig(2), vectorConfig(3), vectorConfig(4)})
	for _, v := range vectors {
		f.Add(unhex("40" + v.cid))
		f.Add(unhex("c00000000108" + v.cid + "0401020304"))
	}
	f.Add(append([]byte{2}, make([]byte, 91)...))
	f.Fuzz(func(t *testing.T, d []byte) {
		before := slices.Clone(d)
		cid, _ := QUICDestination(d)
		marked, _ := IKESPIs(d, 4500)
		bare, _ := IKESPIs(d, 500)
		lb.ServerID(cid, new(Scratch))
		for _, part := range [][]byte{cid, marked, bare, QUICSource(d), WireGuardSender(d), WireGuardReceiver(d)} {
			if len(part) > MaxCID || !bytes.Contains(before, part) || !bytes.Equal(d, before) {
				t.Fatalf("%x gave %x and became %x", before, part, d)
			}
		}
	})
}

func nthID(n int) ID {
	scope := NewScope(inet.Key{1, 2}, "test")
	return scope.ID(binary.BigEndian.AppendUint32(nil, uint32(n)))
}

func TestFirstWriterWinsUntilItExpires(t *testing.T) {
	table, id, now := NewTable(1), nthID(1), time.Hour
	want := func(at time.Duration, slot uint16, found bool) {
		t.Helper()
		if got, ok := table.Find(at, id); ok != found || ok && got != slot {
			t.Fatalf("at %v: slot %d, %v; want %d, %v", at-now, got, ok, slot, found)
		}
	}
	table.Learn(now, id, 7, time.Minute)
	table.Learn(now, id, 7, time.Second)
	table.Learn(now, id, 8, time.Hour)
	table.Forget(now, id, 8)
	want(now+time.Minute, 7, true)
	want(now+time.Minute+tick, 0, false)
	table.Learn(now+2*time.Minute, id, 8, time.Minute)
	want(now+2*time.Minute, 8, true)
	table.Forget(now+2*time.Minute, id, 8)
	want(now+2*time.Minute, 0, false)
}

func TestFloodEvictsNothing(t *testing.T) {
	const flows = 1 << 14
	table := NewTable(flows)
	var workers sync.WaitGroup
	learn := func(first, end int, slot uint16) {
		for w := range 4 {
			workers.Go(func() {
				for n := first + w; n < end; n += 4 {
					table.Learn(time.Hour, nthID(n), slot, time.Minute)
				}
			})
		}
		workers.Wait()
	}
	learn(0, flows, 1)
	learn(flows, 20*flows, 2)
	for n := range flows {
		if slot, ok := table.Find(time.Hour, nthID(n)); !ok || slot != 1 {
			t.Fatalf("hint %d: slot %d, %v", n, slot, ok)
		}
	}
}
