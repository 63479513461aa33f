# For `promtool test rules`: after an hour, each alert fires for the host `sick` and not for `well`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="aicache",instance="sick"}', values: 0x60}
      - {series: 'up{job="aicache",instance="well"}', values: 1x60}
      - {series: 'aicache_read_errors_total{instance="sick"}', values: 0x55 1x4}
      - {series: 'aicache_read_errors_total{instance="well"}', values: 3x60}
      - {series: 'aicache_source_reachable{instance="sick"}', values: 0x60}
      - {series: 'aicache_source_reachable{instance="well"}', values: 0x60}
      - {series: 'aicache_reads_waiting{instance="sick"}', values: 4x60}
      - {series: 'aicache_reads_waiting{instance="well"}', values: 0x60}
      - {series: 'aicache_start_time_seconds{instance="sick"}', values: 0+60x60}
      - {series: 'aicache_start_time_seconds{instance="well"}', values: 0x45 2760x14}
      - {series: 'aicache_disk_state{state="not writing",instance="sick"}', values: 1x60}
      - {series: 'aicache_disk_state{state="not writing",instance="well"}', values: 0x60}
      - {series: 'aicache_disk_state{state="off",instance="sick"}', values: 0x60}
      - {series: 'aicache_disk_state{state="off",instance="well"}', values: 1x60}
      - {series: 'aicache_disk_damaged_blocks_total{instance="sick"}', values: 0+1x60}
      - {series: 'aicache_disk_damaged_blocks_total{instance="well"}', values: 0x30 1x29}
      - {series: 'aicache_read_wait_seconds_total{instance="sick"}', values: 0+240x60}
      - {series: 'aicache_read_wait_seconds_total{instance="well"}', values: 0+6x60}
      - {series: 'aicache_source_throttled_total{instance="sick"}', values: 0+600x60}
      - {series: 'aicache_source_throttled_total{instance="well"}', values: 0+1x60}
      - {series: 'aicache_shared_usable{instance="sick"}', values: 0x60}
      - {series: 'aicache_shared_usable{instance="well"}', values: 1x55 0x4}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="AicacheSharedCacheUnusable",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheDown",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheReadsFailing",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheSourceUnreachable",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheRestarting",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheDiskFailing",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheDiskDamaged",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheReadersWaiting",instance="sick"}', value: 1}
          - {labels: '{alertname="AicacheSourceThrottling",instance="sick"}', value: 1}
