/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Internet checksums, RFC 1071 and RFC 1624. */
#pragma once

#include "scratch.h"

INLINE __u16 fold(__u64 sum)
{
	sum = (sum >> 32) + (__u32)sum;
	sum = (sum >> 16) + (sum & 0xffff);
	sum = (sum >> 16) + (sum & 0xffff);
	return (sum >> 16) + sum;
}

INLINE __u16 sum_addresses(const __be32 *a, bool v6)
{
	__u64 sum = (__u64)a[0] + a[1];

	if (v6)
		sum += (__u64)a[2] + a[3] + a[4] + a[5] + a[6] + a[7];
	pin_register(sum); /* or the compiler saves each word and adds them later */
	return fold(sum);
}

/* What replacing words that sum to old by words that sum to new adds. */
INLINE __u32 change(__u16 old, __u16 new)
{
	return (__u16)~old + new;
}

INLINE __u16 adjust(__u16 check, __u32 change)
{
	return ~fold((__u16)~check + change);
}

/* In UDP, zero means that there is no checksum. */
INLINE __u16 nonzero(__u16 check)
{
	return check ?: 0xffff;
}

/* A sender on a virtual device leaves only the sum of the pseudo-header, for
 * hardware to finish. XDP loses the note that says so. A finished checksum
 * that happens to look like this comes out of finish_checksum the same. */
INLINE bool looks_unfinished(const struct udp *udp, __u16 addresses)
{
	return udp->check == fold(addresses + bpf_htons(PROTO_UDP) + udp->length);
}

struct summing {
	struct xdp_md *ctx;
	__be32 *chunk;
	__u64 offset, size, sum;
};

static long sum_chunk(__u32 i, struct summing *s)
{
	__be32 *chunk = s->chunk;
	__u64 done = (__u64)i * CHUNK, size = s->size - done;

	pin_register(size);
	size = size > CHUNK ? CHUNK - 1 : size - 1;
	pin_register(size);
	if (size < CHUNK - 1)
		__builtin_memset(chunk, 0, CHUNK);
	if (!load(XDP, s->ctx, s->offset + done, chunk, (size & (CHUNK - 1)) + 1))
		return 1;
	s->sum += (__u32)bpf_csum_diff(NULL, 0, chunk, CHUNK, 0);
	return 0;
}

/* The checksum of a datagram of size bytes whose own looks unfinished. */
INLINE __u16 finish_checksum(struct xdp_md *ctx, struct scratch *scratch, __u32 offset, __u32 size)
{
	struct summing s = {.ctx = ctx, .chunk = scratch->chunk, .offset = offset, .size = size};

	bpf_loop((size + CHUNK - 1) / CHUNK, sum_chunk, &s, 0);
	return nonzero(~fold(s.sum));
}
