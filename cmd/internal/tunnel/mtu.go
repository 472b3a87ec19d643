package tunnel

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"weir/cmd/internal/link"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

const (
	overhead     = 80 // IPv6, UDP and WireGuard
	usualMTU     = 1500 - overhead
	minIPv6MTU   = 1280
	maxEndpoints = 256 // whose routes the default MTU is taken from
)

// mtuKeeper keeps the datapath's MTU equal to the device's, and the device's
// in step with the outside until a file or an operator sets it.
type mtuKeeper struct {
	t         *tunnel
	current   int
	automatic bool
	floor     int
	endpoints []netip.Addr
}

func newMTUKeeper(t *tunnel, settings *wgconf.Interface, peers []spec.PeerChange) *mtuKeeper {
	k := &mtuKeeper{t: t, current: settings.MTU, automatic: settings.MTU == 0, floor: wgconf.MinMTU}
	if !k.automatic {
		return k
	}
	usesIPv6 := slices.ContainsFunc(settings.Addresses, func(a netip.Prefix) bool { return a.Addr().Is6() })
	for i := range peers {
		p := &peers[i]
		if a := p.Endpoint.Addr(); a.IsValid() && len(k.endpoints) < maxEndpoints && !slices.Contains(k.endpoints, a) {
			k.endpoints = append(k.endpoints, a)
		}
		usesIPv6 = usesIPv6 || slices.ContainsFunc(p.AllowedIPs, func(a spec.AllowedIP) bool { return a.Prefix.Addr().Is6() })
	}
	if usesIPv6 {
		k.floor = minIPv6MTU // below it, the kernel takes IPv6 off the device
	}
	t.linkMu.Lock()
	defer t.linkMu.Unlock()
	k.current = cmp.Or(k.derive(), usualMTU)
	return k
}

// derive returns 0 if no route says what fits.
func (k *mtuKeeper) derive() int {
	outside := k.t.link.OutsideMTU(k.endpoints)
	if outside == 0 {
		return 0
	}
	return min(max(outside-overhead, k.floor), wgconf.MaxMTU)
}

// follow fails only if the device is gone.
func (k *mtuKeeper) follow() error {
	k.t.linkMu.Lock()
	defer k.t.linkMu.Unlock()
	err := k.adjust()
	if err != nil && !errors.Is(err, link.ErrGone) {
		k.t.log.Warn("could not follow the MTU", "error", err)
		return nil
	}
	return err
}

func (k *mtuKeeper) adjust() error {
	mtu, err := k.t.link.MTU()
	if err != nil {
		return err
	}
	if k.automatic = k.automatic && mtu == k.current; k.automatic {
		if mtu = cmp.Or(k.derive(), mtu); mtu != k.current {
			if err := k.t.link.SetMTU(mtu); err != nil {
				return err
			}
		}
	}
	if mtu == k.current {
		return nil
	}
	k.current = mtu
	k.t.log.Info("the MTU changed", "mtu", mtu)
	return k.t.datapath.SetTunnelMTU(k.t.name, mtu)
}
