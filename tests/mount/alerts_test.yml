# For `promtool test rules`: which alerts fire as a 4+2 cluster loses its parts.
rule_files: [../../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'redfs_meta_active{instance="m"}', values: 1x30 0x10}
      - {series: 'redfs_cluster_parity_shards{instance="m"}', values: 2x40}
      - {series: 'redfs_device_up{instance="m", failure_domain="a", device="1"}', values: 1x10 0x30}
      - {series: 'redfs_device_up{instance="m", failure_domain="a", device="2"}', values: 1x10 0x30}
      - {series: 'redfs_device_up{instance="m", failure_domain="b", device="3"}', values: 1x20 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="RedfsDeviceDown"}', value: 2}
      - expr: *firing
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="RedfsDeviceDown"}', value: 3}
          - {labels: '{alertname="RedfsNoDomainToSpare"}', value: 1}
          - {labels: '{alertname="RedfsNoActiveMetadataServer"}', value: 1}
