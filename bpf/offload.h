/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Forwards the flows that workers have handed to the kernel. Every test comes
 * before the first write, so a packet that fails one reaches its worker as it
 * arrived. */
#pragma once

#include "checksum.h"
#include "witness.h"

#define NOT_FORWARDED (-1)
#define LOOPBACK_DEVICE 1
#define MIN_FRAME 64       /* shorter ones may be padded */
#define MAX_XDP_FRAME 1514 /* longer ones may be in pieces, which not every driver sends */

/* A frame and its headers: in the frame itself for XDP, a copy for TC. It
 * exists only at compile time. */
struct packet {
	enum hook hook;
	bool v6;
	void *ctx;
	struct scratch *scratch;
	struct ether *ether;
	union {
		struct ipv4 *ip4;
		struct ipv6 *ip6;
	};
	__be32 *addrs;
	struct udp *udp;
	__u32 udp_offset;
};

INLINE struct packet packet_at(enum hook hook, void *ctx, struct scratch *s, struct ether *ether, bool v6)
{
	struct udp4 *h4 = (void *)(ether + 1);
	struct udp6 *h6 = (void *)(ether + 1);

	return (struct packet){
		.hook = hook,
		.v6 = v6,
		.ctx = ctx,
		.scratch = s,
		.ether = ether,
		.ip4 = &h4->ip,
		.addrs = v6 ? h6->ip.addrs : h4->ip.addrs,
		.udp = v6 ? &h6->udp : &h4->udp,
		.udp_offset = sizeof(*ether) + (v6 ? sizeof(h6->ip) : sizeof(h4->ip)),
	};
}

/* UDP with no options, extension headers or fragmentation. */
INLINE bool is_plain(const struct packet *p)
{
	if (p->v6)
		return p->ip6->next == PROTO_UDP && (p->ip6->flow & 0xf0) == 0x60 && p->udp->check;
	return p->ip4->protocol == PROTO_UDP && p->ip4->version_length == 0x45 &&
	       !(p->ip4->fragment & IPV4_FRAGMENT);
}

INLINE bool lengths_agree(const struct packet *p, __u32 length, __u32 frame)
{
	__u32 by_ip = p->v6 ? bpf_ntohs(p->ip6->length) : bpf_ntohs(p->ip4->length) - sizeof(*p->ip4);
	__u32 end = p->udp_offset + length;

	return length == by_ip && length >= sizeof(struct udp) &&
	       (frame == end || (frame > end && frame <= MIN_FRAME));
}

INLINE bool guard_holds(enum hook hook, void *ctx, const struct path *path, __u64 got[3], __u32 offset,
			__u32 size)
{
	__u64 last = (__u64)*(volatile __u32 *)&path->guard_length - 1;

	pin_register(last);
	if (last >= sizeof(path->guard_mask))
		return last == -1;
	pin_register(last);
	if (last >= size || !load(hook, ctx, offset, got, last + 1))
		return false;
	__u64 differing = ((got[0] ^ path->guard_value[0]) & path->guard_mask[0]) |
			  ((got[1] ^ path->guard_value[1]) & path->guard_mask[1]) |
			  ((got[2] ^ path->guard_value[2]) & path->guard_mask[2]);
	return !differing == !path->guard_inverted;
}

struct guarding {
	struct __sk_buff *skb;
	const struct path *path;
	__u64 *room;
	__u64 offset, size, segment;
};

static long guard_segment(__u32 i, struct guarding *g)
{
	__u64 done = i * g->segment, left = g->size - done;

	if (done >= g->size ||
	    !guard_holds(TC, g->skb, g->path, g->room, g->offset + done, left < g->segment ? left : g->segment))
		return 1;
	return 0;
}

/* One datagram of a train that fails the guard sends them all to the worker. */
INLINE bool guards_hold(const struct packet *p, const struct path *path, __u32 size, __u32 segment,
			__u32 datagrams)
{
	__u32 offset = p->udp_offset + sizeof(struct udp);

	if (p->hook == XDP || datagrams == 1)
		return guard_holds(p->hook, p->ctx, path, p->scratch->guarded, offset, size);
	struct guarding g = {p->ctx, path, p->scratch->guarded, offset, size, segment};
	/* It gets to the round after the last datagram only if all passed. */
	return bpf_loop(datagrams + 1, guard_segment, &g, 0) > datagrams;
}

/* Looks up the route and neighbour for a packet of size bytes, IP header included. */
INLINE long find_route(const struct packet *p, const struct path *path, __u32 size,
		       struct bpf_fib_lookup *fib)
{
	const __be32 *addrs = (const void *)path->addresses;

	*fib = (struct bpf_fib_lookup){
		.l4_protocol = PROTO_UDP,
		.sport = path->source_port,
		.dport = path->destination_port,
		.tot_len = size,
	};
	if (p->v6) {
		fib->family = AF_INET6;
		fib->flowinfo = p->ip6->flow & bpf_htonl(0x0fffffff);
		__builtin_memcpy(fib->ipv6_src, addrs, 16);
		__builtin_memcpy(fib->ipv6_dst, addrs + 4, 16);
	} else {
		fib->family = AF_INET;
		fib->tos = p->ip4->tos;
		fib->ipv4_src = addrs[0];
		fib->ipv4_dst = addrs[1];
	}
	/* To routing rules, what a socket sends comes from the loopback device. */
	fib->ifindex = LOOPBACK_DEVICE;
	long result = bpf_fib_lookup(p->ctx, fib, sizeof(*fib), 0);
	if (result != BPF_FIB_LKUP_RET_FWD_DISABLED)
		return result;
	fib->ifindex = p->hook == XDP ? ((struct xdp_md *)p->ctx)->ingress_ifindex :
					((struct __sk_buff *)p->ctx)->ifindex;
	return bpf_fib_lookup(p->ctx, fib, sizeof(*fib), 0);
}

/* As find_route, from the copy of the routes. It finds the device, and leaves
 * the next hop in the scratch. Were the kernel to find that, a copy that is
 * out of date would pair the old device with the new gateway. */
INLINE long find_exit(const struct packet *p, const struct path *path, __u32 size, __u32 flow,
		      __u32 *device)
{
	const __be32 *addrs = (const void *)path->addresses;
	struct prefix *to = &p->scratch->prefix;

	*to = (struct prefix){.bits = p->v6 ? 32 + 128 : 32 + 32, .version = p->v6 ? 6 : 4};
	if (p->v6)
		__builtin_memcpy(to->address, addrs + 4, 16);
	else
		*(__be32 *)to->address = addrs[1];
	struct exit *exit = bpf_map_lookup_elem(&exits, to);
	if (!exit || !(*device = exit->devices[flow % 8]))
		return BPF_FIB_LKUP_RET_NOT_FWDED;

	struct bpf_redir_neigh *hop = &p->scratch->neighbour;
	__be32 *ip = hop->ipv6_nh;
	__builtin_memcpy(ip, exit->gateways[flow % 8], 16);
	if (!(ip[0] | ip[1] | ip[2] | ip[3]))
		widen(ip, addrs + (p->v6 ? 4 : 1), p->v6);
	hop->nh_family = AF_INET6;
	if (!(ip[0] | ip[1]) && ip[2] == bpf_htonl(0xffff)) {
		hop->nh_family = AF_INET;
		hop->ipv4_nh = ip[3];
	}
	return size > exit->mtu ? BPF_FIB_LKUP_RET_FRAG_NEEDED : BPF_FIB_LKUP_RET_SUCCESS;
}

/* bpf_fib_lookup does not mark a neighbour as used, so the kernel would never
 * ask again whether it is still there. */
INLINE void note_next_hop(const struct bpf_fib_lookup *fib, struct next_hop *hop)
{
	__u64 none = 0;

	hop->device = fib->ifindex;
	if (fib->family == AF_INET6)
		widen(hop->address, fib->ipv6_dst, true);
	else
		widen(hop->address, &fib->ipv4_dst, false);
	if (!bpf_map_lookup_elem(&next_hops, hop))
		bpf_map_update_elem(&next_hops, hop, &none, BPF_NOEXIST);
}

/* Gives the packet the path's addresses and ports and a fresh TTL. Checksums
 * are adjusted, not recomputed, so a damaged packet still fails its own. */
INLINE bool rewrite(const struct packet *p, const struct path *path, const struct control *control,
		    __u32 length)
{
	const __be32 *addrs = (const void *)path->addresses;
	union ports old_ports = p->udp->ports;
	union ports new_ports = {.src = path->source_port, .dst = path->destination_port};
	__u16 old_sum = sum_addresses(p->addrs, p->v6);
	__u32 addresses = change(old_sum, sum_addresses(addrs, p->v6)), hops;

	if (p->hook == XDP && looks_unfinished(p->udp, old_sum))
		p->udp->check = finish_checksum(p->ctx, p->scratch, p->udp_offset, length);
	if (p->v6) {
		__u8 hop_limit = control->hop_limit;

		hops = change(p->ip6->hop_limit << 8, hop_limit << 8);
		p->ip6->hop_limit = hop_limit;
		__builtin_memcpy(p->addrs, addrs, 32);
	} else {
		__u8 ttl = control->ttl;

		hops = change(p->ip4->ttl, ttl);
		p->ip4->ttl = ttl;
		p->ip4->check = adjust(p->ip4->check, addresses + hops);
		__builtin_memcpy(p->addrs, addrs, 8);
	}
	p->udp->ports = new_ports;

	if (p->hook == XDP) {
		if (p->udp->check)
			p->udp->check = nonzero(adjust(
				p->udp->check, addresses + change(fold(old_ports.both), fold(new_ports.both))));
		return true;
	}
	/* Only the first write can fail. The helpers know whether the checksum is
	 * finished, or left for a device to finish. */
	if (bpf_skb_store_bytes(p->ctx, 0, p->ether, p->udp_offset + sizeof(union ports), 0))
		return false;
	__u32 check = p->udp_offset + offsetof(struct udp, check);
	bpf_l4_csum_replace(p->ctx, check, 0, addresses, BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0);
	bpf_l4_csum_replace(p->ctx, check, old_ports.both, new_ports.both, 4 | BPF_F_MARK_MANGLED_0);
	/* IPv6 has no header checksum to cancel the change in a NIC's sum of the packet. */
	if (p->v6)
		bpf_csum_update(p->ctx, addresses + hops);
	return true;
}

INLINE int give_back(const struct packet *p, bool traced, __u64 *counter, enum outcome why, __u32 datagrams)
{
	add(counter, datagrams);
	if (traced)
		emit(&p->scratch->event, why);
	return NOT_FORWARDED;
}

/* Starts the event of a packet if its client is being traced. */
INLINE bool trace_flow(const struct packet *p, const struct path *path, bool down, __u32 size,
		       __u32 segment, __u32 datagrams)
{
	struct tracing *t = running_trace();
	if (!t)
		return false;
	const __be32 *leaving = (const void *)path->addresses;
	struct event *e = &p->scratch->event;
	const int second = p->v6 ? 4 : 1;

	set_endpoint(&e->client, p->addrs, p->udp->ports.src, p->v6);
	set_endpoint(&e->listen, p->addrs + second, p->udp->ports.dst, p->v6);
	set_endpoint(&e->backend, leaving + second, path->destination_port, p->v6);
	if (down) {
		e->backend = e->client;
		set_endpoint(&e->client, leaving + second, path->destination_port, p->v6);
		set_endpoint(&e->listen, leaving, path->source_port, p->v6);
	}
	if (!follows(t, &e->client))
		return false;
	e->down = down;
	e->datagrams = datagrams;
	e->bytes = size;
	e->size = segment;
	capture(p->hook, p->ctx, e, p->udp_offset + sizeof(struct udp));
	return true;
}

/* Returns the hook's action, or NOT_FORWARDED. */
INLINE int forward(const struct packet *p, struct counters *count)
{
	if (!is_plain(p))
		return NOT_FORWARDED;
	__u32 *found = bpf_map_lookup_elem(p->v6 ? (void *)&flows6 : (void *)&flows4, p->addrs);
	if (!found)
		return NOT_FORWARDED;
	__u32 index = *found;
	struct path *path = element(&paths, index);
	/* The kernel reuses a removed element at once, even while it is being read. */
	if (!path || path->arriving_ports != p->udp->ports.both)
		return NOT_FORWARDED;
	struct backend *backend = element(&backends, path->backend);
	struct control *state = element(&control, 0);
	__u32 length = bpf_ntohs(p->udp->length), frame = frame_size(p->hook, p->ctx);
	if (!backend || !state || !lengths_agree(p, length, frame))
		return NOT_FORWARDED;

	__u32 size = length - sizeof(struct udp), segment = segment_size(p->hook, p->ctx), datagrams = 1;
	if (segment && segment < size)
		datagrams = (size + segment - 1) / segment;
	else
		segment = size;
	bool traced = trace_flow(p, path, index & 1, size, segment, datagrams);
	__u64 now = bpf_ktime_get_coarse_ns();
	if (!path->live || path->generation != backend->generation || now > state->lease_ns)
		return give_back(p, traced, &count->returned.revoked, BACK_REVOKED, datagrams);
	if (path->guard_length && !guards_hold(p, path, size, segment, datagrams))
		return give_back(p, traced, &count->returned.guard, BACK_GUARD, datagrams);
	if (p->hook == XDP && frame > MAX_XDP_FRAME)
		return give_back(p, traced, &count->returned.too_big, BACK_TOO_BIG, datagrams);

	struct bpf_fib_lookup *fib = &p->scratch->fib;
	__u32 on_wire = p->udp_offset - sizeof(struct ether) + sizeof(struct udp) + segment;
	long route = find_route(p, path, on_wire, fib);
	__u32 device = fib->ifindex;
	bool addressed = p->hook == XDP || route != BPF_FIB_LKUP_RET_FWD_DISABLED;
	if (!addressed || on_wire > state->least_mtu) {
		__u32 exit = 0;
		long copy = find_exit(p, path, on_wire, index / 2, &exit);

		if (!addressed || copy == BPF_FIB_LKUP_RET_FRAG_NEEDED) {
			route = copy;
			device = exit;
		}
	}
	if (route == BPF_FIB_LKUP_RET_FRAG_NEEDED)
		return give_back(p, traced, &count->returned.too_big, BACK_TOO_BIG, datagrams);
	if (route == BPF_FIB_LKUP_RET_NO_NEIGH)
		return give_back(p, traced, &count->returned.no_neighbor, BACK_NO_NEIGHBOUR, datagrams);
	if (route != BPF_FIB_LKUP_RET_SUCCESS)
		return give_back(p, traced, &count->returned.no_route, BACK_NO_ROUTE, datagrams);
	if (p->hook == XDP && bpf_redirect_map(&xdp_devices, device, XDP_PASS) != XDP_REDIRECT)
		return give_back(p, traced, &count->returned.egress, BACK_EGRESS, datagrams);

	if (addressed) {
		__builtin_memcpy(p->ether->dst, (__u16 *)fib->dmac, 6);
		__builtin_memcpy(p->ether->src, (__u16 *)fib->smac, 6);
		if ((now ^ path->seen_ns) >> 31) /* every two seconds */
			note_next_hop(fib, &p->scratch->next_hop);
	}
	if (!rewrite(p, path, state, length))
		return NOT_FORWARDED;

	__sync_fetch_and_add(&path->packets, datagrams);
	__sync_fetch_and_add(&path->bytes, size);
	path->seen_ns = now;
	count->offloaded.packets += datagrams;
	count->offloaded.bytes += size;
	if (traced)
		emit(&p->scratch->event, FORWARDED);
	if (p->hook == XDP)
		return device == ((struct xdp_md *)p->ctx)->ingress_ifindex ? XDP_TX : XDP_REDIRECT;
	if (addressed)
		return bpf_redirect(device, 0);
	return bpf_redirect_neigh(device, &p->scratch->neighbour, sizeof(p->scratch->neighbour), 0);
}

INLINE int forward_xdp(struct xdp_md *ctx, struct scratch *s, struct counters *count)
{
	struct ether *ether = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end, *ip = ether + 1;
	__u16 *mac = element(&device_mac, 0);

	if (!mac || ip + sizeof(struct udp4) > end ||
	    ((ether->dst[0] ^ mac[0]) | (ether->dst[1] ^ mac[1]) | (ether->dst[2] ^ mac[2])))
		return NOT_FORWARDED;
	if (ether->type == ETHER_IPV4) {
		struct packet p = packet_at(XDP, ctx, s, ether, false);
		return forward(&p, count);
	}
	if (ether->type == ETHER_IPV6 && ip + sizeof(struct udp6) <= end) {
		struct packet p = packet_at(XDP, ctx, s, ether, true);
		return forward(&p, count);
	}
	return NOT_FORWARDED;
}

#define PACKET_HOST 0

/* TC works on a copy of the headers: they need not be in the linear part of the
 * skb, and writing through a pointer would unshare every frame, ours or not. */
INLINE int forward_tc(struct __sk_buff *skb, struct scratch *s, struct counters *count)
{
	if (skb->pkt_type != PACKET_HOST || skb->vlan_present)
		return NOT_FORWARDED;
	if (skb->protocol == ETHER_IPV4 &&
	    load(TC, skb, 0, &s->ether, sizeof(struct ether) + sizeof(struct udp4))) {
		struct packet p = packet_at(TC, skb, s, &s->ether, false);
		return forward(&p, count);
	}
	if (skb->protocol == ETHER_IPV6 &&
	    load(TC, skb, 0, &s->ether, sizeof(struct ether) + sizeof(struct udp6))) {
		struct packet p = packet_at(TC, skb, s, &s->ether, true);
		return forward(&p, count);
	}
	return NOT_FORWARDED;
}
