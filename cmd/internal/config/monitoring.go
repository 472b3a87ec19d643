package config

import (
	"net"
	"net/netip"
	"strconv"
)

// Monitoring is the keys of [node] that concern metrics.
type Monitoring struct {
	Address string // for net.Listen; empty: the control socket only
	Pprof   bool
	Peers   bool
}

func (d *decoder) monitoring(f map[string]*value) Monitoring {
	address, _ := parsed(d, f["metrics"], `an address and port such as "127.0.0.1:9470"`, parseMetrics)
	return Monitoring{Address: address, Pprof: d.bool(f["pprof"], false), Peers: d.bool(f["peer_metrics"], false)}
}

func parseMetrics(s string) (string, error) {
	host, port, err := splitHostPort(s)
	switch {
	case err != nil:
		return "", err
	case host == "" || host == "*":
		return net.JoinHostPort("", strconv.Itoa(int(port))), nil
	case host == "localhost":
		host = "127.0.0.1"
	}
	a, err := parseAddr(host)
	return netip.AddrPortFrom(a, port).String(), err
}
