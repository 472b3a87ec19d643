package vnet

import (
	"encoding/binary"
	"math/bits"
)

const (
	// Headroom is the space before each packet that a Coalescer may write to.
	// It is the length of a WireGuard data header.
	Headroom = 16
	// MaxBatch is the number of packets that a Coalescer holds.
	MaxBatch = 1024
	// MaxSegments is the most packets in one Write, as in the kernel's UDP GRO.
	MaxSegments = 64

	maxTrainSize = 65535 // with its IP header
	flowBits     = 11
)

// Write is one write to a TUN, which stands for 1+len(Tail) packets.
type Write struct {
	Head []byte   // the virtio-net header and the first packet
	Tail [][]byte // the payloads that follow; nil for a lone packet
}

// Coalescer joins consecutive TCP segments, or UDP datagrams, of one flow into
// a train that the kernel takes in one write. No payload is copied, and a
// flow's packets keep their order.
//
// The kernel trusts a train's checksum, so every packet in one is verified
// here. A lone packet is left for the kernel to verify. The zero value is ready
// for use.
type Coalescer struct {
	// UDP also joins datagrams. Set it only if the TUN accepted TUN_F_USO4
	// and TUN_F_USO6, and only between batches.
	UDP bool

	packets, count int // added, and writes that they make
	joined         int // payloads in use
	// Writes below floor are closed: a later packet may be of their flow.
	floor int
	// seed changes with each batch, so that no two flows share a slot for long.
	seed uint64
	// flows maps a flow's hash to the last write with that hash. It is never
	// cleared: a packet always overwrites its slot, so a stale one can only
	// name another flow's write, whose headers will not match.
	flows [1 << flowBits]uint16

	writes   [MaxBatch]Write
	trains   [MaxBatch]train
	payloads [MaxBatch]payload
	tails    [MaxBatch][]byte
}

// train is the state of the write with the same index.
type train struct {
	hash        uint64
	closed      bool
	push        bool   // the last segment had PSH
	followers   uint16 // packets after the first
	extra       uint16 // their payload bytes
	first, last uint16 // of them, in payloads
}

type payload struct {
	data []byte
	next uint16
}

// Full reports whether Flush must be called before another Add.
func (c *Coalescer) Full() bool { return c.packets == MaxBatch }

// Add takes Headroom bytes followed by a packet as Trim returned it. Both may
// be changed, and must stay in place until the batch has been written. Add
// panics if c is full.
func (c *Coalescer) Add(buf []byte) {
	if c.Full() {
		panic("vnet: Add to a full Coalescer")
	}
	c.packets++
	packet := buf[Headroom:]
	if hash, ok := flowHash(packet, c.seed); ok {
		slot := &c.flows[hash>>(64-flowBits)]
		if i := int(*slot); i >= c.floor && i < c.count && c.trains[i].hash == hash && c.join(i, packet) {
			return
		}
		*slot = uint16(c.count)
		c.trains[c.count] = train{hash: hash}
	} else {
		c.trains[c.count] = train{}
		c.floor = c.count + 1
	}
	head := buf[Headroom-HeaderSize:]
	*(*[HeaderSize]byte)(head) = [HeaderSize]byte{}
	w := &c.writes[c.count]
	w.Head, w.Tail = head, nil
	c.count++
}

// flowHash hashes the addresses and ports of a whole TCP or UDP packet that has
// no IP options or extension headers, and fails for any other.
func flowHash(packet []byte, seed uint64) (hash uint64, ok bool) {
	le := binary.LittleEndian
	var hosts uint64
	var ports uint32
	var protocol uint8
	switch {
	case packet[0] == 0x45 && len(packet) >= ip4Size+udpSize && get16(packet, ip4Fragment)&^ip4DontFragment == 0:
		hosts, ports, protocol = le.Uint64(packet[ip4Source:]), le.Uint32(packet[ip4Size:]), packet[ip4Protocol]
	case !is4(packet) && len(packet) >= ip6Size+udpSize:
		hosts = mix(le.Uint64(packet[ip6Source:])^le.Uint64(packet[ip6Dest+8:])) ^
			le.Uint64(packet[ip6Source+8:]) ^ bits.RotateLeft64(le.Uint64(packet[ip6Dest:]), 32)
		ports, protocol = le.Uint32(packet[ip6Size:]), packet[ip6Next]
	}
	return (mix(hosts^seed) ^ uint64(ports)) * golden, protocol == protoTCP || protocol == protoUDP
}

const golden = 0x9e3779b97f4a7c15 // 2^64 divided by the golden ratio

func mix(v uint64) uint64 {
	hi, lo := bits.Mul64(v, golden)
	return hi ^ lo
}

// join appends packet to write i if it can.
func (c *Coalescer) join(i int, packet []byte) bool {
	t, head := &c.trains[i], c.writes[i].Head[HeaderSize:]
	if t.closed || !sameIP(head, packet, t.followers+1) {
		return false
	}
	start, protocol := plainTransport(packet)
	var n int
	if protocol == protoTCP {
		n = continuesTCP(head[start:], packet[start:], t.extra)
	} else if c.UDP {
		n = continuesUDP(head[start:], packet[start:])
	}
	data := packet[start+n:]
	if n == 0 || len(data) == 0 || len(packet) > len(head) || len(head)+int(t.extra)+len(data) > maxTrainSize {
		return false
	}
	if t.followers == 0 && !checksumsValid(head) || !checksumsValid(packet) {
		return false
	}

	at := uint16(c.joined)
	c.joined++
	c.payloads[at].data = data
	if t.followers == 0 {
		t.first = at
	} else {
		c.payloads[t.last].next = at
	}
	t.last = at
	t.followers++
	t.extra += uint16(len(data))
	t.push = protocol == protoTCP && packet[start+tcpFlags]&tcpPSH != 0
	t.closed = t.push || len(packet) < len(head) || t.followers == MaxSegments-1
	return true
}

// Flush ends the batch and returns its writes, which must be made in order.
// The slice and each Tail are valid until the next Add.
func (c *Coalescer) Flush() []Write {
	tails := c.tails[:c.joined]
	for i := 0; len(tails) > 0; i++ {
		t, w := &c.trains[i], &c.writes[i]
		if t.followers == 0 {
			continue
		}
		w.Tail, tails = tails[:t.followers:t.followers], tails[t.followers:]
		at := t.first
		for j := range w.Tail {
			w.Tail[j], at = c.payloads[at].data, c.payloads[at].next
		}
		t.describe(w.Head)
	}
	writes := c.writes[:c.count]
	c.packets, c.count, c.joined, c.floor = 0, 0, 0, 0
	c.seed += golden
	return writes
}

// describe makes the first packet's headers, and the virtio-net header before
// them, those of the whole train.
func (t *train) describe(head []byte) {
	packet := head[HeaderSize:]
	start, protocol := plainTransport(packet)
	l4, total := packet[start:], len(packet)+int(t.extra)
	kind, size, field := uint8(gsoUDP), udpSize, udpChecksum
	if protocol == protoTCP {
		kind, size, field = tcpGSOType(packet), tcpHeaderLen(l4), tcpChecksum
		if t.push {
			l4[tcpFlags] |= tcpPSH
		}
	} else {
		put16(l4, udpLength, uint16(total-start))
	}
	setLength(packet, total)
	put16(l4, field, fold(pseudoSum(packet, protocol, total-start)))
	header{
		flags:          flagNeedsChecksum,
		gsoType:        kind,
		headerLen:      uint16(start + size),
		gsoSize:        uint16(len(l4) - size),
		checksumStart:  uint16(start),
		checksumOffset: uint16(field),
	}.put((*[HeaderSize]byte)(head))
}
