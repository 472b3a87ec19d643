package e2e

import (
	"bytes"
	"crypto/rand"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

const echoPort = 7

// small is traffic of which 32 flows fit the 256 frames of a veth's ring.
var small = numbered.Shape{Size: 128, Window: 4}

// echo starts servers for numbered flows.
func (r *rig) echo(ns *netlab.NS, addrs ...netip.AddrPort) {
	r.t.Helper()
	for _, addr := range addrs {
		server, err := numbered.Listen(ns, addr)
		r.must(err)
		r.t.Cleanup(server.Close)
	}
}

// echoService starts three echo backends and returns their service.
func (r *rig) echoService(f site.Family, keys ...string) string {
	r.t.Helper()
	backends := at(echoPort, f.Backends[:]...)
	r.echo(r.Backends, backends...)
	return service(f.Name, at(echoPort, f.VIPs[0]), backends, keys...)
}

func (r *rig) dial(to netip.AddrPort) *net.UDPConn {
	r.t.Helper()
	conn, err := r.Clients.DialUDP(to)
	r.must(err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// open starts n flows to an echo service, and settles them.
func (r *rig) open(n int, to netip.AddrPort, shape numbered.Shape) (flows []*numbered.Flow) {
	r.t.Helper()
	var clients []netip.AddrPort
	for range n {
		flow := numbered.NewFlow(r.dial(to), shape)
		flows, clients = append(flows, flow), append(clients, flow.Client())
	}
	r.settle(clients, func() {
		r.exchange(1, flows...)
		for _, f := range flows {
			f.Train = 1 // from now on the flow may be offloaded, and a train's tail could overtake its head
		}
	})
	for _, f := range flows {
		f.Shape = shape
	}
	return flows
}

// exchange sends count datagrams on each flow; all must return.
func (r *rig) exchange(count int, flows ...*numbered.Flow) {
	r.t.Helper()
	for _, f := range flows {
		r.must(f.Exchange(count).Err())
	}
}

// settle repeats roundTrip until the clients' flows are on their last path: in
// the kernel, if the mode offloads. Only on the way there may packets overtake.
func (r *rig) settle(clients []netip.AddrPort, roundTrip func()) {
	r.t.Helper()
	roundTrip()
	if !r.mode.offloads() || len(clients) == 0 {
		return
	}
	r.eventually("the flows to be offloaded", func() bool {
		for range 8 {
			roundTrip()
		}
		return !slices.ContainsFunc(r.flows(), func(f node.Flow) bool { return !f.Offloaded && slices.Contains(clients, f.Client) })
	})
}

// socket is a UDP socket that reports what it receives in full.
type socket struct {
	*net.UDPConn
	r *rig
}

// datagram is what a socket received.
type datagram struct {
	payload []byte
	from    netip.AddrPort
	tos     byte
}

func (r *rig) listen(ns *netlab.NS, addr netip.Addr, port uint16) socket {
	r.t.Helper()
	conn, err := ns.ListenUDP(netip.AddrPortFrom(addr, port))
	r.must(err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return r.wrap(conn)
}

func (r *rig) wrap(conn *net.UDPConn) socket {
	r.t.Helper()
	numbered.Enlarge(conn)
	s := socket{conn, r}
	s.setIPOption(unix.IP_RECVTOS, unix.IPV6_RECVTCLASS, 1)
	return s
}

func (s socket) addr() netip.AddrPort { return s.LocalAddr().(*net.UDPAddr).AddrPort() }

func (s socket) setIPOption(for4, for6, value int) {
	s.r.t.Helper()
	if s.addr().Addr().Is4() {
		s.r.must(numbered.SetOption(s.UDPConn, unix.SOL_IP, for4, value))
	} else {
		s.r.must(numbered.SetOption(s.UDPConn, unix.SOL_IPV6, for6, value))
	}
}

func (s socket) setTOS(tos byte) { s.setIPOption(unix.IP_TOS, unix.IPV6_TCLASS, int(tos)) }

func (s socket) send(to netip.AddrPort, payload []byte) {
	s.r.t.Helper()
	_, err := s.WriteToUDPAddrPort(payload, to)
	s.r.must(err)
}

// sendTrain sends payload as datagrams of size bytes, in one call.
func (s socket) sendTrain(to netip.AddrPort, payload []byte, size int) {
	s.r.t.Helper()
	_, _, err := s.WriteMsgUDPAddrPort(payload, numbered.Segment(size), to)
	s.r.must(err)
}

// poll returns the next datagram, if one comes in time.
func (s socket) poll(wait time.Duration) (d datagram, ok bool) {
	payload, control := make([]byte, 1<<16), make([]byte, 128)
	_ = s.SetReadDeadline(time.Now().Add(wait))
	n, controlLen, _, from, err := s.ReadMsgUDPAddrPort(payload, control)
	if err != nil {
		return d, false
	}
	d = datagram{payload: payload[:n], from: from}
	messages, _ := unix.ParseSocketControlMessage(control[:controlLen])
	for _, m := range messages {
		if m.Header.Level != unix.SOL_UDP {
			d.tos = slices.Max(m.Data) // a byte for IPv4, a native int for IPv6
		}
	}
	return d, true
}

func (s socket) receive() datagram {
	s.r.t.Helper()
	d, ok := s.poll(patience)
	if !ok {
		s.r.t.Fatalf("nothing arrived at %s", s.addr())
	}
	return d
}

// expect receives the next datagram, which must be payload.
func (s socket) expect(payload []byte) datagram {
	s.r.t.Helper()
	d := s.receive()
	if !bytes.Equal(d.payload, payload) {
		s.r.t.Fatalf("%s received %d bytes that differ from the %d sent", s.addr(), len(d.payload), len(payload))
	}
	return d
}

// expectSilence checks that nothing arrives for a while.
func (s socket) expectSilence() {
	s.r.t.Helper()
	if d, ok := s.poll(200 * time.Millisecond); ok {
		s.r.t.Errorf("%s received %d bytes from %s, want nothing", s.addr(), len(d.payload), d.from)
	}
}

func random(size int) []byte {
	payload := make([]byte, size)
	_, _ = rand.Read(payload)
	return payload
}

// leg is one direction of a relayed flow whose two ends the test holds.
type leg struct {
	name             string
	sender, receiver socket
	to               netip.AddrPort // where the sender sends
	from             netip.AddrPort // whom the receiver hears from
}

// call opens and settles a flow, and returns its two directions.
func (r *rig) call(client socket, listen netip.AddrPort, backend socket) (up, down leg) {
	r.t.Helper()
	return r.callWhile(client, listen, backend, func() {})
}

// callWhile is call for a test that has something to keep up meanwhile.
func (r *rig) callWhile(client socket, listen netip.AddrPort, backend socket, meanwhile func()) (up, down leg) {
	r.t.Helper()
	hello := random(20)
	client.send(listen, hello)
	upstream := backend.expect(hello).from
	up = leg{"up", client, backend, listen, upstream}
	down = leg{"down", backend, client, upstream, listen}
	var fit []netip.AddrPort
	if listen.Addr().Is4() == upstream.Addr().Is4() {
		fit = append(fit, client.addr())
	}
	r.settle(fit, func() {
		down.carry(hello)
		up.carry(hello)
		meanwhile()
	})
	return up, down
}

// carry sends one datagram, which must arrive whole and from the right address.
func (l leg) carry(payload []byte) datagram {
	l.sender.r.t.Helper()
	l.sender.send(l.to, payload)
	return l.arrives(payload)
}

func (l leg) arrives(payload []byte) datagram {
	t := l.sender.r.t
	t.Helper()
	d := l.receiver.expect(payload)
	if d.from != l.from {
		t.Fatalf("%s: a datagram came from %s, want %s", l.name, d.from, l.from)
	}
	return d
}

// carryTrain sends a train, whose datagrams must arrive one by one, in order.
func (l leg) carryTrain(payload []byte, size int) {
	l.sender.r.t.Helper()
	l.sender.sendTrain(l.to, payload, size)
	for part := range slices.Chunk(payload, size) {
		l.arrives(part)
	}
}
