package queue

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"runtime"
	"testing"

	"pgregory.net/rapid"

	"weir/datapath/internal/engine"
	"weir/internal/inet"
)

type record struct {
	origin Origin
	packet engine.Packet
}

func TestAgainstASlice(t *testing.T) {
	const size = 4096
	rapid.Check(t, func(t *rapid.T) {
		q, err := New(size)
		if err != nil {
			t.Fatal(err)
		}
		defer q.Close()
		var put, published, drained, lent []record
		used := 0
		t.Repeat(map[string]func(*rapid.T){
			"put": func(t *rapid.T) {
				n, length := rapid.Byte().Draw(t, "n"), rapid.IntRange(0, size/3).Draw(t, "length")
				r := record{Origin{uint32(n), engine.Kind(n % 3)}, engine.Packet{
					Data: bytes.Repeat([]byte{n}, length), Segment: int(n), TOS: n,
					Remote: inet.Addr{IP: inet.IP{15: n}, Port: uint16(n), Zone: uint32(n)}, Local: inet.IP{n},
				}}
				if q.Put(r.origin, &r.packet) {
					put, used = append(put, r), used+recordSize(length)
				} else if used+recordSize(length)+recordSize(size/3) <= size { // one skip may be wasted
					t.Fatalf("full with %d bytes in use", used)
				}
			},
			"publish": func(t *rapid.T) {
				if q.Publish() != (len(put) > 0) {
					t.Fatalf("Publish is wrong about %d packets", len(put))
				}
				published, put = append(published, put...), nil
			},
			"drain": func(*rapid.T) {
				q.Drain(new(engine.Packet), func(o Origin, p *engine.Packet) { lent = append(lent, record{o, *p}) })
				drained, published = append(drained, published...), nil
			},
			"release": func(*rapid.T) {
				q.Release()
				for _, r := range drained {
					used -= recordSize(len(r.packet.Data))
				}
				drained, lent = nil, nil
			},
			"reset": func(*rapid.T) {
				q.Reset()
				put, published, drained, lent, used = nil, nil, nil, nil, 0
			},
			"": func(t *rapid.T) {
				if !reflect.DeepEqual(lent, drained) {
					t.Fatalf("the reader has %v, want %v", lent, drained)
				}
			},
		})
	})
}

func TestTwoThreads(t *testing.T) {
	const packets = 100_000
	q, err := New(1 << 16)
	if err != nil {
		t.Fatal(err)
	}
	defer q.Close()
	payload := func(n uint32) []byte { return bytes.Repeat(binary.LittleEndian.AppendUint32(nil, n), int(n%100)) }
	done := make(chan struct{})
	go func() {
		defer close(done)
		for n := range uint32(packets) {
			for p := (engine.Packet{Data: payload(n)}); !q.Put(Origin{Socket: n}, &p); {
				runtime.Gosched()
			}
			q.Publish()
		}
	}()
	for next := uint32(0); next < packets; runtime.Gosched() {
		q.Drain(new(engine.Packet), func(o Origin, p *engine.Packet) {
			if !t.Failed() && (o.Socket != next || !bytes.Equal(p.Data, payload(next))) {
				t.Errorf("got packet %d, want %d intact", o.Socket, next)
			}
			next++
		})
		q.Release()
	}
	<-done
}
