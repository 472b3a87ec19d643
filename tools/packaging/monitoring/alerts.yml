# Prometheus alert rules for weir. WeirDown expects the scrape job to be named "weir".
groups:
  - name: weir
    rules:
      - alert: WeirDown
        expr: up{job="weir"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: "Run weir status on the node."

      - alert: WeirNotReady
        expr: weir_ready == 0 unless weir_node_drained == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot serve"
          description: "Its /readyz says why."

      - alert: WeirServiceDown
        expr: weir_service_healthy_backends == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.service }} has no healthy backend on {{ $labels.instance }}"
          description: "weir backend list shows why the probes fail."

      - alert: WeirBackendDown
        expr: weir_backend_up == 0 unless weir_backend_drained == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }}/{{ $labels.backend }} fails its probe from {{ $labels.instance }}"
          description: "weir backend list shows the last failure."

      - alert: WeirDroppingPackets
        expr: rate(weir_dropped_packets_total{reason=~"handoff_full|hold_full|send_full|unreachable|send_failed|flow_table_full|ports_exhausted|no_backend|handshake_queue_full|tun_write_failed"}[5m]) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} drops packets as {{ $labels.reason }}"
          description: "docs/troubleshooting.md says what to do for each reason."

      - alert: WeirSocketsOverflow
        expr: rate(weir_socket_drops_total[5m]) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The workers of {{ $labels.instance }} do not keep up"
          description: "weir top tells one huge flow from a poor spread."

      - alert: WeirFlowsNearLimit
        expr: weir_flows / weir_max_flows > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is near max_flows"
          description: "Raise max_flows, or shorten idle_timeout."

      - alert: WeirPortsNearLimit
        expr: weir_upstream_ports / weir_max_upstream_ports > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is short of upstream ports"
          description: "Add upstream_addresses, or widen upstream_ports."

      - alert: WeirWorkerSaturated
        expr: rate(weir_worker_cpu_seconds_total[5m]) > 0.9 unless on (job, instance) weir_build_info{engine="sqpoll"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} has no time to spare"
          description: "Add workers, or turn offload on."

      - alert: WeirSlowForwarding
        expr: histogram_quantile(0.99, rate(weir_forwarding_latency_seconds_bucket[5m])) > 0.005
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One packet in 100 takes over 5 ms on {{ $labels.instance }}"
          description: "Check that no other program runs on the workers' CPUs."

      - alert: WeirReloadFailed
        expr: weir_last_reload_successful == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused its configuration"
          description: "The old one is still running. weir status shows the error."

      - alert: WeirFallback
        expr: weir_fallback == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} runs without {{ $labels.feature }}"
          description: "weir status shows the cause."

      - alert: WeirPrefixWithdrawn
        expr: weir_anycast_announced == 0 unless on (job, instance) weir_node_drained == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not announce {{ $labels.prefix }}"
          description: "weir anycast list shows the reason."

      - alert: WeirPrefixFlapping
        expr: increase(weir_anycast_withdrawals_total[1h]) > 3
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps withdrawing {{ $labels.prefix }}"
          description: "weir backend list shows which backends come and go."

      - alert: WeirBGPSessionDown
        expr: weir_bgp_session_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no session with {{ $labels.neighbor }}"
          description: "weir anycast list shows the last error."

      - alert: WeirNodeLeftDrained
        expr: weir_node_drained == 1
        for: 12h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has been drained for 12 hours"
          description: "weir node enable ends the drain."
