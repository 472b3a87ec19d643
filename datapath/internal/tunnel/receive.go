package tunnel

import (
	"weir/datapath/internal/aead"
	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/drop"
	"weir/internal/inet"
)

// arrival is how a message reached us.
type arrival struct {
	remote inet.Addr
	local  inet.IP
	tos    uint8
}

// incoming is a message in the batch that names a receiver index.
type incoming struct {
	device   *Device
	session  *session
	msg      []byte
	listener uint32
	index    uint32
	kind     noise.Type
	arrival
}

// FromPeer takes what came to one of d's listeners. A train can mix messages
// for different owners.
func (w *Worker) FromPeer(d *Device, listener uint32, p *engine.Packet) {
	from := arrival{p.Remote, p.Local, p.TOS}
	for rest := p.Data; ; {
		msg := rest[:min(p.Segment, len(rest))]
		switch kind, index := noise.Classify(msg); {
		case kind == noise.TypeInvalid || from.remote.Port == 0:
			w.refuse(&from, msg, drop.Malformed)
		case kind == noise.TypeInitiation:
			w.receiveInitiation(d, msg, &from)
		default:
			w.incoming = append(w.incoming, incoming{device: d, msg: msg, listener: listener, index: index, kind: kind, arrival: from})
			if len(w.incoming) == batchSize {
				w.open()
			}
		}
		if rest = rest[len(msg):]; len(rest) == 0 {
			return
		}
	}
}

// findSessions leaves in the batch the data messages that are ours to open.
//
// With many peers the slot, the session and the peer are each a cache miss.
// Every level has a short loop to itself, so that a batch's misses overlap.
func (w *Worker) findSessions() {
	batch := w.incoming
	for i := range batch {
		batch[i].session = w.gateway.slot(batch[i].index).Load()
	}
	for i := range batch {
		if in := &batch[i]; in.session != nil && (in.session.index != in.index || in.session.device != in.device) {
			in.session = nil
		}
	}
	kept := 0
	for i := range batch {
		if w.triage(&batch[i]) {
			if kept != i {
				batch[kept] = batch[i]
			}
			kept++
		}
	}
	w.incoming = batch[:kept]
	for i := range w.incoming {
		s := w.incoming[i].session
		p := s.peer
		w.warmth += s.sent + uint64(s.keys.Receive[0]) + uint64(p.endpoint.IP[0]) + p.tx.Packets + uint64(p.keepaliveAt) + uint64(p.keepalive)
	}
}

// triage reports whether in is data to open here, and deals with it otherwise.
func (w *Worker) triage(in *incoming) bool {
	s := in.session
	if s == nil && w.Successor != nil { // the index may be of its drawing
		w.forward(in.listener, in.msg, &in.arrival)
		return false
	}
	if s == nil {
		w.refuse(&in.arrival, in.msg, drop.UnknownIndex)
		return false
	}
	b := w.Host.Bucket(s.bucket)
	if b == nil {
		w.segment = engine.Packet{Data: in.msg, Segment: len(in.msg), Remote: in.remote, Local: in.local, TOS: in.tos}
		w.Host.Pass(s.bucket, engine.Listener, in.listener, &w.segment)
		return false
	}
	b.Load++
	switch {
	case in.kind == noise.TypeResponse:
		w.receiveResponse(s, in.msg, &in.arrival)
	case in.kind == noise.TypeCookieReply:
		w.receiveCookie(s.peer, in.msg)
	case !s.keyed:
		w.drop(s.peer, drop.UnknownIndex, 1)
	case *w.Now-s.born >= rejectAfter:
		w.drop(s.peer, drop.KeyExpired, 1)
	default:
		w.opens = append(w.opens, aead.Job{Key: &s.keys.Receive, Counter: noise.DataCounter(in.msg), Data: in.msg[noise.DataHeaderSize:]})
		return true
	}
	return false
}

// open decrypts the batch and writes it to the TUNs.
func (w *Worker) open() {
	if w.findSessions(); len(w.opens) == 0 {
		return
	}
	w.cipher.Open(w.opens)
	d := w.incoming[0].device
	w.coalescer.UDP = d.USO
	for i := range w.incoming {
		in := &w.incoming[i]
		packet, why := w.accept(in, &w.opens[i])
		if w.Journal.Tracing() {
			w.traceOpened(in, &w.opens[i], why)
		}
		switch {
		case why != drop.None:
			w.count(in.session.peer, why, 1)
		case packet == nil:
			w.Counts.Absorbed++
		default:
			if in.device != d {
				w.write(d)
				d = in.device
				w.coalescer.UDP = d.USO
			}
			w.coalescer.Add(in.msg[:vnet.Headroom+len(packet)])
		}
	}
	w.write(d)
	w.opens, w.incoming = w.opens[:0], w.incoming[:0]
}

// accept returns the inner packet of a decrypted message; a keepalive has none.
func (w *Worker) accept(in *incoming, job *aead.Job) ([]byte, drop.Reason) {
	s, p := in.session, in.session.peer
	switch {
	case !job.OK:
		return nil, drop.BadTag
	case !s.keyed: // an earlier message of this batch replaced it
		return nil, drop.KeyExpired
	case !s.window.accept(job.Counter): // last, or a forged counter could slide the window
		return nil, drop.Replay
	}
	// When a peer roams, its two paths may lead through different workers, and
	// the last messages of the old one come late.
	if s.window.isHighest(job.Counter) {
		p.follow(&in.arrival)
	}
	w.heard(p, len(in.msg))
	if s == p.next {
		p.next = nil
		w.establish(p, s)
	}
	if c := p.current; c != nil && c.initiator && !p.lastRekeyStarted && *w.Now-c.born >= lastRekey {
		p.lastRekeyStarted = true
		w.initiate(p)
	}
	if len(in.msg) == noise.KeepaliveSize {
		return nil, drop.None
	}
	w.heardData(p)
	packet := vnet.Trim(job.Data[:len(job.Data)-aead.TagSize])
	if packet == nil {
		return nil, drop.BadInnerPacket
	}
	if source, r := vnet.Source(packet), s.device.routes.Load(); source != p.source || r.generation != p.generation {
		if r.lookup(&source) != p {
			return nil, drop.SourceNotAllowed
		}
		p.source, p.generation = source, r.generation
	}
	if in.tos&vnet.CE == vnet.CE {
		vnet.SetCE(packet)
	}
	return packet, drop.None
}

func (w *Worker) write(d *Device) {
	for _, write := range w.coalescer.Flush() {
		w.parts = append(append(w.parts[:0], write.Head), write.Tail...)
		w.Wire.Write(w.Ports[d.ID].TUN, w.parts, len(w.parts))
	}
}
