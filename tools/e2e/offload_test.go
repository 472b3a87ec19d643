package e2e

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/site"
)

// calls starts a service for each family, and returns a flow's legs for each.
func (r *rig) calls() (ups, downs []leg) {
	r.t.Helper()
	r.start(service("v4", at(9, v4.VIPs[0]), at(9, v4.Backends[0])), service("v6", at(9, v6.VIPs[0]), at(9, v6.Backends[0])))
	for _, f := range site.Families {
		up, down := r.call(r.listen(r.Clients, f.Clients[0], 0), vip(f, 9), r.listen(r.Backends, f.Backends[0], 9))
		ups, downs = append(ups, up), append(downs, down)
	}
	return ups, downs
}

// workerPackets is how many packets the workers have received.
func (r *rig) workerPackets() (sum int) {
	r.t.Helper()
	for _, w := range r.status().Workers {
		sum += w.In.Packets
	}
	return sum
}

// wantInKernel waits until l's datagrams cross without a worker.
func (r *rig) wantInKernel(l leg) {
	r.t.Helper()
	r.eventually(fmt.Sprintf("the kernel to carry %s to %s", l.sender.addr(), l.receiver.addr()), func() bool {
		before := r.workerPackets()
		for range 20 {
			l.carry(random(200))
		}
		return r.workerPackets() == before
	})
}

func TestOffloadedFlowsCountButAreNoLoad(t *testing.T) {
	each(t, offloadModes, func(t *testing.T, r *rig) {
		ups, downs := r.calls()
		for i, up := range ups {
			down, client := downs[i], up.sender.addr().String()
			r.wantInKernel(up)
			r.wantInKernel(down)
			before, packets := r.flows("--client", client)[0], r.workerPackets()
			for range 100 {
				up.carry(random(100))
				down.carryTrain(random(10*300), 300)
			}
			after := r.flows("--client", client)[0]
			want := before
			want.Up = node.Traffic{Packets: before.Up.Packets + 100, Bytes: before.Up.Bytes + 100*100}
			want.Down = node.Traffic{Packets: before.Down.Packets + 1000, Bytes: before.Down.Bytes + 1000*300}
			if after != want || !after.Offloaded {
				t.Errorf("listed as %+v, want %+v, offloaded", after, want)
			}
			r.eventually("the backend's counters to agree", func() bool {
				b := ask[[]node.Backend](r, "backend", "list", "--service", after.Service)[0]
				return b.Up == want.Up && b.Down == want.Down
			})
			if got := r.workerPackets() - packets; got != 0 {
				t.Errorf("the workers received %d packets", got)
			}
		}
		r.eventually("the workers' load to fade under offloaded traffic", func() bool {
			for range 200 {
				ups[0].carry(random(100))
			}
			w := r.status().Workers
			return w[0].Load+w[1].Load < 50
		})
	})
}

func TestKillEndsAnOffloadedFlow(t *testing.T) {
	each(t, offloadModes, func(t *testing.T, r *rig) {
		ups, downs := r.calls()
		for i, up := range ups {
			down, client := downs[i], up.sender.addr().String()
			r.wantInKernel(down)
			r.cli("flow", "kill", client)
			down.sender.send(down.to, random(10))
			down.receiver.expectSilence()
			if left := r.flows("--client", client); len(left) != 0 {
				t.Errorf("still listed: %+v", left)
			}
			up, _ = r.call(up.sender, up.to, up.receiver)
			r.wantInKernel(up)
		}
	})
}

func TestOffloadFollowsRoutes(t *testing.T) {
	each(t, offloadModes, func(_ *testing.T, r *rig) {
		gateways := r.addSideLink(r.Clients)
		_, downs := r.calls()
		for i, down := range downs {
			r.wantInKernel(down)
			client := host(down.receiver.addr().Addr())
			r.must(r.Node.SetRoutes(netlab.Route{To: client, Via: gateways[i].String()}))
			r.eventually("the new route to be taken", func() bool {
				before := r.link(r.Clients, side).Statistics.RxBytes
				down.carry(random(1400))
				return r.link(r.Clients, side).Statistics.RxBytes >= before+1400
			})
			r.wantInKernel(down)
			r.wantSideLink(down, r.Clients)

			r.run(r.Node, "ip", "route", "replace", "prohibit", client)
			r.eventually("the prohibition to hold", func() bool {
				down.sender.send(down.to, random(10))
				_, arrived := down.receiver.poll(200 * time.Millisecond)
				return !arrived
			})
		}
	})
}

func TestOffloadFollowsNeighbours(t *testing.T) {
	each(t, offloadModes, func(_ *testing.T, r *rig) {
		ups, _ := r.calls()
		for i, up := range ups {
			r.wantInKernel(up)
			backend, err := r.Backends.Link(site.Eth)
			r.must(err)
			r.must(r.Backends.Netlink.LinkSetHardwareAddr(backend, net.HardwareAddr{2, 0, 0, 0, 0, byte(i)}))
			r.run(r.Node, "ip", "neighbour", "flush", "dev", site.Back)
			up.carry(random(100)) // not even the packet that finds no neighbour is lost
			r.wantInKernel(up)
		}
	})
}

func TestOffloadEndsWithTheDaemon(t *testing.T) {
	each(t, offloadModes, func(_ *testing.T, r *rig) {
		ups, downs := r.calls()
		r.wantInKernel(ups[0])
		r.whileStalled(func() {
			r.eventually("the lease to run out", func() bool {
				ups[0].sender.send(ups[0].to, random(10))
				_, arrived := ups[0].receiver.poll(300 * time.Millisecond)
				return !arrived
			})
		})
		for more := true; more; { // what waited for the worker
			_, more = ups[0].receiver.poll(500 * time.Millisecond)
		}

		for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			legs := slices.Concat(ups, downs)
			for _, l := range legs {
				r.wantInKernel(l)
			}
			r.stop(sig)
			for _, l := range legs {
				l.sender.send(l.to, random(10))
			}
			for _, l := range legs {
				l.receiver.expectSilence()
				r.must(l.receiver.Close())
			}
			if sig == syscall.SIGKILL {
				ups, downs = r.calls()
			}
		}
	})
}

func TestFullOffloadTableLeavesFlowsToWorkers(t *testing.T) {
	each(t, offloadModes, func(t *testing.T, r *rig) {
		const room = 8
		r.settings["offload_flows"] = strconv.Itoa(room)
		r.start(r.echoService(v4))
		flows := r.open(room, vip(v4, echoPort), small)
		for range room {
			flows = append(flows, numbered.NewFlow(r.dial(vip(v4, echoPort)), numbered.Shape{Size: 100, Window: 1}))
		}
		for began := time.Now(); time.Since(began) < 2*time.Second; time.Sleep(20 * time.Millisecond) {
			r.exchange(5, flows...)
		}
		if inKernel := slices.DeleteFunc(r.flows(), func(f node.Flow) bool { return !f.Offloaded }); len(inKernel) != room {
			t.Errorf("%d flows are offloaded, want %d", len(inKernel), room)
		}
	})
}

// sniff opens a socket that sees the IP packets that arrive on a namespace's eth0.
func (r *rig) sniff(ns *netlab.NS) *os.File {
	r.t.Helper()
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	index := r.link(ns, site.Eth).Index
	var file *os.File
	r.must(ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return err
		}
		file = os.NewFile(uintptr(fd), "sniffer")
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: index})
	}))
	return file
}

// wantChecksums reads count datagrams for to, and checks their checksums.
func (r *rig) wantChecksums(sniffer *os.File, to netip.AddrPort, count int) {
	r.t.Helper()
	r.must(sniffer.SetReadDeadline(time.Now().Add(patience)))
	for frame := make([]byte, 1<<16); count > 0; {
		n, err := sniffer.Read(frame)
		r.must(err)
		packet := gopacket.NewPacket(frame[:n], layers.LayerTypeEthernet, gopacket.Default)
		udp, ok := packet.TransportLayer().(*layers.UDP)
		if !ok || uint16(udp.DstPort) != to.Port() {
			continue
		}
		r.must(udp.SetNetworkLayerForChecksum(packet.NetworkLayer()))
		if err, wrong := packet.VerifyChecksums(); err != nil || len(wrong) != 0 {
			r.t.Fatalf("wrong checksums (%v) %+v in\n%s", err, wrong, packet)
		}
		count--
	}
}

// A veth passes on the verdict of an earlier check, so this one is our own.
func TestChecksumsOnTheWire(t *testing.T) {
	each(t, append([]mode{tuned}, offloadModes...), func(_ *testing.T, r *rig) {
		for _, dev := range []string{site.Front, site.Back} {
			r.must(r.Node.SetFeatures(dev, false, netlab.TxChecksum))
		}
		ups, downs := r.calls()
		// A sender leaves its checksums to the device, and then it does not.
		for _, unfinished := range []bool{true, false} {
			for _, way := range []struct {
				from, to *netlab.NS
				legs     []leg
			}{{r.Clients, r.Backends, ups}, {r.Backends, r.Clients, downs}} {
				r.must(way.from.SetFeatures(site.Eth, unfinished, netlab.TxChecksum))
				for _, l := range way.legs {
					if r.mode.offloads() {
						r.wantInKernel(l)
					}
					sniffer := r.sniff(way.to)
					defer sniffer.Close()
					for _, size := range []int{0, 1, 2, 63, 64, 65, 511, 1451, 1452} {
						l.carry(random(size))
						r.wantChecksums(sniffer, l.receiver.addr(), 1)
					}
					if unfinished { // older kernels segment only for such a device
						l.carryTrain(random(10*701+5), 701)
						r.wantChecksums(sniffer, l.receiver.addr(), 11)
					}
				}
			}
		}
	})
}

// cpuTime is what all of weir's threads have used, the kernel's pollers too.
func (r *rig) cpuTime() time.Duration {
	r.t.Helper()
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", r.weir.PID()))
	r.must(err)
	var user, system int
	_, rest, _ := strings.Cut(string(stat), ") ")
	_, err = fmt.Sscan(strings.Join(strings.Fields(rest)[11:13], " "), &user, &system)
	r.must(err)
	return time.Duration(user+system) * 10 * time.Millisecond
}

func TestIdleNodeSleeps(t *testing.T) {
	each(t, []mode{tuned, plain, polled}, func(t *testing.T, r *rig) {
		r.start(r.echoService(v4))
		if got := r.status().Engine; got != r.mode.engine {
			t.Fatalf("the engine is %s", got)
		}
		flows := r.open(8, vip(v4, echoPort), small)
		r.exchange(100, flows...)
		r.eventually("a second in which weir all but sleeps", func() bool {
			before := r.cpuTime()
			time.Sleep(time.Second)
			used := r.cpuTime() - before
			t.Log("in one idle second it used", used)
			return used <= 30*time.Millisecond
		})
		r.exchange(100, flows...) // and it wakes
	})
}
