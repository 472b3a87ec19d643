package noise

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"

	"golang.org/x/crypto/blake2s"
	"golang.zx2c4.com/wireguard/device"
	"pgregory.net/rapid"

	"weir/internal/inet"
)

var client = inet.Addr{IP: inet.IPv4([4]byte{192, 0, 2, 1}), Port: 4000}

func TestMACMatchesXCrypto(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		key := rapid.SliceOfN(rapid.Byte(), 1, 32).Draw(t, "key")
		msg := rapid.SliceOfN(rapid.Byte(), 200, 200).Draw(t, "msg")
		ours := newMACKey(key)
		theirs, _ := blake2s.New128(key)
		for i := range msg {
			theirs.Write(msg[i : i+1])
			if got := ours.sum(msg[:i+1]); !bytes.Equal(got[:], theirs.Sum(nil)) {
				t.Fatalf("%d bytes: got %x", i+1, got)
			}
		}
	})
}

func TestCookieLifecycle(t *testing.T) {
	p, issuer := testPair(), NewIssuer(&[32]byte{1})
	msg, _ := p.initiate()
	var holder Holder
	var reply CookieReply
	answer := func(msg []byte) bool {
		issuer.Reply(&reply, time.Second, p.responder, msg, &client, &[24]byte{7})
		return holder.Accept(time.Second, &p.responder.Public, &reply)
	}
	if answer(make([]byte, InitiationSize)) {
		t.Fatal("accepted a reply before anything was sent")
	}
	holder.Stamp(0, msg[:])
	if issuer.CheckMAC2(0, msg[:], &client) || [macSize]byte(msg[132:]) != [macSize]byte{} {
		t.Fatal("mac2 without a cookie")
	}
	if answer(make([]byte, InitiationSize)) || !answer(msg[:]) || answer(msg[:]) {
		t.Fatal("the reply to the last message must be accepted once, and no other")
	}
	if typ, index := Classify(reply[:]); typ != TypeCookieReply || index != msg.Sender() {
		t.Errorf("the reply is of type %d, for %d", typ, index)
	}

	holder.Stamp(115*time.Second, msg[:])
	if !issuer.CheckMAC2(119*time.Second, msg[:], &client) {
		t.Error("refused a good mac2")
	}
	if issuer.CheckMAC2(120*time.Second, msg[:], &client) {
		t.Error("the cookie did not rotate")
	}
	if other := NewIssuer(&[32]byte{2}); other.CheckMAC2(0, msg[:], &client) {
		t.Error("the cookie does not depend on the seed")
	}
	for _, from := range []inet.Addr{{IP: client.IP, Port: 1}, {Port: client.Port}, {IP: client.IP, Port: client.Port, Zone: 1}} {
		if issuer.CheckMAC2(0, msg[:], &from) {
			t.Errorf("the cookie also works from %v", from)
		}
	}
	if holder.Stamp(116*time.Second, msg[:]); [macSize]byte(msg[132:]) != [macSize]byte{} {
		t.Error("used an expired cookie")
	}
}

func TestCookiesWithWireGuardGo(t *testing.T) {
	id, issuer := NewIdentity(testKey(1)), NewIssuer(&[32]byte{1})
	for _, size := range []int{InitiationSize, ResponseSize} {
		msg := bytes.Repeat([]byte{9}, size)

		var generator device.CookieGenerator
		generator.Init(device.NoisePublicKey(id.Public))
		generator.AddMacs(msg)
		var ours CookieReply
		issuer.Reply(&ours, 0, id, msg, &client, &[24]byte{7})
		if !id.CheckMAC1(msg) || !generator.ConsumeReply(decode[device.MessageCookieReply](t, ours[:])) {
			t.Fatal("wireguard-go did not get our cookie")
		}
		if generator.AddMacs(msg); !issuer.CheckMAC2(0, msg, &client) {
			t.Error("refused wireguard-go's mac2")
		}

		var checker device.CookieChecker
		checker.Init(device.NoisePublicKey(id.Public))
		var holder Holder
		msg[20]++
		putMAC1(msg, &id.Public)
		holder.Stamp(0, msg)
		theirs, err := checker.CreateReply(msg, 1, client.IP[:])
		if err != nil {
			t.Fatal(err)
		}
		wire, _ := binary.Append(nil, binary.LittleEndian, theirs)
		if !checker.CheckMAC1(msg) || !holder.Accept(0, &id.Public, (*CookieReply)(wire)) {
			t.Fatal("we did not get wireguard-go's cookie")
		}
		if holder.Stamp(0, msg); !checker.CheckMAC2(msg, client.IP[:]) {
			t.Error("wireguard-go refused our mac2")
		}
	}
}

func TestChecksDoNotAllocate(t *testing.T) {
	p, issuer, limiter := testPair(), NewIssuer(&[32]byte{1}), NewLimiter(inet.Key{}, 1, 1)
	msg, _ := p.initiate()
	if n := testing.AllocsPerRun(10, func() {
		p.responder.CheckMAC1(msg[:])
		issuer.CheckMAC2(0, msg[:], &client)
		limiter.Allow(0, &client.IP)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkMAC1(b *testing.B) {
	p := testPair()
	msg, _ := p.initiate()
	b.Run("weir", func(b *testing.B) {
		for b.Loop() {
			p.responder.CheckMAC1(msg[:])
		}
	})
	b.Run("wireguard-go", func(b *testing.B) {
		var checker device.CookieChecker
		checker.Init(device.NoisePublicKey(p.responder.Public))
		for b.Loop() {
			checker.CheckMAC1(msg[:])
		}
	})
}
