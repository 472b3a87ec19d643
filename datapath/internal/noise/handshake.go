package noise

import "encoding/binary"

// Keys are the transport keys of one side. Both counters start at 0.
type Keys struct {
	Send, Receive [32]byte
}

// Incoming is an initiation on its way to a response: OpenStatic, then
// OpenTimestamp, then Respond. A step that fails or is out of turn wipes it,
// and so does Respond. The caller checks the MACs first.
type Incoming struct {
	// Peer is the static key that the initiator claims. Only OpenTimestamp
	// proves that the initiator holds it.
	Peer Key

	msg  Initiation
	t    transcript
	next step
}

type step uint8

const (
	stepTimestamp step = iota + 1
	stepRespond
)

// OpenStatic starts on msg and sets in.Peer. It costs one X25519 operation.
func (in *Incoming) OpenStatic(id *Identity, msg *Initiation) bool {
	*in = Incoming{msg: *msg, t: id.start, next: stepTimestamp}
	in.t.mixEphemeral(msg.ephemeral())
	if !in.t.mixDH(&id.private, msg.ephemeral()) || !in.t.open(in.Peer[:], in.msg.static()) {
		in.Wipe()
		return false
	}
	return true
}

// OpenTimestamp authenticates the initiation with the secret shared with
// in.Peer. It may still be a replay: respond only if the timestamp is after
// the last one accepted from that peer.
func (in *Incoming) OpenTimestamp(secret *Secret) (ts Timestamp, ok bool) {
	if in.next != stepTimestamp || !in.t.mixSecret((*[32]byte)(secret)) || !in.t.open(ts[:], in.msg.timestamp()) {
		in.Wipe()
		return Timestamp{}, false
	}
	in.next = stepRespond
	return ts, true
}

// Respond writes the response, with mac1 set and mac2 zero. ephemeral is 32
// fresh random bytes, and is wiped; psk is all zeros for a peer without one.
// It costs three X25519 operations.
func (in *Incoming) Respond(out *Response, sender uint32, psk, ephemeral *Key) (keys Keys, ok bool) {
	defer in.Wipe()
	defer wipe(ephemeral[:])
	if in.next != stepRespond {
		return Keys{}, false
	}
	*out = Response{}
	putStart(out[:], TypeResponse, sender)
	binary.LittleEndian.PutUint32(out[8:], in.msg.Sender())
	*out.ephemeral() = PublicKey(ephemeral)
	in.t.mixEphemeral(out.ephemeral())
	if !in.t.mixDH(ephemeral, in.msg.ephemeral()) || !in.t.mixDH(ephemeral, &in.Peer) {
		return Keys{}, false
	}
	in.t.mixPreshared(psk)
	in.t.seal(out.empty(), nil)
	putMAC1(out[:], &in.Peer)
	in.t.split(&keys.Receive, &keys.Send)
	return keys, true
}

// Wipe erases in. Call it on an initiation that will not be answered.
//
//go:noinline
func (in *Incoming) Wipe() { *in = Incoming{} }

// Pending is what an initiator keeps until the response arrives. It is
// secret. The zero value accepts no response.
type Pending struct {
	Chain, Hash [32]byte
	Ephemeral   Key
}

// Initiate writes an initiation for peer, with mac1 set and mac2 zero.
// ephemeral is 32 fresh random bytes, and is wiped. It costs two X25519
// operations.
func (id *Identity) Initiate(out *Initiation, sender uint32, peer *Key, secret *Secret, ts Timestamp, ephemeral *Key) (Pending, bool) {
	t := startTranscript(peer)
	defer t.wipe()
	defer wipe(ephemeral[:])

	*out = Initiation{}
	putStart(out[:], TypeInitiation, sender)
	*out.ephemeral() = PublicKey(ephemeral)
	t.mixEphemeral(out.ephemeral())
	if !t.mixDH(ephemeral, peer) {
		return Pending{}, false
	}
	t.seal(out.static(), id.Public[:])
	if !t.mixSecret((*[32]byte)(secret)) {
		return Pending{}, false
	}
	t.seal(out.timestamp(), ts[:])
	putMAC1(out[:], peer)
	return Pending{Chain: t.chain, Hash: t.hash, Ephemeral: *ephemeral}, true
}

// Finish authenticates a response, at the cost of two X25519 operations. The
// caller checks the MACs first.
//
// It leaves p as it is, so that a forgery cannot spoil the handshake. The same
// response would therefore yield the same keys again, and with them reused
// nonces: install the keys only once, and wipe p then.
func (p *Pending) Finish(id *Identity, msg *Response, psk *Key) (keys Keys, ok bool) {
	// Anyone could compute a response to the wiped state.
	if isZero(&p.Chain) {
		return Keys{}, false
	}
	t := transcript{chain: p.Chain, hash: p.Hash}
	defer t.wipe()
	t.mixEphemeral(msg.ephemeral())
	if !t.mixDH(&p.Ephemeral, msg.ephemeral()) || !t.mixDH(&id.private, msg.ephemeral()) {
		return Keys{}, false
	}
	t.mixPreshared(psk)
	if !t.open(nil, msg.empty()) {
		return Keys{}, false
	}
	t.split(&keys.Send, &keys.Receive)
	return keys, true
}

// Wipe erases p.
//
//go:noinline
func (p *Pending) Wipe() { *p = Pending{} }
