package pop

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"weir/tools/internal/numbered"
)

// EchoPort is that of the service and of its backends.
const EchoPort = 7

// Service is a [[service]] that relays both virtual addresses to the backends, and probes them.
func Service(probeTimeout time.Duration) string {
	var backends []string
	for _, a := range Backends {
		backends = append(backends, fmt.Sprintf("%q", netip.AddrPortFrom(a, EchoPort)))
	}
	return fmt.Sprintf("[[service]]\nname = \"echo\"\nlisten = [%q, %q]\nbackends = [%s]\n"+
		"health = { probe = \"udp\", send = %q, interval = \"200ms\", timeout = %q }\n",
		netip.AddrPortFrom(VIP4, EchoPort), netip.AddrPortFrom(VIP6, EchoPort), strings.Join(backends, ", "), strings.Repeat("?", numbered.MinSize), probeTimeout)
}

// Serve starts echo servers on backends. They run until stop is called, or the POP is closed.
func (p *POP) Serve(backends ...netip.Addr) (stop func(), err error) {
	var servers []*numbered.Echo
	stop = func() {
		for _, s := range servers {
			s.Close()
		}
	}
	p.later(stop)
	for _, a := range backends {
		s, err := numbered.Listen(p.Backends, netip.AddrPortFrom(a, EchoPort))
		if err != nil {
			return nil, err
		}
		servers = append(servers, s)
	}
	return stop, nil
}

// Client is a flow of numbered requests.
type Client struct {
	*numbered.Flow
	// BackendChanges counts replies from another backend than the one before.
	BackendChanges int
}

// Connect opens flows to a virtual address, and has each answered once.
func (p *POP) Connect(to netip.Addr, count int) (clients []*Client, err error) {
	for range count {
		conn, err := p.Clients.DialUDP(netip.AddrPortFrom(to, EchoPort))
		if err != nil {
			return nil, err
		}
		p.later(func() { _ = conn.Close() })
		c := &Client{Flow: numbered.NewFlow(conn, numbered.Shape{Size: 100, Window: 1})}
		if err := c.Exchange(1).Err(); err != nil {
			return nil, fmt.Errorf("reach %v: %w", to, err)
		}
		clients = append(clients, c)
	}
	return clients, nil
}

// Ask sends one request.
func (c *Client) Ask() numbered.Report {
	backend := c.Path.To
	r := c.Exchange(1)
	if c.Path.To != backend {
		c.BackendChanges++
	}
	return r
}

// Spread counts the clients whose last request went through each node.
func (p *POP) Spread(clients []*Client) []int {
	counts := make([]int, len(p.Nodes))
	for _, c := range clients {
		counts[(c.Path.From.Addr().As4()[3]-128)/4-1]++
	}
	return counts
}

// Load has the clients take turns to send requests until stop is called. Its
// error is for any that was not answered once, by the client's own backend.
// The report's Rerouted counts moves between nodes.
func Load(clients []*Client) (stop func() (numbered.Report, error)) {
	var sum numbered.Report
	var running sync.WaitGroup
	quit := make(chan struct{})
	running.Go(func() {
		for last := false; !last && sum.Lost == 0; {
			select {
			case <-quit:
				last = true
			case <-time.After(5 * time.Millisecond):
			}
			for i := 0; i < len(clients) && sum.Lost == 0; i++ {
				sum.Add(clients[i].Ask())
			}
		}
	})
	return sync.OnceValues(func() (numbered.Report, error) {
		close(quit)
		running.Wait()
		if slices.ContainsFunc(clients, func(c *Client) bool { return c.BackendChanges > 0 }) {
			return sum, fmt.Errorf("of %d clients, some changed backend", len(clients))
		}
		faults := sum
		faults.Rerouted = 0
		return sum, faults.Err()
	})
}
