// SPDX-License-Identifier: (MIT OR GPL-2.0-only)

//go:build ignore

/* weir's programs. docs/bpf.md describes them. */

#include "classify.h"
#include "filter.h"
#include "offload.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

volatile const bool forwarding;  /* weir_xdp forwards as well as classifies */
volatile const bool classifying; /* weir_tc filters and classifies as well as forwards */

/* These are also TCX_NEXT and TCX_DROP. */
#define TC_NEXT (-1)
#define TC_DROP 2

SEC("xdp.frags")
int weir_xdp(struct xdp_md *ctx)
{
	struct counters *count = element(&counters, 0);
	struct scratch *s = element(&scratch, 0);
	if (!count || !s)
		return XDP_PASS;
	if (refused(XDP, ctx, s, count))
		goto dropped;
	int action = forwarding ? forward_xdp(ctx, s, count) : NOT_FORWARDED;
	if (action != NOT_FORWARDED)
		return action;
	enum verdict verdict = classify(XDP, ctx, s, count);
	if (verdict != DROP)
		return verdict == PASS ? XDP_PASS : XDP_REDIRECT;
dropped:
	witness_drop(XDP, ctx, s);
	return XDP_DROP;
}

SEC("tc")
int weir_tc(struct __sk_buff *skb)
{
	struct counters *count = element(&counters, 0);
	struct scratch *s = element(&scratch, 0);
	if (!count || !s)
		return TC_NEXT;
	if (classifying && refused(TC, skb, s, count))
		goto dropped;
	int action = forward_tc(skb, s, count);
	if (action != NOT_FORWARDED)
		return action;
	if (!classifying || classify(TC, skb, s, count) != DROP)
		return TC_NEXT;
dropped:
	witness_drop(TC, skb, s);
	return TC_DROP;
}

/* Where there is no tcx, this filter calls weir_tc. A filter outlives its
 * process, but the kernel empties tc_program when its last descriptor closes. */
SEC("tc")
int weir_clsact(struct __sk_buff *skb)
{
	bpf_tail_call(skb, &tc_program, 0);
	return TC_NEXT;
}

INLINE struct listener *listener_of(const struct bpf_sock *sk, struct endpoint *bound)
{
	__be32 *words = (void *)bound->address;

	bound->port = sk->src_port;
	if (sk->family == AF_INET6) {
		words[0] = sk->src_ip6[0];
		words[1] = sk->src_ip6[1];
		words[2] = sk->src_ip6[2];
		words[3] = sk->src_ip6[3];
	} else {
		__be32 address = sk->src_ip4;

		pin_register(address); /* a socket's fields can be read only at fixed offsets */
		widen(words, &address, false);
	}
	return bpf_map_lookup_elem(&listeners, bound);
}

INLINE bool load_tuple(struct sk_reuseport_md *md, struct tuple *t)
{
	t->v6 = md->eth_protocol == ETHER_IPV6;
	if (bpf_skb_load_bytes(md, 0, &t->ports, sizeof(t->ports)))
		return false;
	if (t->v6)
		return !bpf_skb_load_bytes_relative(md, offsetof(struct ipv6, addrs), t->addrs, 32, BPF_HDR_START_NET);
	return !bpf_skb_load_bytes_relative(md, offsetof(struct ipv4, addrs), t->addrs, 8, BPF_HDR_START_NET);
}

/* Chooses among a listener's sockets. The kernel has found the listener, exact
 * before wildcard. It never drops, which would send an ICMP error: without a
 * choice the kernel hashes, and a worker hands the packet to its owner. */
SEC("sk_reuseport")
int weir_socket(struct sk_reuseport_md *md)
{
	struct counters *count = element(&counters, 0);
	struct scratch *s = element(&scratch, 0);
	if (!count || !s)
		return SK_PASS;
	struct listener *listener = listener_of(md->sk, &s->bound);
	if (!listener)
		goto missed;

	struct wireguard *m = &s->wireguard;
	__u32 bucket = NO_BUCKET;
	if (listener->tunnel && !bpf_skb_load_bytes(md, sizeof(struct udp), m, sizeof(*m)))
		bucket = bucket_by_index(m);
	bool by_index = bucket != NO_BUCKET;
	if (!by_index) {
		struct tuple *t = &s->datagram.tuple;

		if (!load_tuple(md, t))
			goto missed;
		bucket = bucket_by_hash(t);
	}
	struct bucket *b = element(&buckets, bucket);
	if (!b)
		goto missed;
	__u64 socket = listener->first_socket + b->worker;
	if (bpf_sk_select_reuseport(md, &sockets, &socket, 0))
		goto missed;
	count->steered.index += by_index;
	count->steered.hash += !by_index;
	return SK_PASS;
missed:
	add(&count->steered.missed, 1);
	return SK_PASS;
}

INLINE __u32 *find_peer(struct __sk_buff *skb, struct scratch *s)
{
	struct prefix *to = &s->prefix;
	__u8 *first = &s->udp4.ip.version_length;

	if (bpf_skb_load_bytes(skb, 0, first, 1))
		return NULL;
	*to = (struct prefix){.version = *first >> 4};
	if (to->version == 6) {
		to->bits = 32 + 128;
		if (bpf_skb_load_bytes(skb, offsetof(struct ipv6, addrs[4]), to->address, 16))
			return NULL;
	} else {
		to->bits = 32 + 32;
		if (bpf_skb_load_bytes(skb, offsetof(struct ipv4, addrs[1]), to->address, 4))
			return NULL;
	}
	return bpf_map_lookup_elem(&hosts, to) ?: bpf_map_lookup_elem(&prefixes, to);
}

/* Chooses the TUN queue of a packet on its way into a tunnel. */
SEC("socket")
int weir_tun(struct __sk_buff *skb)
{
	struct counters *count = element(&counters, 0);
	struct scratch *s = element(&scratch, 0);
	if (!count || !s)
		return 0;
	__u32 *bucket = find_peer(skb, s);
	struct bucket *b = bucket ? element(&buckets, *bucket) : NULL;
	if (!b) {
		add(&count->steered.unrouted, 1);
		return 0;
	}
	add(&count->steered.route, 1);
	return b->worker;
}
