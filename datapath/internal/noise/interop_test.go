package noise

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/crypto/chacha20poly1305"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/conn/bindtest"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"
)

var ourIP, theirIP = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

// remote is a whole wireguard-go device, reached through channels.
type remote struct {
	*device.Device
	tun      *tuntest.ChannelTUN
	wire     conn.Bind
	received chan []byte
}

// The ends of bindtest's first pair of channels.
const toUs, toThem = bindtest.ChannelEndpoint(1), bindtest.ChannelEndpoint(2)

func newRemote(tb testing.TB, private, peer, psk *Key) *remote {
	binds := bindtest.NewChannelBinds()
	r := &remote{tun: tuntest.NewChannelTUN(), wire: binds[1], received: make(chan []byte, 64)}
	r.Device = device.NewDevice(r.tun.TUN(), binds[0], device.NewLogger(device.LogLevelSilent, ""))
	tb.Cleanup(r.Close)
	config := fmt.Sprintf("private_key=%x\npublic_key=%x\npreshared_key=%x\nallowed_ip=%s/32\nendpoint=127.0.0.1:%d\n",
		*private, *peer, *psk, ourIP, toUs)
	if err := r.IpcSet(config); err != nil {
		tb.Fatal(err)
	}
	if err := r.Up(); err != nil {
		tb.Fatal(err)
	}
	receivers, _, err := r.wire.Open(0)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = r.wire.Close() })
	for _, receive := range receivers {
		go func() {
			for {
				buf, sizes := make([]byte, 2048), []int{0}
				if _, err := receive([][]byte{buf}, sizes, make([]conn.Endpoint, 1)); err != nil {
					return
				}
				r.received <- buf[:sizes[0]]
			}
		}()
	}
	return r
}

func (r *remote) send(t *testing.T, msg []byte) {
	if err := r.wire.Send([][]byte{msg}, toThem); err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, c chan []byte) []byte {
	t.Helper()
	select {
	case b := <-c:
		return b
	case <-time.After(30 * time.Second):
		t.Fatal("nothing came from wireguard-go")
		return nil
	}
}

func (r *remote) expect(t *testing.T, want Type, wantIndex uint32) []byte {
	t.Helper()
	msg := await(t, r.received)
	if typ, index := Classify(msg); typ != want || index != wantIndex {
		t.Fatalf("got type %d for %d, want %d for %d", typ, index, want, wantIndex)
	}
	return msg
}

func (r *remote) sendData(t *testing.T, keys *Keys, index uint32) {
	ping, msg := tuntest.Ping(theirIP, ourIP), make([]byte, DataHeaderSize)
	PutDataHeader(msg, index, 0)
	r.send(t, must(chacha20poly1305.New(keys.Send[:])).Seal(msg, zeroNonce[:], ping, nil))
	if got := await(t, r.tun.Inbound); !bytes.Equal(got, ping) {
		t.Errorf("wireguard-go decrypted %x, want %x", got, ping)
	}
}

func (r *remote) expectData(t *testing.T, keys *Keys, index uint32) {
	msg := r.expect(t, TypeData, index)
	nonce := binary.LittleEndian.AppendUint64(make([]byte, 4), DataCounter(msg))
	got, err := must(chacha20poly1305.New(keys.Receive[:])).Open(nil, nonce, msg[DataHeaderSize:], nil)
	if err != nil || !bytes.HasPrefix(got, tuntest.Ping(ourIP, theirIP)) {
		t.Errorf("decrypted %x: %v", got, err)
	}
}

func decode[T any](tb testing.TB, wire []byte) *T {
	msg := new(T)
	if _, err := binary.Decode(wire, binary.LittleEndian, msg); err != nil {
		tb.Fatal(err)
	}
	return msg
}

func TestInitiateToWireGuardGo(t *testing.T) {
	for _, psk := range []*Key{{}, testKey(3)} {
		p := newPair(testKey(1), testKey(2), psk)
		r := newRemote(t, testKey(2), &p.initiator.Public, psk)
		msg, pending := p.initiate()
		r.send(t, msg[:])
		reply := (*Response)(r.expect(t, TypeResponse, msg.Sender()))
		keys, ok := pending.Finish(p.initiator, reply, psk)
		if !ok || !p.initiator.CheckMAC1(reply[:]) {
			t.Fatal("response refused")
		}
		r.sendData(t, &keys, reply.Sender())
		r.tun.Outbound <- tuntest.Ping(ourIP, theirIP)
		r.expectData(t, &keys, msg.Sender())
	}
}

func TestRespondToWireGuardGo(t *testing.T) {
	for _, psk := range []*Key{{}, testKey(3)} {
		p := newPair(testKey(1), testKey(2), psk)
		r := newRemote(t, testKey(1), &p.responder.Public, psk)
		r.tun.Outbound <- tuntest.Ping(ourIP, theirIP)
		msg := (*Initiation)(r.expect(t, TypeInitiation, 0))
		reply, keys, ok := p.respond(msg)
		if !ok || !p.responder.CheckMAC1(msg[:]) {
			t.Fatal("initiation refused")
		}
		r.send(t, reply[:])
		r.expectData(t, &keys, reply.Sender())
		r.sendData(t, &keys, msg.Sender())
	}
}

// BenchmarkRespond goes from an initiation to the transport keys, for a peer
// whose secret is known.
func BenchmarkRespond(b *testing.B) {
	p := testPair()
	b.Run("weir", func(b *testing.B) {
		msg, _ := p.initiate()
		for b.Loop() {
			if _, _, ok := p.respond(&msg); !ok {
				b.Fatal("refused")
			}
		}
	})
	b.Run("wireguard-go", func(b *testing.B) {
		r := newRemote(b, testKey(2), &p.initiator.Public, p.psk)
		for b.Loop() {
			b.StopTimer()
			// A new peer has no memory of the last initiation.
			r.RemoveAllPeers()
			if err := r.IpcSet(fmt.Sprintf("public_key=%x\n", p.initiator.Public)); err != nil {
				b.Fatal(err)
			}
			wire, _ := p.initiate()
			msg := decode[device.MessageInitiation](b, wire[:])
			b.StartTimer()

			peer := r.ConsumeMessageInitiation(msg)
			if peer == nil {
				b.Fatal("refused")
			}
			if _, err := r.CreateMessageResponse(peer); err != nil {
				b.Fatal(err)
			}
			if err := peer.BeginSymmetricSession(); err != nil {
				b.Fatal(err)
			}
		}
	})
}
