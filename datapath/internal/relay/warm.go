package relay

import "weir/datapath/internal/engine"

// Lookup is the search for one packet's flow, as far as Warm takes it.
type Lookup struct {
	bucket *Bucket // nil: there is nothing to find
	hash   uint32
	reply  bool
	id     uint32 // the flow's number plus one
}

// ClientLookup is for a packet that will go to FromClient with this hash.
func ClientLookup(b *Bucket, hash uint64) Lookup { return Lookup{bucket: b, hash: uint32(hash >> 32)} }

// ReplyLookup is for a packet that will go to FromBackend.
func ReplyLookup(b *Bucket, s *engine.Socket, p *engine.Packet) Lookup {
	key := replyKey{backend: p.Remote, source: p.Local, upstream: s.ID & 0xffff}
	return Lookup{bucket: b, hash: key.hash(), reply: true}
}

func (l *Lookup) index() *index {
	if l.reply {
		return &l.bucket.byReply
	}
	return &l.bucket.byClient
}

// Warm brings into the cache what a batch of packets will need. A lookup is a
// chain of misses, each waiting for the one before; taking all the chains a
// link at a time lets the CPU overlap them. The result only keeps the compiler
// from dropping the loads.
//
//go:noinline
func Warm(batch []Lookup) (sum int) {
	for i := range batch {
		if b := batch[i].bucket; b != nil {
			sum += b.Live + b.byClient.used + len(b.upstreams)
		}
	}
	for i := range batch {
		l := &batch[i]
		if l.bucket == nil || l.index().used == 0 {
			l.bucket = nil
			continue
		}
		cells := l.index().cells
		sum += int(cells[l.hash&uint32(len(cells)-1)].next)
		if l.bucket.flows.chunks[0] == nil || l.bucket.upstreams[0] == nil {
			sum++
		}
	}
	for i := range batch {
		l := &batch[i]
		if l.bucket == nil {
			continue
		}
		if id, ok := l.index().find(l.hash, func(uint32) bool { return true }); ok {
			f := l.bucket.flows.at(id)
			l.id = id + 1
			sum += int(f.client.IP[0]) + int(f.backend.Port) + int(f.offerAt) + int(f.down.Bytes)
		}
	}
	for i := range batch {
		if l := &batch[i]; l.id != 0 && !l.reply {
			sum += l.bucket.upstreams[l.bucket.flows.at(l.id-1).upstream].FD
		}
	}
	return sum
}
