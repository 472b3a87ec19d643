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

// incoming is a data message in the batch.
type incoming struct {
	session *session
	msg     []byte
	arrival
}

// FromPeer takes what came to one of d's listeners. A train can mix messages
// for different owners.
func (w *Worker) FromPeer(d *Device, listener uint32, p *engine.Packet) {
	from := arrival{p.Remote, p.Local, p.TOS}
	for rest := p.Data; ; {
		msg := rest[:min(p.Segment, len(rest))]
		if bucket, ours := w.receive(d, msg, &from); !ours {
			w.segment = engine.Packet{Data: msg, Segment: len(msg), Remote: from.remote, Local: from.local, TOS: from.tos}
			w.Host.Pass(bucket, engine.Listener, listener, &w.segment)
		}
		if rest = rest[len(msg):]; len(rest) == 0 {
			return
		}
	}
}

// receive handles a message, or names the bucket whose owner has to.
func (w *Worker) receive(d *Device, msg []byte, from *arrival) (bucket uint16, ours bool) {
	kind, index := noise.Classify(msg)
	if kind == noise.TypeInvalid || from.remote.Port == 0 {
		w.drop(nil, drop.Malformed, 1)
		return 0, true
	}
	if kind == noise.TypeInitiation {
		w.receiveInitiation(d, msg, from)
		return 0, true
	}
	s := w.gateway.session(index)
	if s == nil || s.device != d {
		w.drop(nil, drop.UnknownIndex, 1)
		return 0, true
	}
	b := w.Host.Bucket(s.bucket)
	if b == nil {
		return s.bucket, false
	}
	b.Load++
	switch {
	case kind == noise.TypeResponse:
		w.receiveResponse(s, msg, from)
	case kind == noise.TypeCookieReply:
		w.receiveCookie(s.peer, msg)
	case !s.keyed:
		w.drop(s.peer, drop.UnknownIndex, 1)
	case *w.Now-s.born >= rejectAfter:
		w.drop(s.peer, drop.KeyExpired, 1)
	default:
		w.opens = append(w.opens, aead.Job{Key: &s.keys.Receive, Counter: noise.DataCounter(msg), Data: msg[noise.DataHeaderSize:]})
		w.incoming = append(w.incoming, incoming{s, msg, *from})
		if len(w.opens) == batchSize {
			w.open()
		}
	}
	return 0, true
}

// open decrypts the batch and writes it to the TUNs.
func (w *Worker) open() {
	if len(w.opens) == 0 {
		return
	}
	w.cipher.Open(w.opens)
	d := w.incoming[0].session.device
	w.coalescer.UDP = d.USO
	for i := range w.incoming {
		in := &w.incoming[i]
		packet, why := w.accept(in, &w.opens[i])
		switch {
		case why != drop.None:
			w.drop(in.session.peer, why, 1)
		case packet == nil:
			w.Counts.Absorbed++
		default:
			if in.session.device != d {
				w.write(d)
				d = in.session.device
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
	w.heard(p, &in.arrival, len(in.msg))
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
