package tunnel

import (
	"time"

	"weir/datapath/internal/aead"
	"weir/datapath/internal/engine"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/drop"
	"weir/internal/stats"
)

const (
	// trainBytes is what one send takes without being cut up in software.
	trainBytes = 65400
	// Each worker answers at most icmpBurst packets at once, then one each icmpGap.
	icmpGap   = time.Millisecond
	icmpBurst = 50
)

// outgoing is a message or train that can be sent once the batch is sealed.
type outgoing struct {
	device  *Device
	path    engine.Path
	data    []byte
	segment int
}

// FromTUN takes a read from d's TUN, and returns how many packets it stands for.
func (w *Worker) FromTUN(d *Device, read *engine.Packet) (packets int) {
	split := &w.splitter
	if !split.Reset(read.Data) {
		w.drop(nil, drop.BadInnerPacket, 1)
		return 1
	}
	packets = split.Count()
	destination := vnet.Destination(split.Packet())
	p := d.routes.Load().lookup(&destination)
	if p == nil {
		w.refuseUnrouted(&destination, split)
		w.unreachable(d, split.Packet())
		return packets
	}
	b := w.Host.Bucket(p.bucket)
	if b == nil {
		w.Host.Pass(p.bucket, engine.TUN, uint32(d.ID), read)
		return packets
	}
	b.Load += cost(len(read.Data))
	switch {
	case w.canSend(p, packets):
		w.sendData(p, split)
	case !p.hasEndpoint() || d.identity.Load() == nil:
		w.drop(p, drop.NoEndpoint, packets)
		w.unreachable(d, split.Packet())
	default:
		if w.Journal.Tracing() {
			w.traceRead(p, stats.Staged, split)
		}
		w.stage(p, read.Data, packets)
		w.initiate(p)
	}
	return packets
}

// PacketsIn is what FromTUN returns for read.
func PacketsIn(read *engine.Packet) int {
	var split vnet.Splitter
	split.Reset(read.Data)
	return max(1, split.Count())
}

func (w *Worker) canSend(p *Peer, packets int) bool {
	s := p.current
	return s != nil && *w.Now-s.born < rejectAfter && s.sent <= rejectAfterMessages-uint64(packets)
}

// messageSize pads a packet to 16 bytes, but never past the MTU.
func messageSize(packet, mtu int) int {
	return noise.KeepaliveSize + min((packet+15)&^15, max(mtu, packet))
}

// sendData lays the segments of one read side by side, as trains.
func (w *Worker) sendData(p *Peer, split *vnet.Splitter) {
	if w.Journal.Tracing() {
		w.traceRead(p, stats.Encrypted, split)
	}
	mtu, count := int(p.device.MTU.Load()), split.Count()
	size := messageSize(split.Size(0), mtu)
	tos := vnet.ECN(split.Packet())
	if tos == vnet.CE {
		tos = vnet.ECT0
	}
	for i := 0; i < count; {
		n := min(count-i, batchSize, max(1, trainBytes/size))
		train := w.reserve((n-1)*size + messageSize(split.Size(i+n-1), mtu))
		if train == nil {
			w.drop(p, drop.SendFull, count-i)
			break
		}
		for at := 0; at < len(train); at, i = at+size, i+1 {
			msg := train[at:min(at+size, len(train))]
			text := msg[noise.DataHeaderSize : len(msg)-aead.TagSize]
			clear(text[split.Segment(text, i):])
			w.number(p.current, msg)
		}
		w.queue(p, train, size, n, tos)
	}
	w.sent(p, true)
	w.keepFresh(p)
}

func (w *Worker) sendKeepalive(p *Peer) {
	if !w.canSend(p, 1) {
		w.initiate(p) // its end sends one
		return
	}
	if msg := w.reserve(noise.KeepaliveSize); msg != nil {
		w.Counts.Originated++
		w.number(p.current, msg)
		w.queue(p, msg, len(msg), 1, 0)
		if w.Journal.Tracing() {
			w.trace(p, &stats.Event{Action: stats.Keepalive, Down: true, Packets: 1, Bytes: len(msg)})
		}
	}
	w.sent(p, false)
	w.keepFresh(p)
}

func (w *Worker) keepFresh(p *Peer) {
	if s := p.current; s.sent > rekeyAfterMessages || s.initiator && *w.Now-s.born >= rekeyAfter {
		w.initiate(p)
	}
}

// number gives msg its header and nonce. This is the only place that uses one.
func (w *Worker) number(s *session, msg []byte) {
	noise.PutDataHeader(msg, s.remote, s.sent)
	w.seals = append(w.seals, aead.Job{Key: &s.keys.Send, Counter: s.sent, Data: msg[noise.DataHeaderSize:]})
	s.sent++
}

func (w *Worker) queue(p *Peer, data []byte, segment, packets int, tos uint8) {
	p.tx.Count(packets, len(data))
	w.outgoing = append(w.outgoing, outgoing{p.device, engine.Path{Remote: p.endpoint, Local: p.local, TOS: tos}, data, segment})
}

// reserve returns room for a message or train, or nil if the kernel has it all.
func (w *Worker) reserve(size int) []byte {
	if len(w.seals) >= batchSize || len(w.outgoing) >= batchSize {
		w.seal()
	}
	if buf := w.Wire.Reserve(size); buf != nil {
		return buf
	}
	w.seal()
	w.Wire.Settle()
	return w.Wire.Reserve(size)
}

// seal encrypts the batch and queues it on the Wire.
func (w *Worker) seal() {
	if len(w.outgoing) == 0 {
		return
	}
	w.cipher.Seal(w.seals)
	for i := range w.outgoing {
		out := &w.outgoing[i]
		socket := w.Ports[out.device.ID].V6
		if out.path.Remote.IP.Is4() {
			socket = w.Ports[out.device.ID].V4
		}
		if socket == nil {
			w.drop(nil, drop.Unreachable, (len(out.data)+out.segment-1)/out.segment)
			continue
		}
		w.Wire.Send(socket, &out.path, out.data, out.segment)
	}
	w.seals, w.outgoing = w.seals[:0], w.outgoing[:0]
}

// unreachable tells the sender of a packet that it cannot be delivered.
func (w *Worker) unreachable(d *Device, packet []byte) {
	if w.icmpAt > *w.Now {
		return
	}
	buf := w.reserve(vnet.HeaderSize + vnet.MaxUnreachable)
	if buf == nil {
		return
	}
	if n := vnet.Unreachable(buf[vnet.HeaderSize:], packet); n > 0 {
		w.icmpAt = max(w.icmpAt, *w.Now-icmpBurst*icmpGap) + icmpGap
		clear(buf[:vnet.HeaderSize])
		w.Counts.Originated++
		w.parts = append(w.parts[:0], buf[:vnet.HeaderSize+n])
		w.Wire.Write(w.Ports[d.ID].TUN, w.parts, 1)
	}
}
