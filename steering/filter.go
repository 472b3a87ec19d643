package steering

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"weir/bpf"
	"weir/internal/inet"
	"weir/internal/spec"
)

// The rules map holds numbered lists: the blocks, and one for each filter. A
// filter that changes is written under a new number, and its listeners are then
// switched over, so no packet meets half of it.
const (
	blockList = 0
	maxLists  = 1 + 2*spec.MaxListeners
)

type rules map[netip.Prefix]spec.Verdict

// firewall is what the filtering maps hold.
type firewall struct {
	blocks   rules
	services map[string]*serviceFilter
	lists    map[netip.AddrPort]uint16 // of the listeners that have a filter
}

type serviceFilter struct {
	want  spec.Filter
	list  uint16
	rules rules
}

func ruleKey(list uint16, p netip.Prefix) *bpf.Rule {
	key := prefixKey(p)
	return &bpf.Rule{Bits: key.Bits, List: list, Version: uint16(key.Version), Address: key.Address}
}

// addRules writes those of want that are not in had, all or none.
func (k *Kernel) addRules(list uint16, want, had rules) error {
	for p, verdict := range want {
		if _, there := had[p]; there {
			continue
		}
		if err := k.objects.maps["rules"].Put(ruleKey(list, p), uint32(verdict)); err != nil {
			k.removeRules(list, want, had)
			return fmt.Errorf("write the rule for %s: %w", p, err)
		}
	}
	return nil
}

func (k *Kernel) removeRules(list uint16, had, kept rules) {
	for p := range had {
		if _, stays := kept[p]; !stays {
			_ = k.objects.maps["rules"].Delete(ruleKey(list, p)) // fails only if it is not there
		}
	}
}

// switchFiltering spares every packet the filters while there are none.
func (k *Kernel) switchFiltering() error {
	f := &k.firewall
	return k.objects.maps["filtering"].Put(uint32(0), &bpf.Filtering{Blocks: uint32(len(f.blocks)), Filters: uint32(len(f.services))})
}

// SetBlocks makes XDP and TC drop what comes to any listener from sources.
func (k *Kernel) SetBlocks(sources []netip.Prefix) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	want := make(rules, len(sources))
	for _, p := range sources {
		want[p.Masked()] = spec.Denied
	}
	if err := k.addRules(blockList, want, k.firewall.blocks); err != nil {
		return err
	}
	k.removeRules(blockList, k.firewall.blocks, want)
	k.firewall.blocks = want
	return k.switchFiltering()
}

// SetFilters makes XDP and TC enforce the services' prefixes and packet rates,
// on listeners that have been added. If the rules do not fit, nothing changes.
func (k *Kernel) SetFilters(services []spec.Service) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	old, next := k.firewall.services, map[string]*serviceFilter{}
	lists, free := map[netip.AddrPort]uint16{}, k.firewall.freeLists()
	for _, s := range services {
		f := old[s.Name]
		if len(s.Filter.Allow)+len(s.Filter.Deny)+s.Filter.Limit.Packets == 0 {
			continue
		}
		if f == nil || !f.want.Equal(&s.Filter) {
			f, free = &serviceFilter{want: s.Filter, list: free[0], rules: s.Filter.Rules()}, free[1:]
			if err := k.writeFilter(f); err != nil {
				k.removeFilters(next, old)
				return fmt.Errorf("filter service %s: %w", s.Name, err)
			}
		}
		next[s.Name] = f
		for _, addr := range s.Listen {
			lists[addr] = f.list
		}
	}
	if maps.Equal(old, next) && maps.Equal(lists, k.firewall.lists) {
		return nil
	}
	err := k.switchListeners(lists)
	k.firewall.services, k.firewall.lists = next, lists
	// Once no packet can still be reading the old rules.
	err = errors.Join(err, k.switchFiltering(), k.objects.awaitPrograms())
	k.removeFilters(old, next)
	return err
}

func (f *firewall) freeLists() (free []uint16) {
	var used [maxLists]bool
	for _, s := range f.services {
		used[s.list] = true
	}
	for list := uint16(blockList + 1); list < maxLists; list++ {
		if !used[list] {
			free = append(free, list)
		}
	}
	return free
}

func (k *Kernel) writeFilter(f *serviceFilter) error {
	limit := f.want.Limit
	pace, mask4, mask6 := limit.Pace(limit.Packets), inet.Mask(limit.Bits4, true), inet.Mask(limit.Bits6, false)
	value := bpf.Filter{IntervalNs: uint64(pace.Interval), ToleranceNs: uint64(pace.Tolerance), Mask4: binary.NativeEndian.Uint32(mask4[12:])}
	for i := range value.Mask6 {
		value.Mask6[i] = binary.NativeEndian.Uint32(mask6[4*i:])
	}
	if err := k.objects.maps["filters"].Put(uint32(f.list), &value); err != nil {
		return err
	}
	return k.addRules(f.list, f.rules, nil)
}

func (k *Kernel) removeFilters(had, kept map[string]*serviceFilter) {
	for name, f := range had {
		if kept[name] != f {
			k.removeRules(f.list, f.rules, nil)
		}
	}
}

func (k *Kernel) switchListeners(lists map[netip.AddrPort]uint16) (err error) {
	for addr, block := range k.listeners {
		if list := lists[addr]; list != k.firewall.lists[addr] {
			value := bpf.Listener{FirstSocket: uint32(block * k.config.Workers), Filter: uint32(list)}
			err = errors.Join(err, k.objects.maps["listeners"].Put(endpoint(addr), &value))
		}
	}
	return err
}
