/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Counts frames by what they are, and drops those that are addressed to a
 * listener and cannot be valid. */
#pragma once

#include "bucket.h"
#include "checksum.h"
#include "witness.h"

/* Generic XDP sees a train whole, and cannot tell it from one datagram. */
volatile const bool generic_xdp;
/* Send a listener's packets up the stack on their owner's CPU. */
volatile const bool steer_cpus;

#define MAX_VLAN_TAGS 2
#define MAX_EXTENSION_HEADERS 6

enum shape { SHAPE_OTHER, SHAPE_FRAGMENT, SHAPE_UDP };
enum verdict { PASS, DROP, REDIRECT };

INLINE enum shape parse_ipv4(enum hook hook, void *ctx, struct scratch *s)
{
	struct datagram *d = &s->datagram;
	struct ipv4 *ip = &s->udp4.ip;

	if (!load(hook, ctx, d->offset, ip, sizeof(*ip)) || ip->protocol != PROTO_UDP ||
	    ip->version_length < 0x45 || ip->version_length > 0x4f)
		return SHAPE_OTHER;
	d->tuple.addrs[0] = ip->addrs[0];
	d->tuple.addrs[1] = ip->addrs[1];
	widen(d->to.address, &ip->addrs[1], false);
	d->end = d->offset + bpf_ntohs(ip->length);
	d->offset += (ip->version_length & 0xf) * 4;
	return ip->fragment & IPV4_FRAGMENT ? SHAPE_FRAGMENT : SHAPE_UDP;
}

INLINE enum shape parse_ipv6(enum hook hook, void *ctx, struct scratch *s)
{
	struct datagram *d = &s->datagram;
	struct ipv6 *ip = &s->udp6.ip;

	if (!load(hook, ctx, d->offset, ip, sizeof(*ip)) || (ip->flow & 0xf0) != 0x60)
		return SHAPE_OTHER;
	/* A mapped address on the wire must not pass for an IPv4 listener's. */
	if (!(ip->addrs[4] | ip->addrs[5]) && ip->addrs[6] == bpf_htonl(0xffff))
		return SHAPE_OTHER;
	d->tuple.v6 = true;
	__builtin_memcpy(d->tuple.addrs, ip->addrs, sizeof(ip->addrs));
	widen(d->to.address, &ip->addrs[4], true);
	d->offset += sizeof(*ip);
	d->end = d->offset + bpf_ntohs(ip->length);

	__u8 next = ip->next;
#pragma unroll
	for (int i = 0; i < MAX_EXTENSION_HEADERS; i++) {
		struct extension *ext = &s->extension;

		if (next != PROTO_HOP_OPTIONS && next != PROTO_DEST_OPTIONS &&
		    next != PROTO_ROUTING && next != PROTO_FRAGMENT)
			break;
		if (!load(hook, ctx, d->offset, ext, sizeof(*ext)))
			return SHAPE_OTHER;
		if (next == PROTO_FRAGMENT)
			return ext->next == PROTO_UDP ? SHAPE_FRAGMENT : SHAPE_OTHER;
		if (next == PROTO_ROUTING && ext->segments_left)
			return SHAPE_OTHER; /* we are not its last stop */
		next = ext->next;
		d->offset += (ext->length + 1) * 8;
	}
	return next == PROTO_UDP ? SHAPE_UDP : SHAPE_OTHER;
}

INLINE enum shape parse(enum hook hook, void *ctx, struct scratch *s)
{
	struct datagram *d = &s->datagram;
	__be16 *type = &s->ether.type;

	*d = (struct datagram){.offset = offsetof(struct ether, type)};
#pragma unroll
	for (int tags = 0; tags <= MAX_VLAN_TAGS; tags++) {
		if (!load(hook, ctx, d->offset, type, sizeof(*type)))
			return SHAPE_OTHER;
		if (*type != ETHER_VLAN && *type != ETHER_QINQ)
			break;
		d->offset += 4;
	}
	d->offset += sizeof(*type);
	if (*type == ETHER_IPV4)
		return parse_ipv4(hook, ctx, s);
	if (*type == ETHER_IPV6)
		return parse_ipv6(hook, ctx, s);
	return SHAPE_OTHER;
}

/* A wildcard listener takes the host's addresses only, not traffic in transit. */
INLINE struct listener *find_listener(struct scratch *s)
{
	struct datagram *d = &s->datagram;
	struct listener *l = bpf_map_lookup_elem(&listeners, &d->to);
	if (l)
		return l;

	s->bound = (struct endpoint){.port = d->to.port};
	if (!d->tuple.v6)
		s->bound.address[10] = s->bound.address[11] = 0xff;
	l = bpf_map_lookup_elem(&listeners, &s->bound);
	return l && bpf_map_lookup_elem(&locals, d->to.address) ? l : NULL;
}

/* Reads the header of a datagram that parse has found, and finds its listener. */
INLINE struct listener *addressee(enum hook hook, void *ctx, struct scratch *s)
{
	struct datagram *d = &s->datagram;

	if (d->offset + sizeof(s->udp) > d->end || !load(hook, ctx, d->offset, &s->udp, sizeof(s->udp)))
		return NULL;
	d->tuple.ports = s->udp.ports;
	d->to.port = bpf_ntohs(s->udp.ports.dst);
	return find_listener(s);
}

INLINE bool well_formed(const struct wireguard *m, __u32 size)
{
	switch (m->type) {
	case WG_INITIATION:
		return size == 148;
	case WG_RESPONSE:
		return size == 92;
	case WG_COOKIE:
		return size == 64;
	}
	return m->type == WG_DATA;
}

INLINE enum verdict drop(struct scratch *s, __u64 *counter, enum outcome why)
{
	condemn(s, s->datagram.tuple.addrs, counter, why, 1);
	return DROP;
}

INLINE enum verdict to_owner(struct xdp_md *ctx, struct scratch *s, __u32 bucket, struct counters *count)
{
	struct datagram *d = &s->datagram;
	struct udp *udp = &s->udp;
	struct bucket *b = element(&buckets, bucket == NO_BUCKET ? bucket_by_hash(&d->tuple) : bucket);
	if (!b)
		return PASS;
	__u32 *cpu = element(&worker_cpus, b->worker);
	if (!cpu || *cpu == bpf_get_smp_processor_id() ||
	    bpf_redirect_map(&cpus, *cpu, XDP_PASS) != XDP_REDIRECT)
		return PASS;
	if (looks_unfinished(udp, sum_addresses(d->tuple.addrs, true))) {
		udp->check = finish_checksum(ctx, s, d->offset, bpf_ntohs(udp->length));
		bpf_xdp_store_bytes(ctx, d->offset, udp, sizeof(*udp));
	}
	add(&count->steered.cpu, 1);
	return REDIRECT;
}

INLINE enum verdict classify(enum hook hook, void *ctx, struct scratch *s, struct counters *count)
{
	struct datagram *d = &s->datagram;
	struct udp *udp = &s->udp;

	enum shape shape = parse(hook, ctx, s);
	if (shape == SHAPE_FRAGMENT && bpf_map_lookup_elem(&locals, d->to.address)) {
		add(&count->seen.fragment, 1);
		return PASS;
	}
	struct listener *listener = shape == SHAPE_UDP ? addressee(hook, ctx, s) : NULL;
	if (!listener) {
		add(&count->seen.other, 1);
		return PASS;
	}

	/* A train is never dropped: its first datagram says nothing of the rest. */
	__u32 length = bpf_ntohs(udp->length), size = length - sizeof(*udp);
	bool train = segment_size(hook, ctx);
	if (!train && length < sizeof(*udp))
		return drop(s, &count->dropped.malformed, DROP_MALFORMED);
	if (!train && (d->end > frame_size(hook, ctx) || d->offset + length > d->end))
		return drop(s, &count->dropped.truncated, DROP_TRUNCATED);
	if (hook == XDP && generic_xdp && size >= 2 * WG_MIN)
		train = true;

	__u32 bucket = NO_BUCKET;
	if (!listener->tunnel) {
		add(&count->seen.relay, 1);
	} else if (train) {
		add(&count->seen.tunnel, 1);
	} else {
		struct wireguard *m = &s->wireguard;

		if (size < WG_MIN || !load(hook, ctx, d->offset + sizeof(*udp), m, sizeof(*m)) ||
		    !well_formed(m, size))
			return drop(s, &count->dropped.malformed, DROP_MALFORMED);
		bucket = bucket_by_index(m);
		if (bucket == NO_BUCKET && m->type == WG_DATA)
			return drop(s, &count->dropped.unknown_index, DROP_UNKNOWN_INDEX);
		add(&count->seen.tunnel, 1);
	}
	return hook == XDP && steer_cpus ? to_owner(ctx, s, bucket, count) : PASS;
}
