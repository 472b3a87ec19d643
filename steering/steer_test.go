package steering

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"weir/internal/inet"
	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/internal/spec"
)

var addrPort = netip.MustParseAddrPort

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// bind opens a socket on any address, ours or not.
func bind(a netip.AddrPort) (int, error) {
	family := unix.AF_INET6
	if a.Addr().Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	_ = unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_FREEBIND, 1)
	_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 1)
	return fd, unix.Bind(fd, sockaddr(a))
}

// listen gives k a listener, and returns its workers' sockets.
func listen(t testing.TB, k *Kernel, addr string, tunnel int) []int {
	t.Helper()
	var sockets []int
	for range k.config.Workers {
		fd, err := bind(addrPort(addr))
		labtest.Must(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		sockets = append(sockets, fd)
	}
	labtest.Must(t, k.AddListener(addrPort(addr), tunnel, sockets))
	return sockets
}

// reader waits for a packet on any of fds, reads it, and returns the index of
// its descriptor, or -1.
func reader(fds []int) int { return readerOf(fds, "") }

// readerOf skips the packets that do not end in suffix.
func readerOf(fds []int, suffix string) int {
	buf := make([]byte, 2048)
	polls := make([]unix.PollFd, len(fds))
	for i, fd := range fds {
		polls[i] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	}
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); {
		_, _ = unix.Poll(polls, 1000)
		for i, p := range polls {
			if p.Revents&unix.POLLIN == 0 {
				continue
			}
			if n, err := unix.Read(fds[i], buf); err == nil && strings.HasSuffix(string(buf[:n]), suffix) {
				return i
			}
		}
	}
	return -1
}

func sendFrom(from, to netip.AddrPort, payload []byte) error {
	fd, err := bind(from)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Sendto(fd, payload, 0, sockaddr(to))
}

func bucketOf(k *Kernel, client, local netip.AddrPort) int {
	c, l := inet.AddrFrom(client), inet.AddrFrom(local)
	return inet.Bucket(testKey.Hash(&c, &l), k.config.Buckets)
}

func TestSocketsGetTheFlowsThatGoHashesToThem(t *testing.T) {
	k := load(t, Config{Workers: 61, Buckets: spec.MaxBuckets})
	here := labtest.Here(t)
	lo, err := here.Link("lo")
	labtest.Must(t, err)
	_, everything, _ := net.ParseCIDR("fd00::/8")
	route := &netlink.Route{Dst: everything, LinkIndex: lo.Attrs().Index, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL}
	labtest.Must(t, netlink.RouteAdd(route))
	defer func() { labtest.Must(t, netlink.RouteDel(route)) }()

	exact4, exact6 := addrPort("127.0.0.9:53"), addrPort("[fd00::9]:53")
	sockets := map[netip.AddrPort][]int{exact4: listen(t, k, exact4.String(), 0), exact6: listen(t, k, exact6.String(), 0)}
	any4, any6 := listen(t, k, "0.0.0.0:53", 0), listen(t, k, "[::]:53", 0)
	rapid.Check(t, func(t *rapid.T) {
		first, size, exact, group := byte(127), 4, exact4, any4
		if rapid.Bool().Draw(t, "v6") {
			first, size, exact, group = 0xfd, 16, exact6, any6
		}
		address := rapid.Custom(func(t *rapid.T) netip.Addr {
			a, _ := netip.AddrFromSlice(append([]byte{first}, rapid.SliceOfN(rapid.ByteRange(1, 254), size-1, size-1).Draw(t, "bytes")...))
			return a
		})
		client := netip.AddrPortFrom(address.Draw(t, "client"), rapid.Uint16Min(54).Draw(t, "port"))
		local := netip.AddrPortFrom(address.Draw(t, "local"), 53)
		if rapid.Bool().Draw(t, "exact") {
			local, group = exact, sockets[exact]
		}
		if err := sendFrom(client, local, nil); err != nil {
			t.Fatal(err)
		}
		if got, want := reader(group), bucketOf(k, client, local)%61; got != want {
			t.Fatalf("worker %d got it, want %d", got, want)
		}
	})
	if s := snapshot(t, k).Steered; s.Hash == 0 || s.Missed != 0 {
		t.Errorf("steered %+v", s)
	}
}

func TestAssignMovesAFlow(t *testing.T) {
	k := load(t, Config{})
	client, local := addrPort("127.0.0.2:4000"), addrPort("127.0.0.1:53")
	labtest.Must(t, k.RemoveListener(local))
	sockets := listen(t, k, local.String(), 0)
	// A listener that comes back finds its place free.
	labtest.Must(t, k.RemoveListener(local))
	labtest.Must(t, k.AddListener(local, 0, sockets))
	for w := range 4 {
		labtest.Must(t, k.Assign([]spec.Move{{Bucket: bucketOf(k, client, local), To: w}}))
		labtest.Must(t, sendFrom(client, local, []byte("x")))
		if got := reader(sockets); got != w {
			t.Errorf("worker %d got it, want %d", got, w)
		}
	}
	if k.Assign([]spec.Move{{Bucket: 0, To: 4}}) == nil {
		t.Error("a bucket went to a worker that does not exist")
	}
}

// wireGuard returns a message of size bytes for a receiver index.
func wireGuard(kind, index uint32, size int) []byte {
	m := make([]byte, max(size, 12))
	binary.LittleEndian.PutUint32(m, kind)
	if kind == 2 {
		binary.LittleEndian.PutUint32(m[8:], index)
	} else {
		binary.LittleEndian.PutUint32(m[4:], index)
	}
	return m[:size]
}

func TestTunnelSocketsGetTheirIndexes(t *testing.T) {
	k := load(t, Config{})
	client, local, relay := addrPort("127.0.0.2:4000"), addrPort("127.0.0.1:51820"), addrPort("127.0.0.1:53")
	relaySockets := listen(t, k, relay.String(), 0)
	if k.indexes.Load() != nil {
		t.Error("the index table is in memory on a node with no tunnel")
	}
	sockets := listen(t, k, "0.0.0.0:51820", 1)
	const index, gone = 0xfedc1234, 77
	hashed := bucketOf(k, client, local) % 4
	owner := (hashed + 1) % 4
	k.SetIndex(index, 400+owner)
	k.ClearIndex(index + spec.IndexSlots)
	k.SetIndex(gone, owner)
	k.ClearIndex(gone)
	for name, c := range map[string]struct {
		message []byte
		want    int
	}{
		"initiation":       {wireGuard(1, index, 148), hashed},
		"response":         {wireGuard(2, index, 92), owner},
		"cookie":           {wireGuard(3, index, 64), owner},
		"data":             {wireGuard(4, index, 32), owner},
		"same slot":        {wireGuard(4, index^1<<31, 32), hashed},
		"cleared":          {wireGuard(4, gone, 32), hashed},
		"index 0":          {wireGuard(4, 0, 32), hashed},
		"too short for it": {wireGuard(4, index, 6), hashed},
	} {
		labtest.Must(t, sendFrom(client, local, c.message))
		if got := reader(sockets); got != c.want {
			t.Errorf("%s: worker %d got it, want %d", name, got, c.want)
		}
	}
	hashed = bucketOf(k, client, relay) % 4
	k.SetIndex(index, hashed+1)
	labtest.Must(t, sendFrom(client, relay, wireGuard(4, index, 32)))
	if got := reader(relaySockets); got != hashed {
		t.Errorf("relayed WireGuard: worker %d got it, want %d", got, hashed)
	}
}

// openTUN returns the queues of a device that has 10.0.0.0/8 and fd00::/8 behind it.
func openTUN(t *testing.T, queues int) (fds []int) {
	labtest.NeedTUN(t)
	for range queues {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		labtest.Must(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		request, _ := unix.NewIfreq("tun0")
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_MULTI_QUEUE)
		labtest.Must(t, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
		fds = append(fds, fd)
	}
	here := labtest.Here(t)
	labtest.Must(t, here.SetUp("tun0"))
	labtest.Must(t, here.AddAddrs("tun0", "192.0.2.1/32", "2001:db8::1/128"))
	labtest.Must(t, here.SetRoutes(netlab.Route{To: "10.0.0.0/8", Dev: "tun0"}, netlab.Route{To: "fd00::/8", Dev: "tun0"}))
	return fds
}

func TestPlaintextGoesToItsPeersQueue(t *testing.T) {
	k, queues := load(t, Config{}), openTUN(t, 4)
	labtest.Must(t, k.AddTunnel(7, queues[0]))
	expect := func(to string, want int) {
		t.Helper()
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(to), 9)))
		labtest.Must(t, err)
		defer conn.Close()
		_, err = conn.Write([]byte("plaintext"))
		labtest.Must(t, err)
		if got := readerOf(queues, "plaintext"); got != want {
			t.Errorf("%s went to queue %d, want %d", to, got, want)
		}
	}
	prefix := netip.MustParsePrefix
	labtest.Must(t, k.AddRoutes(7, []spec.Route{
		{Prefix: prefix("10.1.0.0/24"), Bucket: 1}, {Prefix: prefix("10.1.0.5/32"), Bucket: 2},
		{Prefix: prefix("::/0"), Bucket: 3}, {Prefix: prefix("fd00::5/128"), Bucket: 5},
	}))
	expect("10.1.0.4", 1)
	expect("10.1.0.5", 2)
	expect("10.2.0.1", 0) // ::/0 does not cover it
	expect("fd00::4", 3)
	expect("fd00::5", 1)
	labtest.Must(t, k.Assign([]spec.Move{{Bucket: 2, To: 3}}))
	expect("10.1.0.5", 3)
	labtest.Must(t, k.RemoveRoutes(7, []netip.Prefix{prefix("10.1.0.5/32"), prefix("10.9.0.0/16")}))
	expect("10.1.0.5", 1)

	// More addresses than the hash table holds.
	routes := make([]spec.Route, 270_001)
	for i := range routes {
		routes[i] = spec.Route{Prefix: netip.PrefixFrom(nthAddr(10, 1<<20+i, 0).Addr(), 32), Bucket: i % 1024}
	}
	routes[270_000] = spec.Route{Prefix: routes[1].Prefix, Bucket: 3}
	start := time.Now()
	labtest.Must(t, k.AddRoutes(7, routes))
	t.Logf("%d routes took %v", len(routes), time.Since(start))
	expect(routes[1].Prefix.Addr().String(), 3)
	expect(routes[269_999].Prefix.Addr().String(), 3)
	labtest.Must(t, k.RemoveRoutes(7, []netip.Prefix{routes[269_999].Prefix}))
	expect(routes[269_999].Prefix.Addr().String(), 0)

	labtest.Must(t, k.RemoveTunnel(7))
	labtest.Must(t, k.AddTunnel(7, queues[0]))
	expect("10.1.0.4", 0)
}

func TestPins(t *testing.T) {
	labtest.NeedBPF(t)
	dir := filepath.Join(labtest.BPFFS(t), "weir", "default")
	labtest.Must(t, os.MkdirAll(dir, 0o700))
	stale, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	labtest.Must(t, err)
	labtest.Must(t, stale.Pin(filepath.Join(dir, "buckets")))
	labtest.Must(t, stale.Close())

	k := load(t, Config{PinDir: dir})
	buckets, err := ebpf.LoadPinnedMap(filepath.Join(dir, "buckets"), nil)
	labtest.Must(t, err)
	defer buckets.Close()
	info, err := buckets.Info()
	labtest.Must(t, err)
	if _, typed := info.BTFID(); !typed || info.MaxEntries != 1024 || snapshot(t, k).PinDir != dir {
		t.Errorf("the pinned map is %+v", info)
	}
	labtest.Must(t, k.Close())
	if _, err := os.Stat(filepath.Dir(dir)); err == nil {
		t.Error("Close left the directory")
	}

	elsewhere := filepath.Join(t.TempDir(), "pins")
	s := snapshot(t, load(t, Config{PinDir: elsewhere}))
	if _, err := os.Stat(elsewhere); err == nil || s.PinDir != "" || len(s.Fallbacks) != 1 || !strings.Contains(s.Fallbacks[0].Cause, "bpffs") {
		t.Errorf("outside a bpffs: %+v", s)
	}
}

func BenchmarkAssign(b *testing.B) {
	k := load(b, Config{})
	for b.Loop() {
		labtest.Must(b, k.Assign([]spec.Move{{Bucket: 1, To: 2}}))
	}
}
