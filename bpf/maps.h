/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* The maps. Pinned layouts never change: a new field takes reserved space.
 * Addresses have 16 bytes, IPv4 in its mapped form, unless a type says
 * otherwise. A size of 1 is set by the loader. */
#pragma once

#include "packet.h"

#define MAP(name, kind, key_type, value_type, size, flags) \
	struct {                                           \
		__uint(type, BPF_MAP_TYPE_##kind);         \
		__type(key, key_type);                     \
		__type(value, value_type);                 \
		__uint(max_entries, size);                 \
		__uint(map_flags, flags);                  \
	} name SEC(".maps")

/* For the kinds of map that take no BTF. */
#define PLAIN_MAP(name, kind, size)                \
	struct {                                   \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__uint(key_size, 4);               \
		__uint(value_size, 4);             \
		__uint(max_entries, size);         \
	} name SEC(".maps")

#define ALIGNED(n) __attribute__((aligned(n)))

INLINE void *element(void *array, __u64 index)
{
	pin_register(index); /* all eight bytes go on the stack: see scratch.h */
	return bpf_map_lookup_elem(array, &index);
}

struct counters {
	struct {
		__u64 relay, tunnel, fragment, other;
	} seen;
	struct {
		__u64 hash, index, missed, route, unrouted, cpu;
	} steered;
	struct {
		__u64 packets, bytes;
	} offloaded;
	struct {
		__u64 revoked, guard, no_route, no_neighbor, too_big, egress;
	} returned;
	struct {
		__u64 truncated, malformed, unknown_index, blocked, denied, rate_limited;
	} dropped;
	__u64 reserved[8];
};
MAP(counters, PERCPU_ARRAY, __u32, struct counters, 1, 0);

INLINE void add(__u64 *counter, __u64 n)
{
	pin_register(counter); /* or the compiler merges callers, with a variable offset */
	*counter += n;
}

/* Steering. */

struct endpoint {
	__u8 address[16] ALIGNED(4);
	__u16 port; /* host byte order */
	__u16 reserved;
};
struct listener {
	__u32 first_socket; /* worker w's socket is sockets[first_socket + w] */
	__u32 tunnel;       /* 0 for a relay */
	__u32 filter;       /* in filters, and its list in rules; 0 for none */
	__u32 reserved;
};
MAP(listeners, HASH, struct endpoint, struct listener, 1, 0);
MAP(sockets, REUSEPORT_SOCKARRAY, __u32, __u64, 1, 0);

struct bucket {
	__u32 worker;
	__u32 reserved;
};
MAP(buckets, ARRAY, __u32, struct bucket, 1, 0);

/* The host's addresses and their devices. */
struct local {
	__u8 address[16] ALIGNED(4);
};
MAP(locals, HASH, struct local, __u32, 16384, BPF_F_NO_PREALLOC);

/* A WireGuard receiver index, written and read as one 64-bit word. */
#define INDEX_SLOTS (1 << 21)
struct receiver {
	__u32 index; /* 0 for a free slot */
	__u32 bucket;
};
MAP(indexes, ARRAY, __u32, struct receiver, INDEX_SLOTS, BPF_F_MMAPABLE);

struct prefix {
	__u32 bits;    /* 32, for version, plus the prefix's length */
	__u32 version; /* 4 or 6 */
	__u8 address[16]; /* IPv4 in the first four bytes */
};
/* Inner destination to bucket; each tunnel has its own pair. Single addresses,
 * which most peers have, are hashed: a trie that deep misses the cache at
 * every level. Those that do not fit go to the trie. */
MAP(hosts, HASH, struct prefix, __u32, 1 << 18, BPF_F_NO_PREALLOC);
MAP(prefixes, LPM_TRIE, struct prefix, __u32, 1 << 22, BPF_F_NO_PREALLOC);

MAP(worker_cpus, ARRAY, __u32, __u32, 1, 0);
PLAIN_MAP(cpus, CPUMAP, 1);

/* Filtering. */

/* How many there are of each. */
struct filtering {
	__u32 blocks, filters;
};
MAP(filtering, ARRAY, __u32, struct filtering, 1, 0);

#define BLOCK_LIST 0
struct rule {
	__u32 bits; /* 32, for list and version, plus the prefix's length */
	__u16 list, version;
	__u8 address[16] ALIGNED(4); /* IPv4 in the first four bytes */
};
enum ruling { ALLOWED, DENIED, EXEMPT }; /* spec.Verdict */
MAP(rules, LPM_TRIE, struct rule, enum ruling, 1 << 22, BPF_F_NO_PREALLOC);

/* A source is ahead by interval_ns for each datagram, and is refused while it
 * is ahead by more than tolerance_ns. */
struct filter {
	__u64 interval_ns, tolerance_ns; /* 0 for no limit */
	__be32 mask6[4], mask4;          /* what counts as one source */
	__u32 reserved[3];
};
MAP(filters, ARRAY, __u32, struct filter, 1, 0);

/* The time until which the sources of a cell have spent their allowance. */
#define PACE_CELLS (1 << 18)
MAP(paces, ARRAY, __u32, __u64, PACE_CELLS, 0);

/* Offload. */

/* A flow as it arrives, laid out as in the packet, to its index in paths. */
struct flow4 {
	__u8 source[4], destination[4];
	__be16 source_port, destination_port;
};
struct flow6 {
	__u8 source[16], destination[16];
	__be16 source_port, destination_port;
};
MAP(flows4, HASH, struct flow4, __u32, 1, BPF_F_NO_PREALLOC);
MAP(flows6, HASH, struct flow6, __u32, 1, BPF_F_NO_PREALLOC);

/* One direction of a flow: towards the backend at an even index, and back at
 * the next. Its addresses and ports are those that the packet leaves with. */
struct path {
	__u64 packets, bytes;
	__u64 seen_ns; /* CLOCK_MONOTONIC_COARSE */
	__u32 live;
	__u32 generation;
	__u32 arriving_ports;
	__be16 source_port, destination_port;
	__u16 backend;
	__u16 guard_inverted; /* 1: a datagram must differ from the guard */
	__u32 guard_length;
	__u8 addresses[32]; /* source, destination: 4 bytes each for IPv4 */
	__u64 guard_value[3], guard_mask[3];
};
MAP(paths, ARRAY, __u32, struct path, 1, BPF_F_MMAPABLE);

struct backend {
	__u32 generation;
	__u32 reserved;
};
MAP(backends, ARRAY, __u32, struct backend, 1, BPF_F_MMAPABLE);

struct control {
	__u64 lease_ns; /* nothing is forwarded after this time */
	__u32 ttl, hop_limit;
	__u32 least_mtu; /* of exits */
	__u32 reserved[3];
};
MAP(control, ARRAY, __u32, struct control, 1, BPF_F_MMAPABLE);

/* A copy of the host's routes. bpf_fib_lookup refuses to answer on a host that
 * does not forward, and overlooks a route's MTU unless it is locked. */
struct exit {
	__u32 mtu;
	__u32 reserved;
	__u32 devices[8]; /* a flow takes one of them; 0 for none */
	__be32 gateways[8][4]; /* on each of devices; zero where the prefix is on the link */
};
MAP(exits, LPM_TRIE, struct prefix, struct exit, 16384, BPF_F_NO_PREALLOC);

/* The neighbours in use, which the daemon has the kernel confirm. */
struct next_hop {
	__u32 device;
	__u8 address[16];
};
MAP(next_hops, HASH, struct next_hop, __u32, 4096, 0);

/* The devices that can send an XDP frame, by their index. */
PLAIN_MAP(xdp_devices, DEVMAP_HASH, 256);

/* Explaining and tracing. */

enum outcome {
	FORWARDED,
	BACK_REVOKED, BACK_GUARD, BACK_NO_ROUTE, BACK_NO_NEIGHBOUR, BACK_TOO_BIG, BACK_EGRESS,
	DROP_TRUNCATED, DROP_MALFORMED, DROP_UNKNOWN_INDEX, DROP_BLOCKED, DROP_DENIED, DROP_RATE_LIMITED,
};

/* Sources whose datagrams were dropped lately, by a hash of client and outcome. */
#define VICTIM_BITS 10
struct victim {
	struct endpoint client;
	enum outcome outcome;
	__u64 packets;
	__u64 seen_ns; /* CLOCK_MONOTONIC_COARSE */
};
MAP(victims, PERCPU_ARRAY, __u32, struct victim, 1 << VICTIM_BITS, 0);

/* The clients of the running trace. */
struct tracing {
	__u32 on;
	__u16 port, port_mask;
	__be32 address[4], mask[4];
	__u64 skipped; /* events that found the ring full */
};
MAP(tracing, ARRAY, __u32, struct tracing, 1, 0);

struct event {
	__u64 at_ns;
	struct endpoint client, listen, backend;
	enum outcome outcome;
	__u32 datagrams, bytes;
	__u32 size; /* of the first datagram's payload */
	__u16 captured;
	__u8 hook, down;
	__u8 payload[512];
};
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 19);
	__type(value, struct event);
} events SEC(".maps");

/* Not pinned. */

/* Each device has its own. XDP sees frames for other hosts too. */
MAP(device_mac, ARRAY, __u32, __u16[3], 1, 0);

PLAIN_MAP(tc_program, PROG_ARRAY, 1);

/* Writing to a map of maps returns after an RCU grace period. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(key_size, 4);
	__uint(max_entries, 1);
	__array(
		values, struct {
			__uint(type, BPF_MAP_TYPE_ARRAY);
			__uint(key_size, 4);
			__uint(value_size, 4);
			__uint(max_entries, 1);
		});
} grace SEC(".maps");
