# Prometheus alert rules for one RedFS cluster, whose scrape job is called "redfs".
groups:
  - name: redfs
    rules:
      - alert: RedfsProcessDown
        expr: up{job="redfs"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: RedfsProcessUnhealthy
        expr: redfs_healthy == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} is unhealthy; its /health says why."
      - alert: RedfsNoActiveMetadataServer
        expr: absent(redfs_meta_active == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No metadata server is active, so every mount waits.
      - alert: RedfsDeviceDown
        expr: redfs_device_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.node }} is down."
      - alert: RedfsDeviceFailed
        expr: redfs_device_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.node }} has failed; replace it."
      - alert: RedfsNoDomainToSpare
        expr: >-
          count by (instance) (count by (instance, failure_domain) (redfs_device_up == 0))
          >= on (instance) redfs_cluster_parity_shards
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} failure domains are down. Until they are repaired, one more loses data."
      - alert: RedfsCannotWrite
        expr: redfs_cluster_failure_domains_up <= redfs_cluster_parity_shards
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Too few failure domains are up to take writes.
      - alert: RedfsDeviceFilling
        expr: redfs_device_used_bytes / redfs_device_capacity_bytes > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A device of {{ $labels.node }} is {{ $value | humanizePercentage }} full."
      - alert: RedfsDamagedShards
        expr: increase(redfs_client_damaged_shard_reads_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has read damaged shards; run redfs fsck."
      - alert: RedfsMountFenced
        expr: increase(redfs_meta_fences_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A silent mount was fenced. What it had not yet committed is lost.
      - alert: RedfsSlowMetadata
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(redfs_meta_client_call_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One metadata call in a hundred takes over {{ $value | humanizeDuration }}."
