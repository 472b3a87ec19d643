/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Tells `weir explain` and `weir trace` what happens where no worker sees it.
 * An event is put together in scratch. */
#pragma once

#include "scratch.h"

#define VICTIM_TENURE_NS 10000000000

/* Returns the running trace, or NULL. */
INLINE struct tracing *running_trace(void)
{
	struct tracing *t = element(&tracing, 0);

	return t && __builtin_expect(t->on, 0) ? t : NULL;
}

INLINE bool follows(const struct tracing *t, const struct endpoint *client)
{
	const __be32 *a = (const void *)client->address;

	return !(((a[0] & t->mask[0]) ^ t->address[0]) | ((a[1] & t->mask[1]) ^ t->address[1]) |
		 ((a[2] & t->mask[2]) ^ t->address[2]) | ((a[3] & t->mask[3]) ^ t->address[3]) |
		 ((client->port & t->port_mask) ^ t->port));
}

INLINE void set_endpoint(struct endpoint *e, const __be32 *address, __be16 port, bool v6)
{
	widen(e->address, address, v6);
	e->port = bpf_ntohs(port);
}

/* Copies the start of the event's first datagram, whose payload is at offset. */
INLINE void capture(enum hook hook, void *ctx, struct event *e, __u32 offset)
{
	__u64 last = (__u64)e->size - 1;

	e->hook = hook;
	e->captured = 0;
	if (!e->size)
		return;
	pin_register(last);
	if (last >= sizeof(e->payload))
		last = sizeof(e->payload) - 1;
	if (load(hook, ctx, offset, e->payload, last + 1))
		e->captured = last + 1;
}

/* The daemon polls the ring. */
INLINE void emit(struct event *e, enum outcome outcome)
{
	e->outcome = outcome;
	e->at_ns = bpf_ktime_get_ns();
	if (!bpf_ringbuf_output(&events, e, sizeof(*e), BPF_RB_NO_WAKEUP))
		return;
	struct tracing *t = element(&tracing, 0);
	if (t)
		__sync_fetch_and_add(&t->skipped, 1);
}

/* Counts a drop of the datagram in s, and prepares witness_drop. */
INLINE void condemn(struct scratch *s, const __be32 *source, __u64 *counter, enum outcome why, __u32 datagrams)
{
	add(counter, datagrams);
	set_endpoint(&s->event.client, source, s->udp.ports.src, s->datagram.tuple.v6);
	s->event.outcome = why;
	s->event.datagrams = datagrams;
}

/* A source with several recent drops keeps its cell against a flood of others. */
INLINE void note_victim(const struct event *e)
{
	const __u32 *a = (const void *)e->client.address;
	__u32 hash = (a[0] + a[1] * 3 + a[2] * 5 + a[3] * 7) ^ e->outcome;

	hash = ((hash ^ hash >> 16) * 0x9e3779b1 + e->client.port) * 0x9e3779b1;
	struct victim *v = element(&victims, hash >> (32 - VICTIM_BITS));
	if (!v)
		return;
	const __u32 *b = (const void *)v->client.address;
	__u64 now = bpf_ktime_get_coarse_ns();
	if ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (e->client.port ^ v->client.port) |
	    (e->outcome ^ v->outcome)) {
		if (v->packets > 1 && now - v->seen_ns < VICTIM_TENURE_NS)
			return;
		v->client = e->client;
		v->outcome = e->outcome;
		v->packets = 0;
	}
	v->packets += e->datagrams;
	v->seen_ns = now;
}

INLINE void witness_drop(enum hook hook, void *ctx, struct scratch *s)
{
	struct event *e = &s->event;

	note_victim(e);
	struct tracing *t = running_trace();
	if (!t || !follows(t, &e->client))
		return;
	__u32 length = bpf_ntohs(s->udp.length);
	e->listen = s->datagram.to;
	e->backend = (struct endpoint){};
	e->down = false;
	e->bytes = length < sizeof(s->udp) ? 0 : length - sizeof(s->udp);
	e->size = e->datagrams > 1 ? segment_size(hook, ctx) : e->bytes;
	capture(hook, ctx, e, s->datagram.offset + sizeof(s->udp));
	emit(e, e->outcome);
}
