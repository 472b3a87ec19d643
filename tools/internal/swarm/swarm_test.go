package swarm

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"
	"pgregory.net/rapid"
)

var (
	gatewayKey  = PrivateKey("gateway", 0)
	gatewayAddr = netip.MustParseAddr("10.1.0.1")
)

func peerAddr(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}) }

func newSwarm(tb testing.TB, n int) *Swarm {
	tb.Helper()
	s, err := New("test", n, gatewayKey.Public())
	if err != nil {
		tb.Fatal(err)
	}
	return s
}

// loopback is a wireguard-go bind that listens on 127.0.0.1 alone.
type loopback struct {
	conn.Bind
	socket *net.UDPConn
}

func (l *loopback) Open(uint16) ([]conn.ReceiveFunc, uint16, error) {
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	l.socket = socket
	return []conn.ReceiveFunc{func(bufs [][]byte, sizes []int, from []conn.Endpoint) (int, error) {
		n, addr, err := socket.ReadFromUDPAddrPort(bufs[0])
		sizes[0], from[0] = n, &conn.StdNetEndpoint{AddrPort: addr}
		return 1, err
	}}, 0, err
}

func (l *loopback) Close() error {
	if l.socket != nil {
		_ = l.socket.Close()
	}
	return nil
}

func (*loopback) BatchSize() int { return 1 }

func (l *loopback) Send(bufs [][]byte, to conn.Endpoint) (err error) {
	for _, b := range bufs {
		_, err = l.socket.WriteToUDPAddrPort(b, netip.MustParseAddrPort(to.DstToString()))
	}
	return err
}

// startGateway runs wireguard-go with the peers of s.
func startGateway(t *testing.T, s *Swarm) (*tuntest.ChannelTUN, net.Conn) {
	t.Helper()
	tun, bind := tuntest.NewChannelTUN(), &loopback{Bind: conn.NewStdNetBind()}
	dev := device.NewDevice(tun.TUN(), bind, device.NewLogger(device.LogLevelSilent, ""))
	t.Cleanup(dev.Close)
	var config strings.Builder
	fmt.Fprintf(&config, "private_key=%x\n", gatewayKey[:])
	for i, p := range s.peers {
		fmt.Fprintf(&config, "public_key=%x\npreshared_key=%x\nallowed_ip=%s/32\n", p.public[:], p.preshared[:], peerAddr(i))
	}
	if err := errors.Join(dev.IpcSet(config.String()), dev.Up()); err != nil {
		t.Fatal(err)
	}
	c, err := net.Dial("udp4", bind.socket.LocalAddr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return tun, c
}

func TestPeersTalkToWireGuardGo(t *testing.T) {
	s := newSwarm(t, 2*Window)
	s.SetPresharedKey(1, PrivateKey("preshared", 0))
	tun, c := startGateway(t, s)
	for range 2 { // the second round is a rekey
		if err := s.Connect(t.Context(), c); err != nil {
			t.Fatal(err)
		}
		for i := range s.Len() {
			exchange(t, s, i, tun, c)
		}
	}
}

// exchange passes a packet each way for peer i.
func exchange(t *testing.T, s *Swarm, i int, tun *tuntest.ChannelTUN, c net.Conn) {
	t.Helper()
	up, down := tuntest.Ping(gatewayAddr, peerAddr(i)), tuntest.Ping(peerAddr(i), gatewayAddr)
	if _, err := c.Write(s.Seal(nil, i, up)); err != nil {
		t.Fatal(err)
	}
	select {
	case got := <-tun.Inbound:
		if !bytes.Equal(got, up) {
			t.Fatalf("peer %d: the gateway got %x, want %x", i, got, up)
		}
	case <-time.After(30 * time.Second):
		t.Fatalf("peer %d: the gateway got nothing", i)
	}
	tun.Outbound <- down
	_ = c.SetReadDeadline(time.Now().Add(30 * time.Second))
	for buf := make([]byte, 2048); ; {
		n, err := c.Read(buf)
		if err != nil {
			t.Fatal(err)
		}
		m, err := s.Receive(buf[:n])
		if errors.Is(err, ErrUnexpected) || err == nil && len(m.Packet) == 0 {
			continue // a late response or a keepalive
		}
		if err != nil || m.Peer != i || !bytes.HasPrefix(m.Packet, down) {
			t.Fatalf("peer %d: got %+v, %v; want packet %x", i, m, err, down)
		}
		return
	}
}

func TestCookieGoesIntoTheNextInitiation(t *testing.T) {
	s := newSwarm(t, 3)
	var checker device.CookieChecker
	checker.Init(device.NoisePublicKey(gatewayKey.Public()))
	source := []byte("address and port")

	first := s.Initiation(nil, 2, time.Now())
	if !checker.CheckMAC1(first) || checker.CheckMAC2(first, source) {
		t.Fatal("the first initiation must have a valid mac1 and no mac2")
	}
	reply, err := checker.CreateReply(first, s.peers[2].index, source)
	if err != nil {
		t.Fatal(err)
	}
	msg := append([]byte{byte(CookieReply), 0, 0, 0}, first[4:8]...)
	msg = append(append(msg, reply.Nonce[:]...), reply.Cookie[:]...)
	forged := bytes.Clone(msg)
	forged[40] ^= 1
	if _, err := s.Receive(forged); !errors.Is(err, ErrForged) {
		t.Errorf("forged cookie reply: got %v, want %v", err, ErrForged)
	}
	if m, err := s.Receive(msg); err != nil || m.Kind != CookieReply || m.Peer != 2 {
		t.Fatalf("cookie reply: got %+v, %v", m, err)
	}
	if !checker.CheckMAC2(s.Initiation(nil, 2, time.Now()), source) {
		t.Error("the second initiation has no valid mac2")
	}
}

// expectant has a live peer 0 with a handshake under way.
func expectant(tb testing.TB) *Swarm {
	s := newSwarm(tb, 1)
	s.Initiation(nil, 0, time.Now())
	s.peers[0].live, s.peers[0].recv = true, PrivateKey("recv", 0)
	return s
}

func TestNoiseIsRefused(t *testing.T) {
	s := expectant(t)
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{0, 3, 31, 32, 64, 92, 148}).Draw(t, "size")
		msg := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "msg")
		copy(msg, []byte{rapid.ByteRange(0, 5).Draw(t, "kind"), 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0x10, 0})
		if m, err := s.Receive(msg); err == nil {
			t.Fatalf("accepted as %+v", m)
		}
	})
}

func FuzzReceive(f *testing.F) {
	s := expectant(f)
	f.Add(append([]byte{2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x10, 0}, make([]byte, 80)...))
	f.Fuzz(func(t *testing.T, msg []byte) {
		if m, err := s.Receive(msg); err == nil {
			t.Fatalf("accepted as %+v", m)
		}
	})
}
