package tunnel

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

const (
	lookupPatience = 10 * time.Second
	maxLookups     = 16 // at once
	maxRetryDelay  = time.Minute
)

// resolve takes the first address, as wg does.
func resolve(ctx context.Context, e wgconf.Endpoint) (netip.AddrPort, error) {
	if a, ok := e.Numeric(); ok {
		return a, nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", e.Host)
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(addrs[0].Unmap(), e.Port), nil
}

// failedLookup is an endpoint that has no address yet.
type failedLookup struct {
	wgconf.Hostname
	err error
}

// resolveAll spends lookupPatience at most.
func resolveAll(ctx context.Context, names []wgconf.Hostname) (resolved []spec.PeerChange, failed []failedLookup) {
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	addrs, errs := make([]netip.AddrPort, len(names)), make([]error, len(names))
	var lookups errgroup.Group
	lookups.SetLimit(maxLookups)
	for i, h := range names {
		lookups.Go(func() error {
			addrs[i], errs[i] = resolve(ctx, h.Endpoint)
			return nil
		})
	}
	_ = lookups.Wait()
	for i, h := range names {
		if errs[i] != nil {
			failed = append(failed, failedLookup{h, errs[i]})
		} else {
			resolved = append(resolved, spec.PeerChange{PublicKey: h.PublicKey, UpdateOnly: true, Endpoint: addrs[i]})
		}
	}
	return resolved, failed
}

// keepResolving retries until each peer has an endpoint or is gone. One dead
// name does not keep a gateway's other peers waiting, as it does in wg-quick.
func (t *tunnel) keepResolving(ctx context.Context, failed []failedLookup) {
	const maxLogged = 100
	for _, f := range failed[:min(len(failed), maxLogged)] {
		t.log.Warn("could not resolve Endpoint; trying on in the background", "at", fmt.Sprintf("%s:%d", t.file(), f.Line), "error", f.err)
	}
	settled := func(key spec.Key) bool {
		p, ok := t.datapath.Peer(t.name, key)
		return !ok || p.Endpoint.IsValid()
	}
	for delay := time.Second; len(failed) > 0; delay = min(2*delay, maxRetryDelay) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		var names []wgconf.Hostname
		for _, f := range slices.Backward(failed) { // so that slow names cannot starve the rest
			if !settled(f.PublicKey) {
				names = append(names, f.Hostname)
			}
		}
		var resolved []spec.PeerChange
		resolved, failed = resolveAll(ctx, names)
		resolved = slices.DeleteFunc(resolved, func(c spec.PeerChange) bool { return settled(c.PublicKey) })
		if len(resolved) == 0 {
			continue
		}
		if err := t.datapath.ChangeTunnel(t.name, spec.TunnelChange{Peers: resolved}); err != nil {
			t.log.Warn("could not set endpoints", "error", err)
		} else {
			t.log.Info("resolved endpoints", "resolved", len(resolved), "unresolved", len(failed))
		}
	}
}
