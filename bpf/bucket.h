/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* From a packet to its bucket. */
#pragma once

#include "maps.h"

volatile const __u64 hash_key[2];
volatile const __u32 bucket_mask;

INLINE __u64 rotate(__u64 x, int bits)
{
	return x << bits | x >> (64 - bits);
}

INLINE void sip_round(__u64 v[4])
{
	v[0] += v[1];
	v[2] += v[3];
	v[1] = rotate(v[1], 13) ^ v[0];
	v[3] = rotate(v[3], 16) ^ v[2];
	v[0] = rotate(v[0], 32) + v[3];
	v[2] += v[1];
	v[1] = rotate(v[1], 17) ^ v[2];
	v[3] = rotate(v[3], 21) ^ v[0];
	v[2] = rotate(v[2], 32);
}

INLINE void sip_absorb(__u64 v[4], __u32 low, __u32 high)
{
	__u64 word = (__u64)high << 32 | low;

	v[3] ^= word;
	sip_round(v);
	sip_round(v);
	v[0] ^= word;
}

/* SipHash-2-4 of the tuple, as inet.Key.Hash computes it. */
INLINE __u64 hash_tuple(const struct tuple *t)
{
	__u64 k0 = hash_key[0], k1 = hash_key[1];
	__u64 v[4] = {k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d,
		      k0 ^ 0x6c7967656e657261, k1 ^ 0x7465646279746573};
	__u32 size = 12;

	sip_absorb(v, t->addrs[0], t->addrs[1]);
	if (t->v6) {
		sip_absorb(v, t->addrs[2], t->addrs[3]);
		sip_absorb(v, t->addrs[4], t->addrs[5]);
		sip_absorb(v, t->addrs[6], t->addrs[7]);
		size = 36;
	}
	sip_absorb(v, t->ports.both, size << 24);
	v[2] ^= 0xff;
#pragma unroll
	for (int i = 0; i < 4; i++)
		sip_round(v);
	return v[0] ^ v[1] ^ v[2] ^ v[3];
}

INLINE __u32 bucket_by_hash(const struct tuple *t)
{
	return hash_tuple(t) & bucket_mask;
}

#define NO_BUCKET 0xffffffff

/* The bucket of the peer that a WireGuard message names, or NO_BUCKET. */
INLINE __u32 bucket_by_index(const struct wireguard *m)
{
	__u32 first = m->index[0], second = m->index[1];
	__u32 index = m->type == WG_RESPONSE ? second : first;

	if (m->type < WG_RESPONSE || m->type > WG_DATA || !index)
		return NO_BUCKET;
	volatile __u64 *slot = element(&indexes, index % INDEX_SLOTS);
	if (!slot)
		return NO_BUCKET;
	__u64 receiver = *slot;
	return (__u32)receiver == index ? receiver >> 32 : NO_BUCKET;
}
