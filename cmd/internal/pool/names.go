package pool

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"weir/internal/spec"
)

const (
	maxLookups     = 8 // at once; each takes two sockets
	lookupPatience = 10 * time.Second
)

// Answer is what is known of a host name.
type Answer struct {
	Addresses []netip.Addr `json:"addresses"`       // sorted; of the last lookup that worked
	Local     []netip.Addr `json:"local,omitempty"` // those that are this host's
	Failure   string       `json:"failure,omitempty"`
	FailedAt  time.Time    `json:"failed_at,omitzero"`
}

// name is a host name that is looked up on a timer.
type name struct {
	host     string
	interval time.Duration
}

func namesOf(services []spec.Service) map[name]bool {
	names := map[name]bool{}
	for _, s := range services {
		for _, b := range s.Backends {
			if b.Host != "" {
				names[name{b.Host, s.ResolveInterval}] = true
			}
		}
	}
	return names
}

func listenersOf(services []spec.Service) map[netip.AddrPort]bool {
	listeners := map[netip.AddrPort]bool{}
	for _, s := range services {
		for _, a := range s.Listen {
			listeners[a] = true
		}
	}
	return listeners
}

// expand gives each usable address of a name a backend of its own. An address
// that is listed as such keeps that entry.
func expand(s spec.Service, answers map[string]Answer, listeners map[netip.AddrPort]bool) (backends, unresolved []spec.Backend) {
	seen := make(map[netip.AddrPort]bool, len(s.Backends))
	for _, b := range s.Backends {
		if b.Host == "" {
			seen[b.Address] = true
		}
	}
	for _, b := range s.Backends {
		if b.Host == "" {
			backends = append(backends, b)
			continue
		}
		answer, usable := answers[b.Host], false
		for _, ip := range answer.Addresses {
			one := b
			one.Address = netip.AddrPortFrom(ip, b.Address.Port())
			if answer.loops(one.Address, listeners) || len(s.UpstreamAddresses) > 0 && !sourceFor(&s, ip).IsValid() {
				continue
			}
			if usable = true; !seen[one.Address] && len(seen) < spec.MaxBackends {
				seen[one.Address], backends = true, append(backends, one)
			}
		}
		if !usable {
			unresolved = append(unresolved, b)
		}
	}
	return backends, unresolved
}

// loops reports whether packets for backend would come back to a listener.
func (a *Answer) loops(backend netip.AddrPort, listeners map[netip.AddrPort]bool) bool {
	wildcard := netip.IPv6Unspecified()
	if backend.Addr().Is4() {
		wildcard = netip.IPv4Unspecified()
	}
	return listeners[backend] || listeners[netip.AddrPortFrom(wildcard, backend.Port())] && slices.Contains(a.Local, backend.Addr())
}

// reply is the outcome of a lookup in one family.
type reply struct {
	addresses []netip.Addr
	err       error
}

// after is the answer that follows the replies for IPv4 and IPv6. A family
// loses its addresses only if the resolver says that it has none while the
// other family has some.
func (a Answer) after(v4, v6 reply, now time.Time) Answer {
	var next Answer
	for i, r := range []reply{v4, v6} {
		dnsErr, isDNS := errors.AsType[*net.DNSError](r.err)
		_, wrongFamily := errors.AsType[*net.AddrError](r.err) // as /etc/hosts says it
		absent := wrongFamily || isDNS && dnsErr.IsNotFound
		if r.err != nil && (!absent || v4.err != nil && v6.err != nil) {
			next.Failure, next.FailedAt = cmp.Or(next.Failure, r.err.Error()), now
			r.addresses = slices.DeleteFunc(slices.Clone(a.Addresses), func(ip netip.Addr) bool { return ip.Is4() != (i == 0) })
		}
		for _, ip := range r.addresses {
			if ip = ip.Unmap(); ip.IsGlobalUnicast() || ip.IsLoopback() {
				next.Addresses = append(next.Addresses, ip)
			}
		}
	}
	if len(next.Addresses) == 0 {
		next.Addresses, next.Failure, next.FailedAt = slices.Clone(a.Addresses), cmp.Or(next.Failure, "the name has no unicast address"), now
	}
	slices.SortFunc(next.Addresses, netip.Addr.Compare)
	next.Addresses = slices.Compact(next.Addresses)
	return next
}

func (s *Set) lookUp(ctx context.Context, host string, last Answer) Answer {
	s.lookups <- struct{}{}
	defer func() { <-s.lookups }()
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	var v4, v6 reply
	var both sync.WaitGroup
	both.Go(func() { v6.addresses, v6.err = net.DefaultResolver.LookupNetIP(ctx, "ip6", host) })
	v4.addresses, v4.err = net.DefaultResolver.LookupNetIP(ctx, "ip4", host)
	both.Wait()
	next := last.after(v4, v6, time.Now())
	own, _ := net.InterfaceAddrs() // without them, only the check for loops is weaker
	for _, ip := range next.Addresses {
		if ip.IsLoopback() || slices.ContainsFunc(own, func(a net.Addr) bool {
			n, ok := a.(*net.IPNet)
			return ok && n.IP.Equal(ip.AsSlice())
		}) {
			next.Local = append(next.Local, ip)
		}
	}
	return next
}

// lookUpNew resolves the names that are not known yet, in lookupPatience at most.
func (s *Set) lookUpNew(ctx context.Context, services []spec.Service) map[string]Answer {
	answers := map[string]Answer{}
	s.mu.Lock()
	for n := range namesOf(services) {
		if _, known := s.answers[n.host]; !known {
			answers[n.host] = Answer{}
		}
	}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	var mu sync.Mutex
	var all sync.WaitGroup
	for _, host := range slices.Collect(maps.Keys(answers)) {
		all.Go(func() {
			answer := s.lookUp(ctx, host, Answer{})
			mu.Lock()
			defer mu.Unlock()
			answers[host] = answer
		})
	}
	all.Wait()
	return answers
}

// noteAnswer reports whether the name's addresses have changed.
func (s *Set) noteAnswer(host string, next Answer) bool {
	last := s.answers[host]
	s.answers[host] = next
	if next.Failure != "" && last.Failure == "" {
		s.Log.Warn("could not resolve a backend", "name", host, "addresses_in_use", len(next.Addresses), "error", next.Failure)
	}
	changed := !slices.Equal(last.Addresses, next.Addresses)
	if changed {
		s.Log.Info("resolved a backend", "name", host, "addresses", len(next.Addresses))
	}
	return changed || !slices.Equal(last.Local, next.Local)
}

// syncResolvers keeps a timer for each name in use, and forgets the others.
func (s *Set) syncResolvers() {
	names, hosts := namesOf(s.wanted), map[string]bool{}
	for n := range names {
		if hosts[n.host] = true; s.resolvers[n] == nil {
			ctx, cancel := context.WithCancel(s.ctx)
			s.resolvers[n] = cancel
			s.running.Go(func() { s.keepResolving(ctx, n) })
		}
	}
	for n, cancel := range s.resolvers {
		if !names[n] {
			cancel()
			delete(s.resolvers, n)
		}
	}
	maps.DeleteFunc(s.answers, func(host string, _ Answer) bool { return !hosts[host] })
}

func (s *Set) keepResolving(ctx context.Context, n name) {
	for retry := time.Second; ; retry = min(2*retry, n.interval) {
		s.mu.Lock()
		last, wait := s.answers[n.host], n.interval
		s.mu.Unlock()
		if len(last.Addresses) == 0 {
			wait = min(wait, retry)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		next := s.lookUp(ctx, n.host, last)
		s.mu.Lock()
		if ctx.Err() == nil && s.noteAnswer(n.host, next) {
			s.poke()
		}
		s.mu.Unlock()
	}
}
