package drop

import "iter"

// All yields every reason but None.
func All() iter.Seq[Reason] {
	return func(yield func(Reason) bool) {
		for r := None + 1; r < count; r++ {
			if !yield(r) {
				return
			}
		}
	}
}

// Unread reports whether the kernel drops for this reason before weir can read
// the packet, which therefore does not count as received.
func (r Reason) Unread() bool { return r == SocketFull || r == TunFull }

// Anonymous reports whether such a drop may hit a client without weir learning whom.
func (r Reason) Anonymous() bool { return r.Unread() || r == TunWriteFailed }

// Cause says what has happened to a packet, in a sentence.
func (r Reason) Cause() string { return notes[r].cause }

// Advice says what an operator can do about it.
func (r Reason) Advice() string { return notes[r].advice }

// docs/troubleshooting.md has the same words, and a test keeps it so.
var notes = [count]struct{ cause, advice string }{
	Truncated: {
		"The packet is shorter than its headers say, or too long for a receive buffer.",
		"Look for a faulty link or sender with `ip -s link` and `weir trace`.",
	},
	SocketFull: {
		"A socket's receive queue overflowed before its worker read it.",
		"For bursts raise `socket_buffer`. For steady loss find the busy worker in `weir top`, then add workers or turn `offload` on.",
	},
	HandoffFull: {
		"The packet came to the wrong worker, and its owner's queue was full.",
		"Run with eBPF steering, which avoids hand-offs; `weir status` says why it is off. Otherwise the owner is overloaded.",
	},
	HoldFull: {
		"Too much arrived for a bucket while it was moving.",
		"Move fewer buckets at a time, and check that no other program takes the workers' CPUs.",
	},
	SendFull: {
		"The send buffer or the outgoing device's queue was full.",
		"Check the link's speed and `tc -s qdisc`. For bursts raise `socket_buffer`.",
	},
	TooBig: {
		"The datagram exceeds the path's MTU and may not be fragmented.",
		"A few are normal while QUIC probes its path. Otherwise compare the MTUs on both sides with `ip route get ADDRESS`.",
	},
	Unreachable: {
		"There is no route to the destination, or the source address is not on this host.",
		"Try `ip route get ADDRESS`, and check that the host has every one of `upstream_addresses`.",
	},
	SendFailed: {
		"The kernel refused the send for another reason, most often a firewall rule.",
		"Look at the output rules in `nft list ruleset`, and run `weir doctor` for a full conntrack table.",
	},
	UpgradeFailed: {
		"The packet was passed to a new process that then failed, and may or may not have been sent.",
		"Read why in the output of `weir upgrade` or the log. The old process has taken everything back.",
	},
	ListenerClosed: {
		"Its listener or tunnel was removed while the packet was between workers.",
		"Nothing: this happens only at the moment of a reload.",
	},
	FlowTableFull: {
		"A new flow would exceed `max_flows`.",
		"Raise `max_flows` or shorten `idle_timeout`. Against a flood, set `rate_limit`.",
	},
	PortsExhausted: {
		"No upstream port was free towards the new flow's backend.",
		"Add `upstream_addresses` or backends, or widen `upstream_ports`. `weir check` shows the capacity and what limits it.",
	},
	NoBackend: {
		"Every backend of the service is down or drained, or has no address yet.",
		"`weir backend list` shows each one's state and why its probe fails.",
	},
	UnknownReply: {
		"A packet came to an upstream port that has no live flow with its sender.",
		"Raise `idle_timeout` if backends answer late, and make them answer from the address and port that they were asked on.",
	},
	Blocked: {
		"The source is on the node's block list.",
		"Find it in `weir block list`, and lift it with `weir block remove`.",
	},
	Denied: {
		"The service's `allow` and `deny` lists exclude the source.",
		"Edit the lists, then `weir reload`.",
	},
	RateLimited: {
		"The source exceeded the service's `rate_limit`.",
		"Raise the limit if many users share the address, as behind a NAT.",
	},
	Malformed: {
		"The UDP length is impossible, or a datagram to a tunnel is no WireGuard message.",
		"Usually a port scan. Otherwise check that the client speaks plain WireGuard to this port.",
	},
	UnknownIndex: {
		"The message names a WireGuard session that this node does not have.",
		"Normal for 15 seconds after a restart. If it lasts, the client's packets are reaching more than one node.",
	},
	BadMAC1: {
		"The handshake was made for another public key than the tunnel's.",
		"Set the client's `PublicKey` to the one in `weir status`.",
	},
	CookieRequired: {
		"The node is busy with handshakes, and asked the sender to prove its address first.",
		"Nothing: clients try again in 5 seconds. If it lasts, the node is under a flood of handshakes.",
	},
	HandshakeRate: {
		"One address or peer sent handshakes too fast.",
		"Look for a client that restarts in a loop, or for one key used on many devices.",
	},
	HandshakeQueueFull: {
		"Handshakes arrived faster than they could be computed.",
		"Clients try again by themselves. If it lasts, give the node more CPUs.",
	},
	BadHandshake: {
		"A handshake message or cookie failed to decrypt.",
		"Compare the keys on both ends, `PresharedKey` first.",
	},
	UnknownPeer: {
		"The handshake came from a key that the tunnel does not list.",
		"Add the client's public key with `weir peer add`.",
	},
	HandshakeReplay: {
		"The handshake is no newer than one already accepted.",
		"Set the client's clock if it has gone back. Removing and adding the peer makes the node forget the last time.",
	},
	BadTag: {
		"A data message failed authentication.",
		"It was damaged or forged on the way. For many from one peer, suspect a NIC's offloads or a middlebox.",
	},
	Replay: {
		"A data message came twice, or too far behind later ones.",
		"Look for a link that duplicates or badly reorders packets.",
	},
	KeyExpired: {
		"The message used keys that were more than three minutes old, or just replaced.",
		"A few are normal when a client wakes from sleep. Otherwise its handshakes are being lost.",
	},
	BadInnerPacket: {
		"What was inside the tunnel is not a valid IP packet.",
		"Check that the client sends only IPv4 and IPv6, and see `weir trace`.",
	},
	SourceNotAllowed: {
		"The inner source address is not in the peer's `AllowedIPs`.",
		"Correct the client's `Address`, or add the source to its `AllowedIPs`. `weir trace` shows the source.",
	},
	NoPeer: {
		"No peer's `AllowedIPs` hold the destination of a packet routed into the tunnel.",
		"Give the address to a peer, or narrow the route to the tunnel.",
	},
	NoEndpoint: {
		"The peer has not been heard from, and has no `Endpoint`.",
		"Set `PersistentKeepalive` on the client so that it calls in, or give the peer an `Endpoint`.",
	},
	PeerQueueFull: {
		"Too many packets waited for a handshake with the peer.",
		"The peer is slow to answer or gone. Check its endpoint with `weir peer show`.",
	},
	HandshakeTimeout: {
		"Packets waited for a handshake that the peer never answered.",
		"Check that the peer is up, that its endpoint is reachable, and that it has this tunnel's public key.",
	},
	TunFull: {
		"A queue of the tunnel's interface overflowed before its worker read it.",
		"Find the busy worker in `weir top`. One peer cannot use more than one worker.",
	},
	TunWriteFailed: {
		"The kernel refused a decrypted packet.",
		"Check with `ip link` that the tunnel's interface is up, and that the host has free memory.",
	},
}
