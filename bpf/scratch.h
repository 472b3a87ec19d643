/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* What would be local variables. Without CAP_PERFMON, Linux 6.1 refuses most
 * writes to the stack of less than eight bytes, so everything whose address is
 * taken lives here. Each program has its own map, and runs with softirqs off. */
#pragma once

#include "maps.h"

#define CHUNK 128

/* How far parsing has come. */
struct datagram {
	struct tuple tuple;
	struct endpoint to;
	__u32 offset; /* of the next header */
	__u32 end;    /* of the IP packet, by its own header */
};

struct scratch {
	/* Forwarding. */
	__u16 align;
	struct ether ether;
	union {
		struct udp4 udp4;
		struct udp6 udp6;
		struct extension extension;
	};
	struct bpf_fib_lookup fib;
	__u64 guarded[3];
	struct prefix prefix;
	struct next_hop next_hop;
	struct bpf_redir_neigh neighbour;

	/* Classifying and steering. */
	struct datagram datagram ALIGNED(8);
	struct endpoint bound;
	struct udp udp;
	struct wireguard wireguard;
	struct rule rule;

	struct event event;

	__be32 chunk[CHUNK / 4] ALIGNED(8);
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, sizeof(struct scratch));
	__uint(max_entries, 1);
} scratch SEC(".maps");
