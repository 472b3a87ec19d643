package datapath

import (
	"fmt"

	"golang.org/x/sys/unix"

	"weir/internal/spec"
)

// fileLimit is the number of descriptors that the process may have. Go has
// raised the soft limit by the time it is read.
func fileLimit() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // this resource always exists
	return int(min(limit.Cur, 1<<30))
}

// portLimit is the number of upstream sockets that a node may have, and why.
// Some descriptors are kept for listeners, rings, probes and the control socket.
func portLimit(w spec.Workers) (ports int, limit string) {
	files := fileLimit()
	spare := files - min(256+64*len(w.CPUs)+spec.ProbeSockets(files), files/4)
	if spare < w.Ports.Len() {
		return spare, fmt.Sprintf("%d sockets under the limit of %d open files", spare, files)
	}
	return w.Ports.Len(), fmt.Sprintf("%d upstream ports", w.Ports.Len())
}

// Capacity is the most flows that s could have if it were the only service,
// and what limits it. An upstream socket carries one flow for each pair of
// backend and upstream address.
func Capacity(w spec.Workers, s spec.Service) (flows int, limit string) {
	pairs := 0
	for _, b := range s.Backends {
		sources := 0
		for _, a := range s.UpstreamAddresses {
			if a.Is4() == b.Address.Addr().Is4() {
				sources++
			}
		}
		if b.Weight > 0 {
			pairs += max(1, sources)
		}
	}
	ports, limit := portLimit(w)
	if ports*pairs >= w.MaxFlows {
		return w.MaxFlows, "max_flows"
	}
	return ports * pairs, fmt.Sprintf("%s x %d pairs of backend and upstream address", limit, pairs)
}
