package steering

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"weir/internal/inet"
	"weir/internal/spec"
)

// source returns the address from which the host sends to backend, or none if
// backend is unreachable or is the host itself. The caller holds t.mu.
func (t *offloadTable) source(backend inet.IP) inet.IP {
	source, known := t.sources[backend]
	if known {
		return source
	}
	routes, _ := netlink.RouteGet(backend.Netip().AsSlice())
	if len(routes) > 0 && routes[0].Type == unix.RTN_UNICAST {
		if a, ok := netip.AddrFromSlice(routes[0].Src); ok {
			source = inet.IPFrom(a)
		}
	}
	if len(t.sources) == spec.BackendSlots {
		clear(t.sources)
	}
	t.sources[backend] = source
	return source
}

// checkSources revokes the flows whose route now has another source address.
func (t *offloadTable) checkSources() {
	t.mu.Lock()
	clear(t.sources)
	used := t.used
	t.mu.Unlock()
	// One entry at a time, so that a worker never waits for more than one route.
	for i := 0; used > 0 && i < len(t.entries); i++ {
		t.mu.Lock()
		if e := t.entries[i]; e.routed {
			up, _ := t.pair(uint32(i))
			source, backend := inet.IP(up.Addresses[:16]), inet.IP(up.Addresses[16:])
			if e.v4 {
				source, backend = inet.IPv4([4]byte(up.Addresses[:4])), inet.IPv4([4]byte(up.Addresses[4:]))
			}
			if t.source(backend) != source {
				t.revoke(uint32(i))
			}
		}
		t.mu.Unlock()
	}
}
