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
          summary: "{{ $value }} failure domains are down. Until repair ends, one more loses data."
      - alert: RedfsDataUnreadable
        expr: redfs_cluster_unreadable_groups > 0
        labels: {severity: critical}
        annotations:
          summary: Some data cannot be read until nodes come back. redfs fsck names the files.
      - alert: RedfsRepairStuck
        expr: redfs_cluster_stuck_groups > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some data cannot be repaired or moved; redfs status says why.
      - alert: RedfsDegradedForLong
        expr: redfs_cluster_degraded_groups > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Some data has lacked its full protection for six hours.
      - alert: RedfsCompactionFailing
        expr: increase(redfs_meta_failed_moves_total[15m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Moving data keeps failing, so overwritten space is not coming back.
      - alert: RedfsDeletionsHeld
        expr: redfs_cluster_deletions_held == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The metadata may be old or foreign. Nothing is repaired or freed until redfs confirm.
      - alert: RedfsBackupFailing
        expr: redfs_cluster_backup_failed == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The metadata is not being backed up; redfs status says why.
      - alert: RedfsMetadataLostItsStandby
        expr: >-
          max(redfs_cluster_metadata_has_one_copy) == 1
          and min(min_over_time(redfs_cluster_metadata_has_one_copy[7d])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: PostgreSQL has no synchronous standby, so the metadata has one copy.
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
