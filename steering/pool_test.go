package steering

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"weir/internal/spec"
)

func nthAddr(first byte, n int, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{first, byte(n >> 16), byte(n >> 8), byte(n)}), port)
}

func serviceOf(backends int) spec.Service {
	s := spec.Service{Seed: "test"}
	for i := range backends {
		s.Backends = append(s.Backends, spec.Backend{Address: nthAddr(10, i, 53), Weight: 1})
	}
	return s
}

// choices returns the backend of each of 50,000 clients.
func choices(s spec.Service) []netip.AddrPort {
	p, chosen := NewPool(s), make([]netip.AddrPort, 50_000)
	for i := range chosen {
		b, _ := p.Pick(nthAddr(100, i, 4000))
		chosen[i] = s.Backends[b].Address
	}
	return chosen
}

func TestRemovingABackendSparesTheOthersClients(t *testing.T) {
	before := choices(serviceOf(10))
	for gone := range 10 {
		s := serviceOf(10)
		address := s.Backends[gone].Address
		s.Backends = slices.Delete(s.Backends, gone, gone+1)
		others, moved := 0, 0
		for i, now := range choices(s) {
			if before[i] != address {
				others++
				if now != before[i] {
					moved++
				}
			}
		}
		if moved*100 > others {
			t.Errorf("without backend %d, %d of %d other clients moved", gone, moved, others)
		}
	}
}

func TestChoiceDependsOnSeedButNotOnOrder(t *testing.T) {
	s := serviceOf(20)
	s.Backends[3].Weight = 5
	want := choices(s)
	slices.Reverse(s.Backends)
	if !slices.Equal(choices(s), want) {
		t.Error("the order of the backends changed the choices")
	}
	if s.Seed = "other"; slices.Equal(choices(s), want) {
		t.Error("the seed changed nothing")
	}
}

func TestSharesFollowWeights(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, c := range []struct{ backends, heaviest int }{{2, 1}, {3, 1000}, {200, 1}, {200, 10}, {spec.MaxBackends, 1}} {
		s, total := serviceOf(c.backends), 0
		for i := range s.Backends {
			s.Backends[i].Weight = 1 + random.IntN(c.heaviest)
			total += s.Backends[i].Weight
		}
		p, slots := NewPool(s), make([]float64, c.backends)
		for _, b := range p.table {
			slots[b]++
		}
		for i, b := range s.Backends {
			want := float64(b.Weight) / float64(total)
			if got := p.Share(i); got != slots[i]/tableSize || math.Abs(got-want) > 0.02*want {
				t.Fatalf("%+v: backend %d has share %v and %v slots, want a share of %v", c, i, got, slots[i], want)
			}
		}
	}
}

func TestWeightZeroTakesNoFlows(t *testing.T) {
	s := serviceOf(3)
	for i := range 2 {
		s.Backends[i].Weight = 0
		if chosen := choices(s); slices.Contains(chosen, s.Backends[0].Address) || slices.Contains(chosen, s.Backends[i].Address) {
			t.Errorf("with %d backends of weight 0, one was chosen", i+1)
		}
	}
	s.Backends[2].Weight = 0
	if b, ok := NewPool(s).Pick(nthAddr(100, 1, 1)); ok {
		t.Errorf("a pool with no weight chose backend %d", b)
	}
}

func TestHashIPIgnoresThePort(t *testing.T) {
	for _, hashIP := range []bool{false, true} {
		s := serviceOf(10)
		s.HashIP = hashIP
		p, chosen := NewPool(s), map[int]bool{}
		for port := range uint16(200) {
			b, _ := p.Pick(nthAddr(100, 1, port))
			chosen[b] = true
		}
		if (len(chosen) == 1) != hashIP {
			t.Errorf("HashIP %v: one address reached %d backends", hashIP, len(chosen))
		}
	}
}
