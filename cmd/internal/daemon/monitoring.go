package daemon

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"time"

	"weir/cmd/internal/api"
	"weir/cmd/internal/metrics"
	"weir/internal/drop"
	"weir/internal/stats"
)

// stallLimit is how long a worker may go without its chores, which are due many
// times a second.
const stallLimit = 10 * time.Second

// listenForMetrics returns nil if the node has no metrics address.
func (d *daemon) listenForMetrics() (net.Listener, error) {
	address := d.settings.Monitoring.Address
	if address == "" {
		return nil, nil //nolint:nilnil // see above
	}
	l, err := d.door.TCP(address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics: %w; `ss -tlpn` shows who has the port", err)
	}
	d.undo = append(d.undo, func() { _ = l.Close() })
	return l, nil
}

// serveMetrics starts monitoring on the control socket, and on l unless it is
// nil. Everything else must be serving.
func (d *daemon) serveMetrics(l net.Listener) {
	d.monitoring = metrics.Handler(d, d.settings.Monitoring, d.Log)
	if l != nil {
		d.undo = append(d.undo, metrics.Serve(l, d.monitoring, d.Log))
	}
}

func (d *daemon) Monitoring() http.Handler { return d.monitoring }

// Dead gives the reasons for which the daemon should be restarted.
func (d *daemon) Dead() (reasons []string) {
	for _, id := range d.node.Stalled(stallLimit) {
		reasons = append(reasons, fmt.Sprintf("worker %d has been stuck for more than %v", id, stallLimit))
	}
	return reasons
}

// Unready gives the reasons for which the node should be sent no traffic. One
// dead service does not take the others, or the tunnels, with it.
func (d *daemon) Unready() []string {
	reasons := d.Dead()
	if len(reasons) > 0 { // and a stuck worker could hold up what follows
		return reasons
	}
	if d.lifetime.Err() != nil {
		reasons = append(reasons, "the daemon is stopping")
	}
	if d.NodeDrain().Phase != api.PhaseEnabled {
		reasons = append(reasons, "the node is drained")
	}
	health, _ := d.pools.Health()
	var idle []string
	for _, name := range slices.Sorted(maps.Keys(health)) {
		if health[name].Healthy == 0 {
			idle = append(idle, fmt.Sprintf("service %s has no healthy backend", name))
		}
	}
	if len(idle) == len(health) && len(d.node.Tunnels()) == 0 {
		reasons = append(reasons, idle...)
	}
	return reasons
}

// balance takes node's Drops to include the kernel's.
func balance(node *stats.Node, kernel *stats.Kernel) api.Balance {
	t, offloaded := node.Tunnels, kernel.Offload.Forwarded.Packets
	b := api.Balance{
		Received: offloaded + kernel.Drops.Total(), Sent: offloaded, Handshakes: uint64(t.Handshakes),
		Originated: uint64(t.Originated), Absorbed: uint64(t.Absorbed), Waiting: uint64(max(0, t.Staged)),
	}
	for i := range node.Workers {
		w := &node.Workers[i]
		b.Received += w.In.Packets + w.Drops[drop.Truncated] // which an engine drops before it delivers
		b.Sent += w.Out.Packets
		b.Latency.Add(&w.Latency)
	}
	for why := range drop.All() {
		if why.Unread() {
			b.Unread += node.Drops[why]
		} else {
			b.Dropped += node.Drops[why]
		}
	}
	return b
}
