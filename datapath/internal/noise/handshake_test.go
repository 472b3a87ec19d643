package noise

import (
	"bytes"
	"crypto/ecdh"
	"encoding/hex"
	"flag"
	"math/rand/v2"
	"os"
	"reflect"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line may still override it
	os.Exit(m.Run())
}

var epoch = time.Unix(1_700_000_000, 0)

func testKey(n byte) *Key {
	var k Key
	_, _ = rand.NewChaCha8([32]byte{n}).Read(k[:])
	return &k
}

func drawKey(t *rapid.T, label string) *Key {
	return (*Key)(rapid.SliceOfN(rapid.Byte(), 32, 32).Draw(t, label))
}

// pair is two sides that know each other.
type pair struct {
	initiator, responder *Identity
	secret               Secret
	psk                  *Key
}

func newPair(initiator, responder, psk *Key) *pair {
	p := &pair{initiator: NewIdentity(initiator), responder: NewIdentity(responder), psk: psk}
	p.secret, _ = p.initiator.Secret(&p.responder.Public)
	return p
}

func testPair() *pair { return newPair(testKey(1), testKey(2), testKey(3)) }

func (p *pair) initiate() (msg Initiation, pending Pending) {
	pending, _ = p.initiator.Initiate(&msg, 11, &p.responder.Public, &p.secret, TimestampAt(epoch), testKey(4))
	return msg, pending
}

func (p *pair) respond(msg *Initiation) (out Response, keys Keys, ok bool) {
	var in Incoming
	if !in.OpenStatic(p.responder, msg) {
		return out, keys, false
	}
	if _, ok := in.OpenTimestamp(&p.secret); !ok {
		return out, keys, false
	}
	keys, ok = in.Respond(&out, 22, p.psk, testKey(5))
	return out, keys, ok
}

func TestBothSidesAgree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := newPair(drawKey(t, "initiator"), drawKey(t, "responder"), drawKey(t, "psk"))
		first, second := rapid.Uint32().Draw(t, "first"), rapid.Uint32().Draw(t, "second")
		sent := TimestampAt(time.Unix(0, rapid.Int64Min(0).Draw(t, "time")))
		e1, e2 := drawKey(t, "e1"), drawKey(t, "e2")

		var msg Initiation
		pending, ok := p.initiator.Initiate(&msg, first, &p.responder.Public, &p.secret, sent, e1)
		var in Incoming
		if !ok || !p.responder.CheckMAC1(msg[:]) || !in.OpenStatic(p.responder, &msg) || in.Peer != p.initiator.Public {
			t.Fatal("initiation refused")
		}
		secret, _ := p.responder.Secret(&in.Peer)
		if got, ok := in.OpenTimestamp(&secret); !ok || got != sent {
			t.Fatalf("timestamp %x, want %x", got, sent)
		}
		var reply Response
		theirs, ok := in.Respond(&reply, second, p.psk, e2)
		if !ok || !p.initiator.CheckMAC1(reply[:]) || reply.Receiver() != first || reply.Sender() != second {
			t.Fatalf("bad response %x", reply)
		}
		ours, ok := pending.Finish(p.initiator, &reply, p.psk)
		if !ok || ours.Send != theirs.Receive || ours.Receive != theirs.Send || ours.Send == ours.Receive {
			t.Fatal("the keys do not pair up")
		}
		if in != (Incoming{}) || *e1 != (Key{}) || *e2 != (Key{}) {
			t.Fatal("secrets were left behind")
		}
	})
}

func TestEveryByteIsAuthenticated(t *testing.T) {
	p := testPair()
	msg, pending := p.initiate()
	reply, _, _ := p.respond(&msg)
	// Only mac1 covers the type and the indexes.
	for i := range InitiationSize - macSize {
		bad := msg
		bad[i] ^= 1 << (i % 8)
		if _, _, ok := p.respond(&bad); p.responder.CheckMAC1(bad[:]) || ok && i >= 8 && i < 116 {
			t.Errorf("initiation accepted with byte %d changed", i)
		}
	}
	for i := range ResponseSize - macSize {
		bad := reply
		bad[i] ^= 1 << (i % 8)
		if _, ok := pending.Finish(p.initiator, &bad, p.psk); p.initiator.CheckMAC1(bad[:]) || ok && i >= 12 && i < 60 {
			t.Errorf("response accepted with byte %d changed", i)
		}
	}
	if _, ok := pending.Finish(p.initiator, &reply, new(Key)); ok {
		t.Error("response accepted with the wrong preshared key")
	}
	if _, ok := pending.Finish(p.initiator, &reply, p.psk); !ok {
		t.Error("forgeries spoiled the handshake")
	}
}

func TestClaimingAKeyIsNotEnough(t *testing.T) {
	p := testPair()
	for _, guess := range []Secret{{1}, {}} {
		var msg Initiation
		p.initiator.Initiate(&msg, 1, &p.responder.Public, &guess, TimestampAt(epoch), testKey(4))
		var in Incoming
		if !in.OpenStatic(p.responder, &msg) {
			t.Fatal("the claim itself should open")
		}
		if _, ok := in.OpenTimestamp(&p.secret); ok {
			t.Error("authenticated without the secret")
		}
		if _, ok := in.Respond(new(Response), 2, p.psk, testKey(5)); ok {
			t.Error("responded after a failed step")
		}
	}
}

func TestStepsOutOfTurnFail(t *testing.T) {
	p := testPair()
	msg, _ := p.initiate()
	var in Incoming
	if _, ok := in.OpenTimestamp(&p.secret); ok {
		t.Error("OpenTimestamp came first")
	}
	in.OpenStatic(p.responder, &msg)
	if _, ok := in.Respond(new(Response), 2, p.psk, testKey(5)); ok {
		t.Error("Respond skipped OpenTimestamp")
	}
}

func TestWipedPendingAcceptsNothing(t *testing.T) {
	p := testPair()
	// What a stranger can compute from the zero state and our public key.
	forger := Incoming{Peer: p.initiator.Public, next: stepRespond}
	*forger.msg.ephemeral() = PublicKey(new(Key))
	var reply Response
	if _, ok := forger.Respond(&reply, 1, new(Key), testKey(5)); !ok {
		t.Fatal("could not forge")
	}
	_, pending := p.initiate()
	pending.Wipe()
	if _, ok := pending.Finish(p.initiator, &reply, new(Key)); ok {
		t.Error("accepted")
	}
}

var lowOrder = []string{
	"0000000000000000000000000000000000000000000000000000000000000000",
	"0100000000000000000000000000000000000000000000000000000000000000",
	"e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
	"5f9c95bca3508c24b1d0b1559c83ef5b04445cc4581c8e86d8224eddd09f1157",
	"ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
	"edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
	"eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff",
}

func TestLowOrderPointsAreRefused(t *testing.T) {
	p := testPair()
	for _, text := range lowOrder {
		b, _ := hex.DecodeString(text)
		point := (*Key)(b)
		if _, ok := p.initiator.Secret(point); ok {
			t.Errorf("%s: Secret accepted it", text)
		}
		if _, ok := p.initiator.Initiate(new(Initiation), 1, point, &p.secret, Timestamp{}, testKey(4)); ok {
			t.Errorf("%s: Initiate accepted it", text)
		}

		// Messages that are right for a shared secret of zero.
		var msg Initiation
		*msg.ephemeral() = *point
		tr := p.responder.start
		tr.mixEphemeral(point)
		tr.mixSecret(new([32]byte))
		tr.seal(msg.static(), p.initiator.Public[:])
		if new(Incoming).OpenStatic(p.responder, &msg) {
			t.Errorf("%s: OpenStatic accepted it", text)
		}

		_, pending := p.initiate()
		var reply Response
		*reply.ephemeral() = *point
		tr = transcript{chain: pending.Chain, hash: pending.Hash}
		tr.mixEphemeral(point)
		tr.mixSecret(new([32]byte))
		tr.mixSecret(new([32]byte))
		tr.mixPreshared(p.psk)
		tr.seal(reply.empty(), nil)
		if _, ok := pending.Finish(p.initiator, &reply, p.psk); ok {
			t.Errorf("%s: Finish accepted it", text)
		}
	}
}

func TestX25519MatchesStandardLibrary(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		private, point := drawKey(t, "private"), drawKey(t, "point")
		id := NewIdentity(private)
		ours, _ := ecdh.X25519().NewPrivateKey(private[:])
		theirs, _ := ecdh.X25519().NewPublicKey(point[:])
		want, err := ours.ECDH(theirs)
		got, ok := id.Secret(point)
		if ok != (err == nil) || ok && !bytes.Equal(got[:], want) || !bytes.Equal(id.Public[:], ours.PublicKey().Bytes()) {
			t.Fatalf("got %x, want %x", got, want)
		}
	})
}

func TestStateHoldsNoPointers(t *testing.T) {
	var plain func(reflect.Type) bool
	plain = func(typ reflect.Type) bool {
		if typ.Kind() == reflect.Array {
			return plain(typ.Elem())
		}
		if typ.Kind() != reflect.Struct {
			return typ.Kind() <= reflect.Uint64
		}
		for field := range typ.Fields() {
			if !plain(field.Type) {
				return false
			}
		}
		return true
	}
	type state struct {
		Identity
		Incoming
		Pending
		Holder
		Keys
	}
	if !plain(reflect.TypeFor[state]()) {
		t.Error("found a pointer")
	}
}

func FuzzMessage(f *testing.F) {
	p := testPair()
	msg, pending := p.initiate()
	reply, _, _ := p.respond(&msg)
	issuer := NewIssuer(&[32]byte{1})
	var cookie CookieReply
	issuer.Reply(&cookie, 0, p.responder, msg[:], &client, new([24]byte))
	for _, seed := range [][]byte{msg[:], reply[:], cookie[:], {0: 4, 31: 0}} {
		f.Add(bytes.Clone(seed))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		forged := p.responder.CheckMAC1(b) && !bytes.HasPrefix(b, msg[:132]) || issuer.CheckMAC2(0, b, &client)
		switch typ, _ := Classify(b); typ {
		case TypeInitiation:
			_, _, ok := p.respond((*Initiation)(b))
			forged = forged || ok && !bytes.Equal(b[8:116], msg[8:116])
		case TypeResponse:
			_, ok := pending.Finish(p.initiator, (*Response)(b), p.psk)
			forged = forged || ok && !bytes.Equal(b[12:60], reply[12:60])
		case TypeCookieReply:
			holder := Holder{LastMAC1: [macSize]byte(msg[116:])}
			forged = holder.Accept(0, &p.responder.Public, (*CookieReply)(b)) && !bytes.Equal(b[8:], cookie[8:])
		case TypeData:
			DataCounter(b)
		case TypeInvalid:
		}
		if forged {
			t.Errorf("accepted %x", b)
		}
	})
}
