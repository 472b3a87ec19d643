package engine

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"weir/datapath/internal/uring"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
	"weir/internal/stats"
)

const trainSize, trainSegment = 20 * 1200, 1200

func (r *rig) sendReserved(from end, to *Path, data []byte) {
	space := r.out.Reserve(len(data))
	copy(space, data)
	r.out.Send(from.Socket, to, space, trainSegment)
	r.Settle()
}

func (r *rig) needUsageReports() {
	if !r.Engine.(*ring).Supports(uring.OpReadMultishot) { // they cannot be probed, and are older
		labtest.Need(r.T, "zero-copy usage reports", errors.ErrUnsupported)
	}
}

// A veth copies, which one send is enough to learn.
func TestCopyingPathIsLeftAlone(t *testing.T) {
	each(t, rings, func(r *rig) {
		r.needUsageReports()
		n := r.network()
		from, to := r.openIn(n.near, "192.0.2.1", SocketOptions{}), r.openIn(n.far, "192.0.2.2", SocketOptions{})
		for range 20 {
			data := random(trainSize)
			r.out.lender.nextProbe = 0
			r.sendReserved(from, to.path(), data)
			r.expect(split(data, trainSegment)...)
			r.until("the report", func() bool { return r.out.lender.busy == 0 })
		}
		if want := (stats.ZeroCopy{Copied: 1}); r.out.ZeroCopy != want || r.Engine.(*ring).registered {
			r.Errorf("got %+v, want %+v and nothing pinned", r.out.ZeroCopy, want)
		}
	})
}

// A link whose far end is down lets go of packets without copying them, as a
// NIC does.
func (r *rig) sinkhole() (from end, to *Path) {
	n := r.network()
	near, err := n.near.Link("near")
	r.must(err)
	far, err := n.far.Link("far")
	r.must(err)
	r.must(n.far.Netlink.LinkSetDown(far))
	r.until("the carrier to go", func() bool {
		near, err = n.near.Link("near")
		return err == nil && near.Attrs().OperState != netlink.OperUp
	})
	r.must(n.near.Netlink.NeighSet(&netlink.Neigh{
		LinkIndex: near.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.IPv4(192, 0, 2, 2), HardwareAddr: far.Attrs().HardwareAddr,
	}))
	return r.openIn(n.near, "192.0.2.1", SocketOptions{}), end{addr: netip.MustParseAddrPort("192.0.2.2:9")}.path()
}

func TestZeroCopyProvesItself(t *testing.T) {
	each(t, rings, func(r *rig) {
		r.needUsageReports()
		from, to := r.sinkhole()
		e, data := r.Engine.(*ring), random(trainSize)
		r.sendReserved(from, to, data[:leastZeroCopy-1])
		r.out.Send(from.Socket, to, data, trainSegment) // not the engine's memory
		r.turn(0)
		if r.out.lender.nextProbe != 0 {
			r.Fatal("a small send or a stranger's buffer was lent")
		}
		r.until("sends without a copy", func() bool {
			r.sendReserved(from, to, data)
			return r.out.ZeroCopy.Sends > 4*provenCredit
		})
		_, told := r.out.PinFallback()
		if e.Supports(uring.OpWritevFixed) && e.registered == told || r.out.ZeroCopy.Copied != 0 || r.drops.Total() != 0 {
			r.Errorf("registered %v, fallback %v, %+v, drops %v", e.registered, told, r.out.ZeroCopy, r.drops.Named())
		}
	})
}

func TestRefusedZeroCopyKeepsItsPlace(t *testing.T) {
	each(t, rings, func(r *rig) {
		n := r.network()
		r.must(n.near.SetRoutes(netlab.Route{To: "192.0.2.2/32", Dev: "near", MTU: 1000}))
		from, to := r.openIn(n.near, "192.0.2.1", SocketOptions{}), r.openIn(n.far, "192.0.2.2", SocketOptions{})
		first, second := r.out.Reserve(trainSize), random(trainSize)
		copy(first, random(trainSize))
		want := split(append(bytes.Clone(first), second...), trainSegment)
		r.out.Send(from.Socket, to.path(), first, trainSegment)
		r.out.Send(from.Socket, &Path{Remote: to.path().Remote, TOS: 1}, second, trainSegment)
		r.expect(want...)
		r.until("the buffer to come back", func() bool { return r.out.lender.busy == 0 })
		if r.out.lender.nextProbe == 0 || r.drops.Total() != 0 {
			r.Errorf("no probe, or drops: %v", r.drops.Named())
		}
	})
}

func TestZeroCopyOff(t *testing.T) {
	r := newRig(t, Config{Engine: spec.EngineURing, NoZeroCopy: true})
	from, to := r.sinkhole()
	r.sendReserved(from, to, random(trainSize))
	r.turn(0)
	if r.out.ZeroCopy != (stats.ZeroCopy{}) || r.out.lender.busy != 0 {
		t.Errorf("got %+v", r.out.ZeroCopy)
	}
}

// Packets wait for a neighbour that is slow to answer, and so do their
// notifications. Meanwhile every other buffer is used many times over.
func TestLentBuffersAreLeftAlone(t *testing.T) {
	each(t, rings, func(r *rig) {
		r.needUsageReports()
		n := r.network()
		r.must(n.near.Sysctl("net/ipv4/neigh/near/unres_qlen_bytes", "100000000"))
		r.must(n.near.Sysctl("net/ipv4/neigh/near/mcast_solicit", "1000"))
		r.must(n.near.Sysctl("net/ipv4/neigh/near/retrans_time_ms", "100"))
		from, to := r.openIn(n.near, "192.0.2.1", SocketOptions{}), r.openIn(n.far, "0.0.0.0", SocketOptions{})
		to.addr = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.9"), to.addr.Port())
		client, listener := r.bind("127.0.0.1", Upstream, SocketOptions{}), r.open("127.0.0.1", Listener)
		r.out.lender.credit = maxCredit

		var want [][]byte
		for range scratchBuffers {
			data := random(trainSize)
			r.sendReserved(from, to.path(), data)
			want = append(want, split(data, trainSegment)...)
		}
		relayed := 0
		r.handle = func(_ *Socket, p *Packet) {
			if relayed++; relayed <= maxLoans {
				want = append(want, split(bytes.Clone(p.Data), p.Segment)...)
				r.out.Send(from.Socket, to.path(), p.Data, p.Segment)
			}
		}
		for i := range 3 * groupBuffers {
			r.out.Send(client.Socket, listener.path(), random(trainSize), trainSegment)
			r.until("a train", func() bool { return relayed > i })
			clear(r.out.Reserve(65536))
		}
		if l := &r.out.lender; l.busy != 1<<maxLoans-1 || l.scratchLoans != maxScratchLoans {
			r.Fatalf("loans %b, %d of them of scratch buffers", l.busy, l.scratchLoans)
		}
		r.handle = nil
		r.must(n.far.AddAddrs("far", "192.0.2.9/24"))
		r.expect(want...)
		r.until("the buffers to come back", func() bool { return r.out.lender.busy == 0 && r.out.lender.lent == [sendBuffers]uint8{} })
	})
}
