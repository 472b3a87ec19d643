// Package bpf holds weir's BPF programs, compiled, and the layouts of their
// maps. docs/bpf.md describes them. The C sources are under the MIT licence or
// GPL-2.0, at the user's choice.
package bpf

import "github.com/cilium/ebpf"

// Version 3 of the instruction set spills 32-bit registers: see scratch.h.
//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target bpfel -go-package bpf -type outcome weir weir.c -- -mcpu=v2 -Wall -Werror -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu

// Spec returns a fresh copy of the programs and maps, not yet loaded.
func Spec() (*ebpf.CollectionSpec, error) { return loadWeir() }

type (
	// Backend is a value of backends.
	Backend = weirBackend
	// Bucket is a value of buckets.
	Bucket = weirBucket
	// Control is the value of control.
	Control = weirControl
	// Counters is one CPU's value of counters.
	Counters = weirCounters
	// Endpoint is a key of listeners.
	Endpoint = weirEndpoint
	// Exit is a value of exits.
	Exit = weirExit
	// Filter is a value of filters.
	Filter = weirFilter
	// Filtering is the value of filtering.
	Filtering = weirFiltering
	// Listener is a value of listeners.
	Listener = weirListener
	// NextHop is a key of next_hops.
	NextHop = weirNextHop
	// Path is a value of paths.
	Path = weirPath
	// Prefix is a key of hosts, prefixes and exits.
	Prefix = weirPrefix
	// Rule is a key of rules.
	Rule = weirRule
)
