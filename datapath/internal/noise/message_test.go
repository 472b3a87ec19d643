package noise

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/tai64n"
	"pgregory.net/rapid"
)

func TestClassify(t *testing.T) {
	for _, word := range []uint32{0, 1, 2, 3, 4, 5, 0x101, 0x10002, 0x1000003, 0x104, 0x4000000} {
		for size := range 200 {
			msg := make([]byte, 200)
			binary.LittleEndian.PutUint32(msg, word)
			msg[4], msg[8] = 44, 88
			want, wantIndex := TypeInvalid, uint32(0)
			switch {
			case word == 1 && size == 148:
				want = TypeInitiation
			case word == 2 && size == 92:
				want, wantIndex = TypeResponse, 88
			case word == 3 && size == 64:
				want, wantIndex = TypeCookieReply, 44
			case word == 4 && size >= 32:
				want, wantIndex = TypeData, 44
			}
			if got, index := Classify(msg[:size:size]); got != want || index != wantIndex {
				t.Errorf("type %#x, %d bytes: got %d for %d, want %d for %d", word, size, got, index, want, wantIndex)
			}
		}
	}
}

func TestDataHeaderRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		receiver, counter := rapid.Uint32().Draw(t, "receiver"), rapid.Uint64().Draw(t, "counter")
		msg := bytes.Repeat([]byte{0xff}, KeepaliveSize)
		PutDataHeader(msg, receiver, counter)
		if typ, index := Classify(msg); typ != TypeData || index != receiver || DataCounter(msg) != counter {
			t.Fatalf("wrote %x", msg)
		}
	})
}

func TestTimestamp(t *testing.T) {
	before := Timestamp(tai64n.Now())
	ours := TimestampAt(time.Now())
	if after := Timestamp(tai64n.Now()); before.After(ours) || ours.After(after) {
		t.Errorf("%x is not between wireguard-go's %x and %x", ours, before, after)
	}
	rapid.Check(t, func(t *rapid.T) {
		at := time.Unix(0, rapid.Int64Min(0).Draw(t, "time"))
		first, second := TimestampAt(at), TimestampAt(at.Add(17*time.Millisecond))
		if !second.After(first) || first.After(first) || !first.After(Timestamp{}) || [3]byte(first[9:]) != [3]byte{} {
			t.Fatalf("%x, then %x", first, second)
		}
	})
}
