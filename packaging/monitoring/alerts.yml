# Prometheus alert rules. AicacheDown expects the scrape job to be called aicache.
groups:
  - name: aicache
    rules:
      - alert: AicacheDown
        expr: up{job="aicache"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no metrics, so its mount may be gone."
          action: Run `aicache doctor MOUNTPOINT` there.

      - alert: AicacheReadsFailing
        expr: increase(aicache_read_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Jobs on {{ $labels.instance }} got read errors."
          action: The mount's log names the files. They changed under their readers, or the source stayed away too long.

      - alert: AicacheSourceUnreachable
        expr: aicache_source_reachable == 0 and aicache_reads_waiting > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Reads on {{ $labels.instance }} wait for a source that does not answer."
          action: Restore the source or its credentials before --source-timeout runs out.

      - alert: AicacheRestarting
        expr: changes(aicache_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The serving process on {{ $labels.instance }} keeps restarting."
          action: The mount's log says how each one ended.

      - alert: AicacheDiskFailing
        expr: aicache_disk_state{state=~"not .*"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk tier on {{ $labels.instance }} is {{ $labels.state }}."
          action: Free space on the cache disk, or replace it. Reads go on from the source.

      - alert: AicacheDiskDamaged
        expr: increase(aicache_disk_damaged_blocks_total[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "The cache disk on {{ $labels.instance }} returns damaged blocks."
          action: They were fetched again. Unless the host has just lost power, check the disk's health.

      - alert: AicacheSharedCacheUnusable
        expr: aicache_shared_usable == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has set its shared cache aside."
          action: Restore the store. Until then, every node reads from the source.

      - alert: AicacheReadersWaiting
        expr: rate(aicache_read_wait_seconds_total[5m]) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Readers on {{ $labels.instance }} keep waiting for the source."
          action: "`aicache stats MOUNTPOINT --watch` says why."

      - alert: AicacheSourceThrottling
        expr: rate(aicache_source_throttled_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The source tells {{ $labels.instance }} to slow down."
          action: Raise the source's request limit, or spread the nodes' load with --source-bandwidth.
