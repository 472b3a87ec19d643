/* SPDX-License-Identifier: (MIT OR GPL-2.0-only) */
/* Wire formats, and access to a frame from XDP and TC alike.
 *
 * Without CAP_PERFMON the verifier allows no variable offset on a packet
 * pointer and no loop that it has to count. So anything past the first fixed
 * headers is read with load(), and loops are unrolled or use bpf_loop. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline

#define AF_INET 2
#define AF_INET6 10

#define ETHER_IPV4 bpf_htons(0x0800)
#define ETHER_IPV6 bpf_htons(0x86dd)
#define ETHER_VLAN bpf_htons(0x8100)
#define ETHER_QINQ bpf_htons(0x88a8)

#define PROTO_HOP_OPTIONS 0
#define PROTO_UDP 17
#define PROTO_ROUTING 43
#define PROTO_FRAGMENT 44
#define PROTO_DEST_OPTIONS 60

#define IPV4_FRAGMENT bpf_htons(0x3fff) /* more fragments, or an offset */

struct ether {
	__u16 dst[3], src[3];
	__be16 type;
};

struct ipv4 {
	__u8 version_length, tos;
	__be16 length, id, fragment;
	__u8 ttl, protocol;
	__u16 check;
	__be32 addrs[2]; /* source, destination */
};

struct ipv6 {
	__be32 flow; /* version, traffic class, flow label */
	__be16 length;
	__u8 next, hop_limit;
	__be32 addrs[8]; /* source, destination */
};

union ports {
	struct {
		__be16 src, dst;
	};
	__u32 both;
};

struct udp {
	union ports ports;
	__be16 length;
	__u16 check;
};

struct udp4 {
	struct ipv4 ip;
	struct udp udp;
};

struct udp6 {
	struct ipv6 ip;
	struct udp udp;
};

/* The start of an IPv6 extension header. */
struct extension {
	__u8 next, length, routing_type, segments_left;
};

/* A flow's 4-tuple. For IPv4 only addrs[0] and addrs[1] are used. */
struct tuple {
	__be32 addrs[8];
	union ports ports;
	bool v6;
};

enum wireguard_type { WG_INITIATION = 1, WG_RESPONSE, WG_COOKIE, WG_DATA };

/* The start of every WireGuard message; none is shorter than WG_MIN. */
struct wireguard {
	__le32 type;
	__le32 index[2];
};
#define WG_MIN 32

/* Always a constant, so that each program is compiled for its own hook. */
enum hook { XDP, TC };

INLINE bool load(enum hook hook, void *ctx, __u32 offset, void *to, __u64 size)
{
	if (hook == XDP)
		return !bpf_xdp_load_bytes(ctx, offset, to, size);
	return !bpf_skb_load_bytes(ctx, offset, to, size);
}

INLINE __u32 frame_size(enum hook hook, void *ctx)
{
	return hook == XDP ? bpf_xdp_get_buff_len(ctx) : ((struct __sk_buff *)ctx)->len;
}

/* The size of a train's datagrams, or 0 for a single one. */
INLINE __u32 segment_size(enum hook hook, void *ctx)
{
	return hook == XDP ? 0 : ((struct __sk_buff *)ctx)->gso_size;
}

/* Writes an address as 16 bytes, IPv4 in its mapped form. */
INLINE void widen(void *to, const __be32 *from, bool v6)
{
	__be32 *words = to;

	words[0] = v6 ? from[0] : 0;
	words[1] = v6 ? from[1] : 0;
	words[2] = v6 ? from[2] : bpf_htonl(0xffff);
	words[3] = v6 ? from[3] : from[0];
}

/* Makes the compiler compute x here, and use this copy from now on. */
#define pin_register(x) asm volatile("" : "+r"(x))
