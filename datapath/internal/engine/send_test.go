package engine

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"weir/internal/drop"
	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

func TestSizesAndTOS(t *testing.T) {
	each(t, engines, func(r *rig) {
		for ip, largest := range map[string]int{"127.0.0.1": 65507, "::1": 65527} {
			from, to := r.open(ip, Upstream), r.open(ip, Listener)
			for i, size := range []int{0, 0, 1, 1472, 9000, largest, 0, 5} {
				data, path := random(size), to.path()
				path.TOS = uint8(i * 37)
				r.out.Send(from.Socket, path, data, size)
				want := Path{Remote: from.path().Remote, TOS: path.TOS}
				if got := r.expect(data)[0]; got.path != want || got.socket != to.Socket {
					r.Errorf("%d bytes came by %+v, want %+v", size, got.path, want)
				}
			}
			r.out.Send(from.Socket, to.path(), random(largest+1), largest+1)
			r.Settle()
		}
		if r.drops[drop.TooBig] != 2 || r.drops.Total() != 2 || r.out.Sent.Packets != 16 {
			r.Errorf("sent %+v, dropped %v", r.out.Sent, r.drops.Named())
		}
	})
}

func TestSourceAndDestinationAddress(t *testing.T) {
	each(t, engines, func(r *rig) {
		ns := labtest.NS(r.T)
		r.must(ns.AddAddrs("lo", "2001:db8::1/128", "2001:db8::2/128"))
		for _, c := range [][3]string{{"0.0.0.0", "127.0.0.7", "127.0.0.8"}, {"::", "2001:db8::1", "2001:db8::2"}} {
			from, to := r.openIn(ns, c[0], SocketOptions{}), r.openIn(ns, c[0], SocketOptions{Local: true})
			path := Path{Remote: to.path().Remote, Local: inet.IPFrom(netip.MustParseAddr(c[1])), TOS: 0xb9}
			path.Remote.IP = inet.IPFrom(netip.MustParseAddr(c[2]))
			want := Path{Remote: inet.Addr{IP: path.Local, Port: from.addr.Port()}, Local: path.Remote.IP, TOS: path.TOS}
			for _, data := range [][]byte{random(100), random(1050)} {
				r.out.Send(from.Socket, &path, data, 100)
				for _, got := range r.expect(split(data, 100)...) {
					if got.path != want {
						r.Fatalf("came by %+v, want %+v", got.path, want)
					}
				}
			}
		}
	})
}

func TestLoneDatagramsJoin(t *testing.T) {
	for _, noGSO := range []bool{false, true} {
		for _, name := range engines {
			t.Run(string(name), func(t *testing.T) {
				r := newRig(t, Config{Engine: name, NoGSO: noGSO})
				from, to := r.open("127.0.0.1", Upstream), r.open("127.0.0.1", Listener)
				train := random(10 * 1200)
				want := [][]byte{random(1200), random(1200), train, random(7)}
				for _, data := range want {
					r.out.Send(from.Socket, to.path(), data, min(len(data), 1200))
				}
				r.expect(slices.Concat(want[:2], split(train, 1200), want[3:])...)
				if r.trains > 1 || (r.trains == 0) != noGSO {
					t.Errorf("%d trains, with NoGSO %v", r.trains, noGSO)
				}
			})
		}
	}
}

// Whatever is joined, split, flushed early or refused, each receiver sees the
// datagrams that were sent to it, in order.
func TestAnyMixKeepsBoundariesAndOrder(t *testing.T) {
	each(t, engines, func(r *rig) {
		n := r.network()
		r.must(n.near.SetRoutes(netlab.Route{To: "192.0.2.3/32", Dev: "near", MTU: 1000}))
		from := r.openIn(n.near, "192.0.2.1", SocketOptions{})
		ends := []end{r.openIn(n.far, "192.0.2.2", SocketOptions{}), r.openIn(n.far, "192.0.2.3", SocketOptions{})}
		noise := random(1 << 17)
		for seed := range 12 {
			r.out.RetryPaths()
			want, total := map[*Socket][][]byte{}, 0
			for i, draw := range rapid.SliceOfN(rapid.Uint32(), 30, 30).Example(seed) {
				to, path := ends[draw&1], ends[draw&1].path()
				path.TOS = uint8(draw >> 1 & 1)
				segment := []int{1, 500, 1200, 1472}[draw>>2&3]
				size := []int{0, segment - 1, segment, segment, 2 * segment, 3*segment + 1, 44 * segment, min(65500, 130*segment)}[draw>>4&7]
				data := noise[i*1999:][:size]
				r.out.Send(from.Socket, path, data, min(segment, size))
				want[to.Socket] = append(want[to.Socket], split(data, segment)...)
				total += len(split(data, segment))
			}
			for _, got := range r.take(total) {
				if !slices.Equal(got.data, want[got.socket][0]) {
					r.Fatalf("seed %d: got %d bytes, want %d", seed, len(got.data), len(want[got.socket][0]))
				}
				want[got.socket] = want[got.socket][1:]
			}
		}
	})
}

func TestRefusedTrainGoesSingly(t *testing.T) {
	each(t, engines, func(r *rig) {
		n := r.network()
		r.must(n.near.SetRoutes(netlab.Route{To: "192.0.2.3/32", Dev: "near", MTU: 1000}))
		from := r.openIn(n.near, "192.0.2.1", SocketOptions{})
		wide, narrow := r.openIn(n.far, "192.0.2.2", SocketOptions{}), r.openIn(n.far, "192.0.2.3", SocketOptions{})
		train, after := random(20*1200+3), random(10)
		for range 2 {
			r.out.Send(from.Socket, narrow.path(), train, 1200)
			r.out.Send(from.Socket, narrow.path(), after, len(after))
			r.expect(append(split(train, 1200), after)...)
		}
		if _, told := r.out.Fallback(); !told || r.trains != 0 {
			r.Fatalf("fallback %v, %d trains", told, r.trains)
		}
		r.out.Send(from.Socket, wide.path(), train, 1200)
		r.expect(split(train, 1200)...)
		r.out.Send(from.Socket, narrow.path(), train, 900)
		r.expect(split(train, 900)...)
		if r.trains != 2 || r.drops.Total() != 0 {
			r.Fatalf("the other path and the smaller size made %d trains; drops %v", r.trains, r.drops.Named())
		}

		strict := r.openIn(n.near, "192.0.2.1", SocketOptions{Fragments: FragmentNever})
		r.out.RetryPaths()
		r.out.Send(strict.Socket, narrow.path(), train, 1200)
		r.out.Send(strict.Socket, &Path{Remote: inet.AddrFrom(netip.MustParseAddrPort("198.51.100.1:9"))}, train, 1200)
		r.expect(train[20*1200:])
		if _, told := r.out.Fallback(); told || r.drops[drop.TooBig] != 20 || r.drops[drop.Unreachable] != 21 {
			r.Errorf("fallback %v, drops %v", told, r.drops.Named())
		}
	})
}

func TestSendOnUnwatchedSocket(t *testing.T) {
	each(t, engines, func(r *rig) {
		to, from := r.open("127.0.0.1", Listener), r.bind("127.0.0.1", Upstream, SocketOptions{})
		r.out.Send(from.Socket, to.path(), []byte("x"), 1)
		if got := r.expect([]byte("x"))[0].path.Remote.Netip(); got != from.addr {
			r.Errorf("it came from %s, want %s", got, from.addr)
		}
	})
}

func TestReserveEndsAndBeginsAgain(t *testing.T) {
	each(t, []spec.Engine{spec.EngineMmsg}, func(r *rig) {
		for range 2 {
			n := 0
			for r.out.Reserve(65536) != nil {
				n++
			}
			if n != scratchBuffers {
				r.Fatalf("reserved %d buffers, want %d", n, scratchBuffers)
			}
			r.Settle()
		}
	})
}
