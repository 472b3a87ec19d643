package api

import (
	"net/netip"

	"weir/cmd/internal/text"
	"weir/internal/stats"
)

// Filter turns the selector into the datapath's terms.
func (s FlowSelector) Filter() (stats.FlowFilter, error) {
	f := stats.FlowFilter{Service: s.Service}
	if s.Client == "" {
		return f, nil
	}
	if p, err := netip.ParsePrefix(s.Client); err == nil {
		if f.Client = p.Masked(); f.Client.Addr().Is4In6() {
			f.Client = netip.PrefixFrom(f.Client.Addr().Unmap(), p.Bits()-96)
		}
		return f, nil
	}
	a, err := netip.ParseAddr(s.Client)
	if err != nil {
		withPort, err := netip.ParseAddrPort(s.Client)
		if err != nil || withPort.Port() == 0 {
			return f, Invalid("client %s is not an address, an address and port, or a prefix", text.Quote(s.Client))
		}
		a, f.Port = withPort.Addr(), withPort.Port()
	}
	a = a.Unmap()
	f.Client = netip.PrefixFrom(a, a.BitLen())
	return f, nil
}
