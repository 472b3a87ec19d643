package tunnel

import (
	"net/netip"

	"weir/datapath/internal/aead"
	"weir/datapath/internal/engine"
	"weir/datapath/internal/journal"
	"weir/datapath/internal/noise"
	"weir/datapath/internal/vnet"
	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/stats"
)

// refuse drops a message that belongs to no known peer.
func (w *Worker) refuse(from *arrival, msg []byte, why drop.Reason) {
	w.Drops[why]++
	w.Journal.Refuse(&inet.Addr{IP: from.local}, &engine.Packet{Data: msg, Segment: len(msg), Remote: from.remote}, why)
}

// refuseUnrouted drops a read from the TUN for an address that no peer has.
func (w *Worker) refuseUnrouted(to *inet.IP, split *vnet.Splitter) {
	client := inet.Addr{IP: *to}
	w.Drops[drop.NoPeer] += uint64(split.Count())
	w.Journal.Drop(&client, drop.NoPeer, split.Count())
	if w.Journal.Tracing() && w.Journal.Follows(&client) {
		e := stats.Event{Action: stats.Dropped, Drop: drop.NoPeer, Down: true, Client: client.Netip()}
		carryInner(&e, split.Packet(), split.Count())
		w.Journal.Emit(&e)
	}
}

func carryInner(e *stats.Event, packet []byte, packets int) {
	source, destination := vnet.Source(packet), vnet.Destination(packet)
	e.Inner, e.Source, e.Destination = true, source.Netip(), destination.Netip()
	e.Packets, e.Bytes, e.Data, e.Size = packets, len(packet), packet, len(packet)
}

// trace completes and emits an event of p.
func (w *Worker) trace(p *Peer, e *stats.Event) {
	inner := e.Source
	if e.Down {
		inner = e.Destination
	}
	if w.Journal.FollowsPeer(&p.key, &p.endpoint, inner) {
		e.Peer, e.Client, e.Listen = p.key, p.endpoint.Netip(), netip.AddrPortFrom(p.local.Netip(), 0)
		w.Journal.Emit(e)
	}
}

// traceOpened traces a data message after its verdict.
func (w *Worker) traceOpened(in *incoming, job *aead.Job, why drop.Reason) {
	e := stats.Event{Action: stats.Keepalive, Drop: why}
	var packet []byte
	if why == drop.None || why == drop.SourceNotAllowed {
		packet = vnet.Trim(job.Data[:len(job.Data)-aead.TagSize])
	}
	if packet != nil {
		e.Action = stats.Decrypted
		carryInner(&e, packet, 1)
	} else { // the rest has been changed in place
		e.Packets, e.Bytes, e.Size, e.Data = 1, len(in.msg), len(in.msg), in.msg[:noise.DataHeaderSize]
	}
	if why != drop.None {
		e.Action = stats.Dropped
	}
	w.trace(in.session.peer, &e)
}

// traceRead traces a read from the TUN.
func (w *Worker) traceRead(p *Peer, action stats.Action, split *vnet.Splitter) {
	e := stats.Event{Action: action, Down: true}
	carryInner(&e, split.Packet(), split.Count())
	w.trace(p, &e)
}

// traceHandshake traces a handshake message that was sent, or accepted.
func (w *Worker) traceHandshake(p *Peer, msg []byte, down bool) {
	if !w.Journal.Tracing() {
		return
	}
	e := stats.Event{Action: stats.Handshake, Detail: "response", Down: down}
	if len(msg) == noise.InitiationSize {
		e.Detail = "initiation"
	}
	journal.Carry(&e, msg, len(msg))
	w.trace(p, &e)
}
