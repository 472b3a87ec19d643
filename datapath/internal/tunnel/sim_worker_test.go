package tunnel

import (
	"bytes"
	"slices"
	"time"

	"golang.org/x/crypto/chacha20poly1305"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
)

// simWorker is a worker's Host and Wire. Like an Outbox, it reads what it is
// given only when it settles, and then uses the space again.
type simWorker struct {
	*site
	id      int
	tunnels *Worker
	inbox   Inbox
	scratch []byte
	used    int
	queued  []func()
}

func (w *simWorker) read(read []byte) {
	p := &engine.Packet{Data: read, Segment: len(read)}
	w.in += PacketsIn(p)
	if got := w.tunnels.FromTUN(w.device, p); got != PacketsIn(p) {
		w.t.Fatalf("a read stands for %d packets, and for %d if its hand-off fails", got, PacketsIn(p))
	}
}

func (w *simWorker) receive(d datagram) {
	w.in++
	w.tunnels.FromPeer(w.device, 0, &engine.Packet{
		Data: bytes.Clone(d.data), Segment: len(d.data), Remote: w.other.outer, Local: w.outer.IP, TOS: d.path.TOS,
	})
}

func (w *simWorker) Bucket(id uint16) *Bucket {
	if w.route[id] != w.id || w.moving && id == w.peer.bucket {
		return nil
	}
	return &w.buckets[id]
}

func (w *simWorker) Pass(bucket uint16, kind engine.Kind, _ uint32, p *engine.Packet) {
	held := passed{bucket: bucket, kind: kind, packet: *p}
	held.packet.Data = bytes.Clone(p.Data)
	w.passed = append(w.passed, held)
}

func (w *simWorker) InboxOf(bucket uint16) *Inbox { return &w.workers[w.route[bucket]].inbox }

func (w *simWorker) Reserve(size int) []byte {
	if w.used+size > len(w.scratch) {
		return nil
	}
	w.used += size
	return w.scratch[w.used-size : w.used : w.used]
}

func (w *simWorker) Settle() {
	for _, send := range w.queued {
		send()
	}
	for i := range w.used {
		w.scratch[i] = 0xa5
	}
	w.queued, w.used = nil, 0
}

func (w *simWorker) Write(_ *engine.Socket, parts [][]byte, packets int) {
	w.out += packets
	parts = slices.Clone(parts)
	w.queued = append(w.queued, func() { w.written = append(w.written, slices.Concat(parts...)[vnet.HeaderSize:]) })
}

func (w *simWorker) Send(_ *engine.Socket, path *engine.Path, data []byte, segment int) {
	for msg := range slices.Chunk(data, segment) {
		w.out++
		d := datagram{from: w.site, at: w.now, path: *path, data: bytes.Clone(msg)}
		if kind, index := noise.Classify(msg); kind == noise.TypeData {
			w.checkSealed(index, msg)
		}
		w.queued = append(w.queued, func() {
			if !bytes.Equal(d.data, msg) {
				w.t.Fatalf("a message changed after it was queued")
			}
			w.sent, w.flight = append(w.sent, d), append(w.flight, d)
		})
	}
}

func (w *simWorker) checkSealed(index uint32, msg []byte) {
	sessions := w.sessions()
	i := slices.IndexFunc(sessions, func(s *session) bool { return s.keyed && s.remote == index })
	if i < 0 || sessions[i].keys.Send == [32]byte{} || w.now-sessions[i].born >= 180*time.Second {
		w.t.Fatalf("data for index %d has no live key", index)
	}
	n := nonce{sessions[i].keys.Send, noise.DataCounter(msg)}
	if w.nonces[n] {
		w.t.Fatalf("counter %d was used twice", n.counter)
	}
	w.nonces[n] = true
	cipher, _ := chacha20poly1305.New(n.key[:])
	if _, err := cipher.Open(nil, append(make([]byte, 4), msg[8:16]...), msg[noise.DataHeaderSize:], nil); err != nil {
		w.t.Fatalf("message %d is not sealed with its session's key", n.counter)
	}
}
