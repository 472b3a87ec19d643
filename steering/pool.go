package steering

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/dchest/siphash"

	"weir/internal/spec"
)

// tableSize is the number of slots of every Maglev table, a prime. It is the
// same for all pools, because a table of another size shares no choice with
// this one. It leaves 64 slots for each of spec.MaxBackends, and takes 512 KiB.
const tableSize = 262147

// A Pool chooses the backend of a new flow by weighted Maglev hashing. Pools
// of the same seed, backends and weights choose alike, in whatever order the
// backends are listed. A Pool is immutable.
type Pool struct {
	key    [2]uint64
	hashIP bool
	table  []uint16 // backend indexes; nil where there is nothing to choose between
	only   int      // without a table, the one backend with weight, or -1
	shares []float64
}

// claimant is a backend while it claims slots in its own order of preference.
type claimant struct {
	backend    int
	address    netip.AddrPort
	weight     uint64
	next, skip uint32
	slots      uint64
}

// NewPool builds the pool of s. Only the backends that are open are chosen.
func NewPool(s spec.Service) *Pool {
	seed := sha256.Sum256([]byte(s.Seed))
	p := &Pool{
		key:    [2]uint64{binary.LittleEndian.Uint64(seed[:]), binary.LittleEndian.Uint64(seed[8:])},
		hashIP: s.HashIP,
		only:   -1,
		shares: make([]float64, len(s.Backends)),
	}
	var claimants []claimant
	for i, b := range s.Effective() {
		if !b.Open() {
			continue
		}
		h := p.hash(b.Address)
		if s.Protocol == spec.IPsec { // a service for each of its two ports chooses alike
			h = p.hash(netip.AddrPortFrom(b.Address.Addr(), 0))
		}
		claimants = append(claimants, claimant{
			backend: i,
			address: b.Address,
			weight:  min(uint64(b.Weight), 1<<32),
			next:    uint32(h>>32) % tableSize,
			skip:    uint32(h)%(tableSize-1) + 1,
		})
	}
	switch len(claimants) {
	case 0:
	case 1:
		p.only = claimants[0].backend
		p.shares[p.only] = 1
	default:
		slices.SortStableFunc(claimants, func(a, b claimant) int { return a.address.Compare(b.address) })
		p.table = fillTable(claimants)
		for _, c := range claimants {
			p.shares[c.backend] = float64(c.slots) / tableSize
		}
	}
	return p
}

// fillTable lets the claimants take turns, each as often as its weight says.
func fillTable(claimants []claimant) []uint16 {
	const free = 0xffff
	table := slices.Repeat([]uint16{free}, tableSize)
	var total uint64
	for _, c := range claimants {
		total += c.weight
	}
	// In a round a backend of average weight earns one slot. Rounding up gives
	// even the lightest its first slot in the first round.
	average := total / uint64(len(claimants))
	left := tableSize
	for round := uint64(1); ; round++ {
		for i := range claimants {
			c := &claimants[i]
			for ; c.slots*average < round*c.weight; c.slots++ {
				for table[c.next] != free {
					if c.next += c.skip; c.next >= tableSize {
						c.next -= tableSize
					}
				}
				table[c.next] = uint16(c.backend)
				if left--; left == 0 {
					c.slots++
					return table
				}
			}
		}
	}
}

func (p *Pool) hash(a netip.AddrPort) uint64 {
	var b [18]byte
	*(*[16]byte)(b[:]) = a.Addr().As16()
	binary.BigEndian.PutUint16(b[16:], a.Port())
	return siphash.Hash(p.key[0], p.key[1], b[:])
}

// Pick returns the index of client's backend among the service's. It reports
// false if no backend is open.
func (p *Pool) Pick(client netip.AddrPort) (backend int, ok bool) {
	if p.table == nil {
		return max(p.only, 0), p.only >= 0
	}
	if p.hashIP {
		client = netip.AddrPortFrom(client.Addr(), 0)
	}
	return int(p.table[p.hash(client)%tableSize]), true
}

// Share is the fraction of clients that Pick gives to backend.
func (p *Pool) Share(backend int) float64 {
	if backend < 0 || backend >= len(p.shares) {
		return 0
	}
	return p.shares[backend]
}
