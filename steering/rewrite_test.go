package steering

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"weir/internal/clock"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

// bench is a forwarding program, and a node that has offloaded one flow.
type bench struct {
	*network
	ends
	hook
	k       *Kernel
	handle  spec.OffloadHandle
	in, out [2]frame // up, and down
}

func newBench(t testing.TB, program string, e ends) *bench {
	n := newNetwork(t, true)
	k := n.attach(t, Config{Offload: spec.OffloadXDP, OffloadFlows: 8})
	b := &bench{network: n, ends: e, k: k, hook: loadHook(t, k, program, "forwarding"), handle: install(t, k, e.offload())}
	b.in = [2]frame{{from: e.client, to: e.listen, ttl: 3}, {from: e.backend, to: e.upstream, ttl: 255}}
	b.out = [2]frame{
		{from: e.upstream, to: e.backend, ttl: 64, srcMAC: mac(t, n.node, "back"), dstMAC: mac(t, n.backend, "eth0")},
		{from: e.listen, to: e.client, ttl: 64, srcMAC: mac(t, n.node, "front"), dstMAC: mac(t, n.client, "eth0")},
	}
	return b
}

func eachBench(t *testing.T, test func(*testing.T, *bench)) {
	for _, program := range []string{"weir_xdp", "weir_tc"} {
		for name, e := range map[string]ends{"IPv4": flow4, "IPv6": flow6} {
			t.Run(program+"/"+name, func(t *testing.T) { test(t, newBench(t, program, e)) })
		}
	}
}

// up returns a datagram from the client as it arrives and as it should leave.
func (b *bench) up(payload []byte) (in, out []byte) {
	arrives, leaves := b.in[0], b.out[0]
	arrives.payload, leaves.payload = payload, payload
	return arrives.bytes(), leaves.bytes()
}

func (b *bench) forwards(t *testing.T, what string, in, want []byte, segment int) {
	t.Helper()
	if got, out := b.run(in, segment); got != forwarded || !bytes.Equal(out, want) {
		t.Errorf("%s was %s:\n got %x\nwant %x", what, got, out, want)
	}
}

func (b *bench) passes(t *testing.T, what string, in []byte, segment int) {
	t.Helper()
	if got, out := b.run(in, segment); got != passed || !bytes.Equal(out, in) {
		t.Errorf("%s was %s:\n got %x\nfrom %x", what, got, out, in)
	}
}

func TestRewriteIsByteExact(t *testing.T) {
	eachBench(t, func(t *testing.T, b *bench) {
		var want [2]stats.Traffic
		rapid.Check(t, func(t *rapid.T) {
			way := rapid.IntRange(0, 1).Draw(t, "direction")
			in, out := b.in[way], b.out[way]
			size := rapid.IntRange(0, 1514-8-in.udpAt()).Draw(t, "size")
			in.payload, in.tos = rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "payload"), rapid.Byte().Draw(t, "tos")
			out.payload, out.tos = in.payload, in.tos
			sent := in.bytes()
			if b.Type() == ebpf.XDP && rapid.Bool().Draw(t, "unfinished") {
				pseudo := slices.Concat(in.from.Addr().AsSlice(), in.to.Addr().AsSlice(), []byte{0, 17}, sent[in.udpAt()+4:][:2])
				binary.BigEndian.PutUint16(sent[in.udpAt()+6:], onesSum(pseudo))
			}
			if got, left := b.run(sent, 0); got != forwarded || !bytes.Equal(left, out.bytes()) {
				t.Fatalf("%s:\n got %x\nwant %x", got, left, out.bytes())
			}
			want[way].Count(1, size)
		})
		c := b.k.Remove(b.handle)
		if got := [2]stats.Traffic{{Packets: c.UpPackets, Bytes: c.UpBytes}, {Packets: c.DownPackets, Bytes: c.DownBytes}}; got != want {
			t.Errorf("counted %v, want %v", got, want)
		}
		in, _ := b.up(nil)
		b.passes(t, "a removed flow's datagram", in, 0)
	})
}

func onesSum(b []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(b, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}

func TestChecksumCorners(t *testing.T) {
	eachBench(t, func(t *testing.T, b *bench) {
		at := b.in[0].udpAt() + 6
		_, out := b.up([]byte{0, 0})
		in, out := b.up(out[at:][:2])
		out[at], out[at+1] = 0xff, 0xff
		b.forwards(t, "a datagram whose checksum becomes zero", in, out, 0)

		in, out = b.up([]byte("damaged"))
		in[at+2]++
		out[at+2]++
		b.forwards(t, "a damaged datagram", in, out, 0)

		in[at], in[at+1], out[at], out[at+1] = 0, 0, 0, 0
		if b.listen.Addr().Is4() {
			b.forwards(t, "a datagram with no checksum", in, out, 0)
		} else {
			b.passes(t, "a datagram with no checksum", in, 0)
		}

		// The kernel compares the packet with the sum that a NIC would have attached.
		const checksumComplete = 1 << 2
		if in, _ = b.up([]byte("summed")); b.Type() == ebpf.SchedCLS {
			if _, err := b.Run(&ebpf.RunOptions{Data: in, Flags: checksumComplete}); errors.Is(err, unix.EBADMSG) {
				t.Error("the sum of the whole packet no longer fits")
			}
		}
	})
}

func TestWhatIsNotExactGoesToTheWorker(t *testing.T) {
	eachBench(t, func(t *testing.T, b *bench) {
		for what, change := range map[string]func(*frame){
			"a fragment":           func(f *frame) { f.fragment = true },
			"one with options":     func(f *frame) { f.options = true },
			"a tagged frame":       func(f *frame) { f.vlans = 1 },
			"another host's frame": func(f *frame) { f.dstMAC = []byte{2, 0, 0, 0, 0, 1} },
			"another flow's":       func(f *frame) { f.from = b.ends.backend },
			"one above the MTU":    func(f *frame) { f.payload = make([]byte, 1515-8-f.udpAt()) },
		} {
			f := b.in[0]
			change(&f)
			b.passes(t, what, f.bytes(), 0)
		}
		in, out := b.up(make([]byte, 1300))
		b.passes(t, "a frame with a trailer", append(slices.Clone(in), 0), 0)

		b.k.SetBackend(9, 1)
		b.passes(t, "a dead backend's", in, 0)
		if !b.k.Counts(b.handle).Revoked {
			t.Error("its worker is not told")
		}
		b.k.SetBackend(9, 0)
		b.forwards(t, "a live backend's", in, out, 0)

		// From here the program must notice by itself.
		b.k.watcher.stop()
		b.k.offload.control.LeaseNs += uint64(time.Hour)
		labtest.Must(t, b.node.SetMTU("back", 1280))
		b.passes(t, "one above a lowered MTU", in, 0)
		labtest.Must(t, b.node.SetMTU("back", 1500))

		to := b.ends.backend.Addr()
		hole := &netlink.Route{Dst: netlink.NewIPNet(to.AsSlice()), Type: unix.RTN_BLACKHOLE}
		labtest.Must(t, netlink.RouteAdd(hole))
		b.passes(t, "one with no route", in, 0)
		labtest.Must(t, netlink.RouteDel(hole))

		b.out[0].dstMAC = []byte{2, 0, 0, 0, 0, 9}
		b.setNeighbour(t, "back", to, b.out[0].dstMAC, netlink.NUD_PERMANENT)
		_, out = b.up(make([]byte, 1300))
		b.forwards(t, "one for a neighbour that moved", in, out, 0)
		b.setNeighbour(t, "back", to, nil, netlink.NUD_FAILED)
		b.passes(t, "one with no neighbour", in, 0)

		b.k.offload.control.LeaseNs = uint64(clock.Now() - time.Second)
		b.passes(t, "one after the lease", in, 0)
		want := stats.Returned{Revoked: 2, TooBig: 2, NoRoute: 1, NoNeighbor: 1}
		if got := snapshot(t, b.k).Offload.Returned; got != want {
			t.Errorf("returned %+v, want %+v", got, want)
		}
	})
}

func TestGuards(t *testing.T) {
	eachBench(t, func(t *testing.T, b *bench) {
		// A QUIC short header with a connection ID of 20 bytes.
		const id = "twenty bytes of ID.."
		guard := spec.Guard{Len: 21}
		copy(guard.Value[1:], id)
		copy(guard.Mask[:], append([]byte{0x80}, bytes.Repeat([]byte{0xff}, 23)...))
		b.k.SetGuards(b.handle, &guard, &spec.Guard{})
		const good = "\x41" + id + "payload"
		for payload, want := range map[string]bool{good: true, good[:21]: true, good[:20]: false, "": false, "\xc1" + id: false, good[:20] + "!": false} {
			if in, out := b.up([]byte(payload)); want {
				b.forwards(t, payload, in, out, 0)
			} else {
				b.passes(t, payload, in, 0)
			}
		}
		b.forwards(t, "a reply", b.in[1].bytes(), b.out[1].bytes(), 0)

		b.k.SetGuards(b.handle, &spec.Guard{Len: 4, Mask: [spec.GuardBytes]byte{0xff, 0xff, 0xff, 0xff}, Not: true}, &spec.Guard{})
		for payload, want := range map[string]bool{"\x00\x00\x00\x01ESP": true, "\x00\x00\x00\x00IKE": false, "\xff": false} {
			if in, out := b.up([]byte(payload)); want {
				b.forwards(t, payload, in, out, 0)
			} else {
				b.passes(t, payload, in, 0)
			}
		}
		b.k.SetGuards(b.handle, &guard, &spec.Guard{})
		if b.Type() == ebpf.XDP {
			return
		}
		before := b.k.Counts(b.handle).UpPackets
		train := bytes.Repeat([]byte(good), 100)
		in, out := b.up(train[:len(train)-7])
		b.forwards(t, "a train", in, out, len(good))
		in, _ = b.up(train[:len(train)-8])
		b.passes(t, "a train whose last is too short", in, len(good))
		train[50*len(good)] = 0xc1
		in, _ = b.up(train)
		b.passes(t, "a train with a long header in it", in, len(good))
		if got := b.k.Counts(b.handle).UpPackets - before; got != 100 {
			t.Errorf("the train counted as %d datagrams", got)
		}
	})
}

func TestTTLIsTheHosts(t *testing.T) {
	b := newBench(t, "weir_xdp", flow4)
	labtest.Must(t, b.node.Sysctl("net/ipv4/ip_default_ttl", "99"))
	defer func() { labtest.Must(t, b.node.Sysctl("net/ipv4/ip_default_ttl", "64")) }()
	b.out[0].ttl = 99
	in, want := b.up(nil)
	labtest.Eventually(t, "the new TTL is used", func() bool { _, out := b.run(in, 0); return bytes.Equal(out, want) })
}

func TestRouteMTU(t *testing.T) {
	eachBench(t, func(t *testing.T, b *bench) {
		labtest.Must(t, b.node.SetRoutes(netlab.Route{To: netlink.NewIPNet(b.ends.backend.Addr().AsSlice()).String(), Dev: "back", MTU: 1300}))
		in, out := b.up(make([]byte, 1314-8-b.in[0].udpAt()))
		b.forwards(t, "one that fits", in, out, 0)
		in, _ = b.up(make([]byte, 1315-8-b.in[0].udpAt()))
		labtest.Eventually(t, "one byte more goes to the worker", func() bool { got, _ := b.run(in, 0); return got == passed })
	})
}

// BenchmarkForward reports the time inside a program. It runs once for each
// call, as it changes its frame, so the figure includes reading the clock.
func BenchmarkForward(b *testing.B) {
	for _, program := range []string{"weir_xdp", "weir_tc"} {
		for name, e := range map[string]ends{"IPv4": flow4, "IPv6": flow6} {
			b.Run(program+"/"+name, func(b *testing.B) {
				node := newBench(b, program, e)
				in, _ := node.up(make([]byte, 128))
				var total time.Duration
				for b.Loop() {
					_, took, err := node.Benchmark(in, 1, nil)
					if err != nil {
						b.Fatal(err)
					}
					total += took
				}
				b.ReportMetric(float64(total)/float64(b.N), "ns/op")
			})
		}
	}
}

func TestLearnedPathMTU(t *testing.T) {
	for _, forwarding := range []bool{false, true} {
		t.Run(strconv.FormatBool(forwarding), func(t *testing.T) {
			// The client's namespace is a router, with a narrow link behind it.
			n, far := newNetwork(t, forwarding), labtest.NS(t)
			labtest.Must(t, netlab.Veth{
				A:   netlab.End{NS: n.client, Name: "narrow", Addrs: []string{"203.0.113.1/24", "2001:db8:f::1/64"}},
				B:   netlab.End{NS: far, Name: "eth0", Addrs: []string{"203.0.113.2/24", "2001:db8:f::2/64"}},
				MTU: 1280,
			}.Create())
			labtest.Must(t, n.client.Forward())
			labtest.Must(t, n.node.SetRoutes(netlab.Route{To: "0.0.0.0/0", Via: "198.51.100.2"}, netlab.Route{To: "::/0", Via: "2001:db8:c::2"}))
			k := n.attach(t, Config{Offload: spec.OffloadTC, OffloadFlows: 8})
			for client, e := range map[string]ends{"203.0.113.2:4000": flow4, "[2001:db8:f::2]:4000": flow6} {
				e.client = addrPort(client)
				openUDP(t, n.node, e.listen) // the kernel heeds ICMP only about a socket's packets
				backend, h := openUDP(t, n.backend, e.backend), install(t, k, e.offload())
				before := snapshot(t, k).Offload.Returned.TooBig
				labtest.Eventually(t, "a datagram is too big", func() bool {
					_, _ = backend.WriteToUDPAddrPort(make([]byte, 1300), e.upstream)
					return snapshot(t, k).Offload.Returned.TooBig > before
				})
				if k.Counts(h).DownPackets == 0 {
					t.Error("it was too big before the router said so")
				}
			}
		})
	}
}
