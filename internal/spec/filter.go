package spec

import (
	"net/netip"
	"slices"
	"time"
)

// Limits of filtering.
const (
	MaxFilterPrefixes = 65536 // in one list of one service
	MaxBlocks         = 16384
	LimiterCells      = 1 << 18 // in which all sources are paced
	MaxRate           = 100_000_000
)

// Filter says which clients a service takes, and how much from each. Its zero
// value takes everything.
type Filter struct {
	// The longest prefix decides, and Deny wins a tie. A client that neither
	// names is allowed only if Allow is empty.
	Allow, Deny []netip.Prefix
	Limit       RateLimit
	Exempt      []netip.Prefix // from Limit
}

// RateLimit is what one source may send.
type RateLimit struct {
	Packets, Flows int           // in a second; 0 is no limit
	Burst          time.Duration // how much unused allowance a source may save
	Bits4, Bits6   int           // the prefix that counts as one source
}

// Pace is a rate as the limiters want it: a source is ahead by Interval for
// each event, and is refused while it is ahead by more than Tolerance.
type Pace struct{ Interval, Tolerance time.Duration }

// Pace converts one of l's rates. No limit gives the zero Pace.
func (l RateLimit) Pace(rate int) Pace {
	if rate <= 0 {
		return Pace{}
	}
	interval := time.Second / time.Duration(min(rate, MaxRate))
	return Pace{interval, max(0, l.Burst-interval)}
}

// Verdict is what a Filter says of a client.
type Verdict uint8

// The verdicts.
const (
	Allowed Verdict = iota
	Denied
	Exempt
)

// Equal reports whether f and other are the same.
func (f *Filter) Equal(other *Filter) bool {
	return f.Limit == other.Limit && slices.Equal(f.Allow, other.Allow) &&
		slices.Equal(f.Deny, other.Deny) && slices.Equal(f.Exempt, other.Exempt)
}

// Rules merges the three lists, so that one longest-prefix match judges a
// client. One that matches no rule is Allowed.
func (f *Filter) Rules() map[netip.Prefix]Verdict {
	rules := map[netip.Prefix]Verdict{}
	if len(f.Allow) > 0 {
		rules[netip.PrefixFrom(netip.IPv4Unspecified(), 0)] = Denied
		rules[netip.PrefixFrom(netip.IPv6Unspecified(), 0)] = Denied
	}
	for _, p := range f.Allow {
		rules[p.Masked()] = Allowed
	}
	for _, p := range f.Deny {
		rules[p.Masked()] = Denied
	}
	exempt := map[netip.Prefix]Verdict{}
	for _, p := range f.Exempt {
		exempt[p.Masked()] = Exempt
		rules[p.Masked()] = covering(rules, p)
	}
	for p, verdict := range rules {
		if verdict == Allowed && len(exempt) > 0 {
			rules[p] = covering(exempt, p)
		}
	}
	return rules
}

// covering returns the verdict of the longest rule that holds all of p.
func covering(rules map[netip.Prefix]Verdict, p netip.Prefix) Verdict {
	for bits := p.Bits(); bits >= 0; bits-- {
		if verdict, ok := rules[netip.PrefixFrom(p.Addr(), bits).Masked()]; ok {
			return verdict
		}
	}
	return Allowed
}
