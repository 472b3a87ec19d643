/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Drops a listener's datagrams by their source: blocked, denied or too fast. It
 * comes before forwarding, so it holds for offloaded flows too. */
#pragma once

#include "classify.h"

INLINE enum ruling find_rule(struct scratch *s, __u32 list)
{
	s->rule.list = list;
	enum ruling *found = bpf_map_lookup_elem(&rules, &s->rule);
	return found ? *found : ALLOWED;
}

/* As the workers' limiter: a source has two cells, and is judged by the better.
 * A train passes if its first datagram is due. The tuple is used up. */
INLINE bool within_rate(struct tuple *t, const struct filter *f, __u32 id, __u32 datagrams)
{
	if (t->v6) {
#pragma unroll
		for (int i = 0; i < 4; i++) {
			t->addrs[i] &= f->mask6[i];
			t->addrs[4 + i] = 0;
		}
	} else {
		t->addrs[0] &= f->mask4;
		t->addrs[1] = 0;
	}
	t->ports.both = id;
	__u64 hash = hash_tuple(t);
	__u64 *a = element(&paces, hash % PACE_CELLS), *b = element(&paces, (hash >> 32) % PACE_CELLS);
	if (!a || !b)
		return true;

	__u64 now = bpf_ktime_get_ns(), first = *a, second = *b, spent = first < second ? first : second;
	if (spent < now)
		spent = now;
	if (spent - now > f->tolerance_ns)
		return false;
	spent += datagrams * f->interval_ns;
	if (first < spent)
		*a = spent;
	if (second < spent)
		*b = spent;
	return true;
}

INLINE bool refuse(struct scratch *s, __u64 *counter, enum outcome why, __u32 datagrams)
{
	condemn(s, (const void *)s->rule.address, counter, why, datagrams);
	return true;
}

INLINE bool refused(enum hook hook, void *ctx, struct scratch *s, struct counters *count)
{
	struct filtering *in_use = element(&filtering, 0);
	if (!in_use || !(in_use->blocks | in_use->filters) || parse(hook, ctx, s) != SHAPE_UDP)
		return false;
	struct listener *listener = addressee(hook, ctx, s);
	if (!listener)
		return false;

	struct tuple *t = &s->datagram.tuple;
	__u32 size = bpf_ntohs(s->udp.length) - sizeof(s->udp), segment = segment_size(hook, ctx);
	__u32 datagrams = segment && segment < size && size <= 0xffff ? (size + segment - 1) / segment : 1;
	s->rule.bits = t->v6 ? 32 + 128 : 32 + 32;
	s->rule.version = t->v6 ? 6 : 4;
	__builtin_memcpy(s->rule.address, t->addrs, sizeof(s->rule.address));
	if (in_use->blocks && find_rule(s, BLOCK_LIST) == DENIED)
		return refuse(s, &count->dropped.blocked, DROP_BLOCKED, datagrams);

	__u32 id = listener->filter;
	struct filter *f = element(&filters, id);
	if (!id || !f)
		return false;
	enum ruling ruling = find_rule(s, id);
	if (ruling == DENIED)
		return refuse(s, &count->dropped.denied, DROP_DENIED, datagrams);
	if (ruling == ALLOWED && f->interval_ns && !within_rate(t, f, id, datagrams))
		return refuse(s, &count->dropped.rate_limited, DROP_RATE_LIMITED, datagrams);
	return false;
}
