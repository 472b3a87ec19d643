package config

import (
	"fmt"
	"net/netip"

	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
	"weir/internal/spec"
)

// Source is what a Config was made from, but for the flags and the wg-quick
// files. An upgrade passes it on, since the disk and the host may have changed.
type Source struct {
	Files      map[string][]byte `json:"files"` // by path
	CPUs       []int             `json:"cpus"`
	UsableCPUs []int             `json:"usable_cpus"`
	Quota      int               `json:"cpu_quota"`
	Memory     int64             `json:"memory_limit"`
	Ports      [2]uint16         `json:"ports"`
	Addresses  []netip.Addr      `json:"addresses"`
}

// shelf holds the files that one Load reads.
type shelf struct {
	files  map[string][]byte
	sealed bool // the disk is not consulted
}

func (h *Host) source() *Source {
	if h.shelf == nil {
		return nil
	}
	return &Source{
		Files: h.shelf.files, CPUs: h.CPUs, UsableCPUs: h.UsableCPUs, Quota: h.Quota, Memory: h.Memory,
		Ports: [2]uint16{h.Ports.First, h.Ports.Last}, Addresses: h.Addresses,
	}
}

// Restore gives h the facts that s was loaded with.
func (s *Source) Restore(h *Host) {
	h.CPUs, h.UsableCPUs, h.Quota, h.Memory, h.Addresses = s.CPUs, s.UsableCPUs, s.Quota, s.Memory, s.Addresses
	h.Ports = spec.PortRange{First: s.Ports[0], Last: s.Ports[1]}
}

// Load repeats the Load that s came from. The tunnels' files are left empty:
// running tunnels are passed on as they are.
func (s *Source) Load(path string, flags Flags, host Host) (*Config, error) {
	host.shelf = &shelf{files: s.Files, sealed: true}
	return Load(path, flags, host)
}

func (h *Host) readFile(path string, limit int) ([]byte, error) {
	if h.shelf == nil {
		return text.ReadFile(path, limit)
	}
	if raw, known := h.shelf.files[path]; known {
		return raw, nil
	} else if h.shelf.sealed {
		return nil, fmt.Errorf("%s is not part of the running configuration", path)
	}
	raw, err := text.ReadFile(path, limit)
	if err == nil {
		h.shelf.files[path] = raw
	}
	return raw, err
}

func (h *Host) readTunnel(path string) (*wgconf.File, error) {
	if h.shelf != nil && h.shelf.sealed {
		return &wgconf.File{Path: path}, nil
	}
	return wgconf.Load(path)
}
