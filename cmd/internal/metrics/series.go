package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// family is one metric. Its name and labels are a promise to users.
type family struct {
	name string
	desc *prometheus.Desc
	kind prometheus.ValueType
}

var families []*family

// define makes a counter if the name says so, and otherwise a gauge.
func define(name, help string, labels ...string) *family {
	f := &family{name: "weir_" + name, kind: prometheus.GaugeValue}
	if strings.HasSuffix(name, "_total") {
		f.kind = prometheus.CounterValue
	}
	f.desc = prometheus.NewDesc(f.name, help, labels, nil)
	families = append(families, f)
	return f
}

// Names lists every metric of weir's own.
func Names() (names []string) {
	for _, f := range families {
		names = append(names, f.name)
	}
	return names
}

var (
	buildInfo  = define("build_info", "The binary and the modes in use.", "version", "commit", "engine", "steering")
	ready      = define("ready", "1 while /readyz succeeds.")
	fallback   = define("fallback", "1 for each feature that the node does without.", "feature")
	reloadOK   = define("last_reload_successful", "0 if the last reload was refused.")
	latency    = define("forwarding_latency_seconds", "Time from a worker's taking a batch of packets to the end of its sends.")
	received   = define("received_packets_total", "Packets that reached weir, in a worker or in XDP and TC.")
	originated = define("originated_packets_total", "Handshakes, cookies, keepalives and ICMP errors that weir made.")
	sent       = define("sent_packets_total", "Packets that left weir.")
	dropped    = define("dropped_packets_total", "Packets that weir dropped.", "reason")
	absorbed   = define("absorbed_packets_total", "Handshakes, cookies and keepalives that ended in weir.")
	waiting    = define("waiting_packets", "Packets that wait for a handshake, and handshakes being computed.")
	unread     = define("socket_drops_total", "Packets or trains that the kernel dropped at a full queue, before weir could read them.", "reason")
	bytesIn    = define("received_bytes_total", "Payload that the workers read or the kernel forwarded.")
	bytesOut   = define("sent_bytes_total", "Payload that left weir.")

	flows       = define("flows", "Relayed flows.")
	maxFlows    = define("max_flows", "The limit on flows.")
	ports       = define("upstream_ports", "Upstream ports in use.")
	maxPorts    = define("max_upstream_ports", "The limit on upstream ports.")
	bucketMoves = define("bucket_moves_total", "Buckets that changed workers.")

	workerPackets  = define("worker_received_packets_total", "Packets that the worker read.", "worker")
	workerHandoffs = define("worker_handoffs_total", "Packets that it passed to their owner.", "worker")
	workerCPU      = define("worker_cpu_seconds_total", "CPU time of its thread.", "worker")
	workerBuckets  = define("worker_buckets", "Buckets that it owns.", "worker")
	workerFlows    = define("worker_flows", "Flows that it owns.", "worker")
	workerPeers    = define("worker_peers", "Peers that it owns.", "worker")
	workerDrained  = define("worker_drained", "1 if it is drained.", "worker")

	offloadFlows    = define("offload_flows", "Flows that the kernel forwards.")
	maxOffloadFlows = define("max_offload_flows", "The limit on those.")
	offloadPackets  = define("offload_packets_total", "Packets that the kernel forwarded.")
	offloadReturned = define("offload_returned_packets_total", "Packets of offloaded flows that went to a worker after all.", "cause")

	serviceBackends = define("service_backends", "Backends of the service.", "service")
	serviceHealthy  = define("service_healthy_backends", "Those that are up or unchecked, and not drained.", "service")
	backendUp       = define("backend_up", "1 if the backend passes its probe, or has none.", "service", "backend")
	backendDrained  = define("backend_drained", "1 if it is draining or drained.", "service", "backend")
	backendShare    = define("backend_share_ratio", "Its share of new clients.", "service", "backend")
	backendFlows    = define("backend_flows", "Its flows.", "service", "backend")
	backendPackets  = define("backend_packets_total", "Packets to it (up) and from it (down).", "service", "backend", "direction")
	backendBytes    = define("backend_bytes_total", "Payload to it (up) and from it (down).", "service", "backend", "direction")

	tunnelPeers   = define("tunnel_peers", "Peers of the tunnel.", "tunnel")
	handshakes    = define("handshakes_total", "WireGuard handshakes completed.")
	peerInfo      = define("peer_info", "The peer's name.", "tunnel", "public_key", "name")
	peerBytes     = define("peer_bytes_total", "Bytes from the peer (up) and to it (down).", "tunnel", "public_key", "direction")
	peerDrops     = define("peer_dropped_packets_total", "Its packets that were dropped.", "tunnel", "public_key")
	peerHandshake = define("peer_last_handshake_timestamp_seconds", "The time of its last handshake, or 0.", "tunnel", "public_key")
	peersLeftOut  = define("peers_without_metrics", "Peers beyond the limit on those that have series.")

	announced       = define("anycast_announced", "1 while its state is announced.", "prefix")
	withdrawals     = define("anycast_withdrawals_total", "Times that it was withdrawn for a failure.", "prefix")
	nodeDrained     = define("node_drained", "1 from weir node drain until weir node enable.")
	sessionUp       = define("bgp_session_up", "1 if the BGP session is established.", "neighbor")
	bfdUp           = define("bfd_session_up", "1 if the BFD session is up.", "neighbor")
	speakerRestarts = define("bgp_speaker_restarts_total", "Times that the BGP speaker had to be started again.")
)
