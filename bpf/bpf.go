// Package bpf holds weir's BPF programs, compiled, and the layouts of their
// maps. docs/bpf.md describes them. The C sources are under the MIT licence or
// GPL-2.0, at the user's choice.
package bpf

import "github.com/cilium/ebpf"

// Version 3 of the instruction set spills 32-bit registers over parts of
// pointers, which the verifier refuses without CAP_PERFMON.
//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target bpfel -go-package bpf weir weir.c -- -mcpu=v2 -Wall -Werror -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu

// Spec returns a fresh copy of the programs and maps, not yet loaded.
func Spec() (*ebpf.CollectionSpec, error) { return loadWeir() }

// The keys and values of the maps, as maps.h defines them.
type (
	Backend  = weirBackend  // a value of backends
	Bucket   = weirBucket   // a value of buckets
	Control  = weirControl  // the value of control
	Counters = weirCounters // one CPU's value of counters
	Endpoint = weirEndpoint // a key of listeners
	Exit     = weirExit     // a value of exits
	Listener = weirListener // a value of listeners
	NextHop  = weirNextHop  // a key of next_hops
	Path     = weirPath     // a value of paths
	Prefix   = weirPrefix   // a key of hosts, prefixes and exits
)
