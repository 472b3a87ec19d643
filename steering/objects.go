package steering

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/rlimit"
	"golang.org/x/sys/unix"

	"weir/bpf"
	"weir/internal/spec"
)

// The maps that programs share, all pinned under these names.
var (
	steeringMaps = []string{"counters", "listeners", "sockets", "buckets", "locals", "indexes", "worker_cpus", "cpus"}
	filterMaps   = []string{"filtering", "rules", "filters", "paces"}
	offloadMaps  = []string{"flows4", "flows6", "paths", "backends", "control", "exits", "next_hops", "xdp_devices"}
	witnessMaps  = []string{"victims", "tracing", "events"}
	// A tunnel's own maps are pinned with its number: hosts_1.
	tunnelMaps = []string{"hosts", "prefixes"}
)

// objects is the shared maps, and the source of the programs that use them.
type objects struct {
	spec     *ebpf.CollectionSpec
	maps     map[string]*ebpf.Map
	grace    *ebpf.Map
	nothing  *ebpf.Map // what is written to grace
	mappings [][]byte
	pinDir   string
}

func newObjects(c *Config) (_ *objects, err error) {
	// Kernels that weir supports charge maps to the cgroup, not to this limit.
	_ = rlimit.RemoveMemlock()
	s, err := bpf.Spec()
	if err != nil {
		return nil, err
	}
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return nil, fmt.Errorf("count CPUs: %w", err)
	}
	sizes := map[string]int{
		"listeners": spec.MaxListeners, "sockets": spec.MaxListeners * c.Workers,
		"buckets": c.Buckets, "worker_cpus": c.Workers, "cpus": cpus, "next_hops": 1, "filters": maxLists,
	}
	if c.Offload != spec.OffloadOff {
		paths := 2 * c.OffloadFlows
		maps.Copy(sizes, map[string]int{"flows4": paths, "flows6": paths, "paths": paths, "backends": spec.BackendSlots})
		delete(sizes, "next_hops")
	}
	for name, size := range sizes {
		s.Maps[name].MaxEntries = uint32(size)
	}
	if err := errors.Join(
		s.Variables["hash_key"].Set([2]uint64(c.Key)),
		s.Variables["bucket_mask"].Set(uint32(c.Buckets-1)),
	); err != nil {
		return nil, err
	}

	o := &objects{spec: s, maps: map[string]*ebpf.Map{}}
	defer func() {
		if err != nil {
			_ = o.close()
		}
	}()
	for _, name := range slices.Concat(steeringMaps, filterMaps, offloadMaps, witnessMaps) {
		if o.maps[name], err = newMap(s.Maps[name]); err != nil {
			return nil, err
		}
	}
	if o.grace, err = newMap(s.Maps["grace"]); err != nil {
		return nil, err
	}
	if o.nothing, err = newMap(s.Maps["grace"].InnerMap); err != nil {
		return nil, err
	}
	return o, nil
}

func newMap(s *ebpf.MapSpec) (*ebpf.Map, error) {
	m, err := ebpf.NewMap(s)
	if err != nil {
		return nil, explain("create BPF map "+s.Name, err)
	}
	return m, nil
}

// explain shortens the errors that mean that we may not use eBPF.
func explain(tried string, err error) error {
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%w: eBPF needs CAP_BPF and CAP_NET_ADMIN, outside any user namespace", unix.EPERM)
	case errors.Is(err, unix.ENOSYS):
		return fmt.Errorf("%w: this kernel has no eBPF", unix.ENOSYS)
	}
	return fmt.Errorf("%s: %w", tried, err)
}

// program loads a program with the named switches on. It uses the shared maps
// and those in own.
func (o *objects) program(name string, on []string, own map[string]*ebpf.Map) (*ebpf.Program, error) {
	s := o.spec.Copy()
	for _, name := range on {
		if err := s.Variables[name].Set(true); err != nil {
			return nil, err
		}
	}
	s.Programs = map[string]*ebpf.ProgramSpec{name: s.Programs[name]}
	used := map[string]*ebpf.Map{}
	maps.Copy(used, o.maps)
	maps.Copy(used, own)
	maps.DeleteFunc(s.Maps, func(name string, _ *ebpf.MapSpec) bool {
		return used[name] == nil && name != ".rodata" && name != "scratch"
	})
	maps.DeleteFunc(s.Variables, func(_ string, v *ebpf.VariableSpec) bool { return v.SectionName != ".rodata" })
	c, err := ebpf.NewCollectionWithOptions(s, ebpf.CollectionOptions{MapReplacements: used})
	if err != nil {
		return nil, explain("load BPF program "+name, err)
	}
	defer c.Close()
	return c.DetachProgram(name), nil
}

// awaitPrograms returns once every program that was running has finished.
func (o *objects) awaitPrograms() error { return o.grace.Put(uint32(0), o.nothing) }

// view maps an array of Ts into our memory, until close. Older kernels make
// all of it resident at once.
func view[T any](o *objects, name string) ([]T, error) {
	m := o.maps[name]
	b, err := unix.Mmap(m.FD(), 0, int(m.MaxEntries())*int(m.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s into memory: %w", name, err)
	}
	o.mappings = append(o.mappings, b)
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), m.MaxEntries()), nil
}

// pinAll pins the shared maps in dir, or none of them.
func (o *objects) pinAll(dir string) error {
	if dir == "" {
		return nil
	}
	// Judge the nearest directory that exists, so as to create none elsewhere.
	var fs unix.Statfs_t
	at, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	for unix.Statfs(at, &fs) != nil && at != "/" {
		at = filepath.Dir(at)
	}
	if uint32(fs.Type) != unix.BPF_FS_MAGIC {
		return fmt.Errorf("%s is not on a bpffs (mount -t bpf bpf /sys/fs/bpf)", dir)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	o.pinDir = dir
	err = o.removePins()
	for name, m := range o.maps {
		if err == nil {
			err = o.pin(name, m)
		}
	}
	if err != nil {
		_ = o.unpinAll()
	}
	return err
}

func (o *objects) pin(name string, m *ebpf.Map) error {
	if o.pinDir == "" {
		return nil
	}
	if err := m.Pin(filepath.Join(o.pinDir, name)); err != nil {
		return fmt.Errorf("pin %s in %s: %w", name, o.pinDir, err)
	}
	return nil
}

// removePins removes what bears one of our names, whoever pinned it.
func (o *objects) removePins() error {
	entries, err := os.ReadDir(o.pinDir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, e := range entries {
		stem, _, numbered := strings.Cut(e.Name(), "_")
		if o.maps[e.Name()] != nil || numbered && slices.Contains(tunnelMaps, stem) {
			err = errors.Join(err, os.Remove(filepath.Join(o.pinDir, e.Name())))
		}
	}
	return err
}

func (o *objects) unpinAll() error {
	if o.pinDir == "" {
		return nil
	}
	err := o.removePins()
	// These fail, as they should, on a directory that holds anything else.
	_ = unix.Rmdir(o.pinDir)
	if parent := filepath.Dir(o.pinDir); filepath.Base(parent) == "weir" {
		_ = unix.Rmdir(parent)
	}
	o.pinDir = ""
	return err
}

func (o *objects) close() error {
	errs := []error{o.unpinAll(), o.grace.Close(), o.nothing.Close()}
	for _, m := range o.maps {
		errs = append(errs, m.Close())
	}
	for _, b := range o.mappings {
		errs = append(errs, unix.Munmap(b))
	}
	return errors.Join(errs...)
}
