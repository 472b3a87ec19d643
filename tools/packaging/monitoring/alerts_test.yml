# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      # a has failed, and b is drained on purpose.
      - { series: 'weir_ready{job="weir", instance="a"}', values: 0x30 }
      - { series: 'weir_ready{job="weir", instance="b"}', values: 0x30 }
      - { series: 'weir_node_drained{job="weir", instance="b"}', values: 1x30 }
      - { series: 'weir_anycast_announced{job="weir", instance="a", prefix="p"}', values: 0x30 }
      - { series: 'weir_anycast_announced{job="weir", instance="b", prefix="p"}', values: 0x30 }
      # Only the first of these drops is the node's fault.
      - { series: 'weir_dropped_packets_total{job="weir", instance="a", reason="no_backend"}', values: 0+600x30 }
      - { series: 'weir_dropped_packets_total{job="weir", instance="b", reason="malformed"}', values: 0+600x30 }
      # A worker of the sqpoll engine spins by design.
      - { series: 'weir_worker_cpu_seconds_total{job="weir", instance="a", worker="0"}', values: 0+60x30 }
      - { series: 'weir_worker_cpu_seconds_total{job="weir", instance="b", worker="0"}', values: 0+60x30 }
      - { series: 'weir_build_info{job="weir", instance="b", engine="sqpoll"}', values: 1x30 }
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="WeirNotReady", instance="a"}', value: 1 }
          - { labels: '{alertname="WeirPrefixWithdrawn", instance="a"}', value: 1 }
          - { labels: '{alertname="WeirDroppingPackets", instance="a"}', value: 1 }
          - { labels: '{alertname="WeirWorkerSaturated", instance="a"}', value: 1 }
