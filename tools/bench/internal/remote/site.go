package remote

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"

	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/load"
)

// Site is the load's view of the other two machines.
type Site struct {
	Path    load.Path
	CPUs    int    // of the device
	Machine string // describes the device

	device    netip.AddrPort
	client    http.Client
	counts    io.Closer
	delivered atomic.Uint64
	follower  sync.WaitGroup
}

// Dial reaches a device and a sink at their control addresses.
func Dial(ctx context.Context, device, sink netip.AddrPort) (*Site, error) {
	s := &Site{device: device}
	s.client.Transport = &http.Transport{ResponseHeaderTimeout: 2 * time.Minute} // and no proxy
	d, err := ask[description](ctx, s, http.MethodGet, "/device", nil)
	if err != nil {
		return nil, err
	}
	if d.CPUs < 1 || d.CPUs > 1024 || !d.Listen.Addr().Is4() {
		return nil, fmt.Errorf("%s is not a device of this benchmark", device)
	}
	s.CPUs, s.Machine = d.CPUs, d.Machine
	if s.Path, err = findPath(d.Listen); err != nil {
		return nil, fmt.Errorf("find the way to %s: %w", d.Listen, err)
	}
	counts, err := s.request(ctx, sink, http.MethodGet, "/count", nil)
	if err != nil {
		return nil, err
	}
	s.counts = counts
	if err := s.readCount(counts); err != nil {
		s.Close()
		return nil, fmt.Errorf("read the sink's count: %w", err)
	}
	s.follower.Go(func() {
		for s.readCount(counts) == nil { // a count that stops shows as loss
			continue
		}
	})
	return s, nil
}

func (s *Site) readCount(r io.Reader) error {
	var n uint64
	err := binary.Read(r, binary.BigEndian, &n)
	if err == nil {
		s.delivered.Store(n)
	}
	return err
}

// Close hangs up.
func (s *Site) Close() {
	s.counts.Close()
	s.follower.Wait()
	s.client.CloseIdleConnections()
}

// Delivered is the sink's latest count.
func (s *Site) Delivered() uint64 { return s.delivered.Load() }

// Start has the device run a contestant.
func (s *Site) Start(ctx context.Context, spec contestant.Spec) error {
	body, err := json.Marshal(spec)
	if err == nil {
		_, err = ask[struct{}](ctx, s, http.MethodPut, "/contestant", body)
	}
	return err
}

// Stop has the device end its contestant.
func (s *Site) Stop(ctx context.Context) error {
	_, err := ask[struct{}](context.WithoutCancel(ctx), s, http.MethodDelete, "/contestant", nil)
	return err
}

// BusyTime is a running sum of the time that the device's CPUs were not idle.
func (s *Site) BusyTime(ctx context.Context) (time.Duration, error) {
	return ask[time.Duration](ctx, s, http.MethodGet, "/busy", nil)
}

func ask[T any](ctx context.Context, s *Site, method, path string, body []byte) (reply T, err error) {
	r, err := s.request(ctx, s.device, method, path, body)
	if err != nil {
		return reply, err
	}
	defer r.Close()
	err = json.NewDecoder(io.LimitReader(r, maxMessage)).Decode(&reply)
	return reply, err
}

func (s *Site) request(ctx context.Context, to netip.AddrPort, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://"+to.String()+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxMessage)) // as much as there is
		return nil, fmt.Errorf("%s answers %q", to, strings.TrimSpace(string(text)))
	}
	return response.Body, nil
}

// findPath asks the kernel how it would send to target.
func findPath(target netip.AddrPort) (load.Path, error) {
	routes, err := netlink.RouteGet(target.Addr().AsSlice())
	if err != nil {
		return load.Path{}, err
	}
	route, next := routes[0], net.IP(target.Addr().AsSlice())
	if route.Gw != nil {
		next = route.Gw
	}
	link, err := net.InterfaceByIndex(route.LinkIndex)
	if err != nil {
		return load.Path{}, err
	}
	source, ok := netip.AddrFromSlice(route.Src.To4())
	if !ok || len(link.HardwareAddr) != 6 {
		return load.Path{}, fmt.Errorf("%s is not Ethernet with an IPv4 address", link.Name)
	}
	conn, err := net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(target))
	if err != nil {
		return load.Path{}, err
	}
	defer conn.Close()
	for range 50 {
		_, _ = conn.Write(nil) // only to start ARP
		time.Sleep(20 * time.Millisecond)
		neighbours, err := netlink.NeighList(link.Index, netlink.FAMILY_V4)
		if err != nil {
			return load.Path{}, err
		}
		for _, n := range neighbours {
			if n.IP.Equal(next) && len(n.HardwareAddr) == 6 {
				return load.Path{Interface: link.Index, From: link.HardwareAddr, Router: n.HardwareAddr, Source: source, Target: target}, nil
			}
		}
	}
	return load.Path{}, fmt.Errorf("%s does not answer ARP", next)
}
