# For `promtool test rules`. Each alert has one series that must fire it, and a near miss that must not.
rule_files: [../../packaging/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="sheen",instance="dead"}', values: 0x40}
      - {series: 'up{job="other",instance="dead"}', values: 0x40}
      - {series: 'sheen_map_replica{target="half",replica="0"}', values: 1x40}
      - {series: 'sheen_map_replica{target="half",replica="1"}', values: 1x40}
      - {series: 'sheen_target_up{target="half",replica="0"}', values: 1x40}
      - {series: 'sheen_target_leads{target="half",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="half",replica="0"}', values: 1x40}
      # Two of three are in sync, and the third is catching up.
      - {series: 'sheen_map_replica{target="two",replica="0"}', values: 1x40}
      - {series: 'sheen_map_replica{target="two",replica="1"}', values: 1x40}
      - {series: 'sheen_map_replica{target="two",replica="2"}', values: 1x40}
      - {series: 'sheen_target_up{target="two",replica="0"}', values: 1x40}
      - {series: 'sheen_target_up{target="two",replica="1"}', values: 1x40}
      - {series: 'sheen_target_up{target="two",replica="2"}', values: 1x40}
      - {series: 'sheen_target_leads{target="two",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="two",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="two",replica="1"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="two",replica="2"}', values: 1x20 0x19}
      # The other replica runs, but is not in sync.
      - {series: 'sheen_map_replica{target="resyncs",replica="0"}', values: 1x40}
      - {series: 'sheen_map_replica{target="resyncs",replica="1"}', values: 1x40}
      - {series: 'sheen_target_up{target="resyncs",replica="0"}', values: 1x40}
      - {series: 'sheen_target_up{target="resyncs",replica="1"}', values: 1x40}
      - {series: 'sheen_target_leads{target="resyncs",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="resyncs",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="resyncs",replica="1"}', values: 1x20 0x19}
      # It never had another replica, and two members of the MGT report it.
      - {series: 'sheen_map_replica{target="only",replica="0",instance="a"}', values: 1x40}
      - {series: 'sheen_map_replica{target="only",replica="0",instance="b"}', values: 1x40}
      - {series: 'sheen_target_up{target="only",replica="0"}', values: 1x40}
      - {series: 'sheen_target_leads{target="only",replica="0"}', values: 1x40}
      - {series: 'sheen_target_in_sync{target="only",replica="0"}', values: 1x40}
      - {series: 'sheen_target_up{target="failed",replica="0"}', values: 0x40}
      # The MGS reported itself, and then died.
      - {series: 'sheen_map_replica{target="MGT",replica="0"}', values: 1x5 stale}
      - {series: 'sheen_target_in_sync{target="behind"}', values: 0x40}
      - {series: 'sheen_target_in_sync{target="lately"}', values: 1x20 0x19}
      - {series: 'sheen_raft_term{target="flaps"}', values: 1+1x40}
      - {series: 'sheen_raft_term{target="once"}', values: 1x35 2x4}
      - {series: 'sheen_target_size_bytes{target="full"}', values: 100x40}
      - {series: 'sheen_target_available_bytes{target="full"}', values: 9x40}
      - {series: 'sheen_target_size_bytes{target="roomy"}', values: 100x40}
      - {series: 'sheen_target_available_bytes{target="roomy"}', values: 11x40}
      - {series: 'sheen_target_inodes{kind="ost",target="full"}', values: 91x40}
      - {series: 'sheen_target_free_inodes{kind="ost",target="full"}', values: 9x40}
      - {series: 'sheen_target_inodes{kind="ost",target="roomy"}', values: 89x40}
      - {series: 'sheen_target_free_inodes{kind="ost",target="roomy"}', values: 11x40}
      - {series: 'sheen_ost_checksum_errors_total{target="rots"}', values: 0x20 1x19}
      - {series: 'sheen_ost_checksum_errors_total{target="rotted"}', values: 5x40}
      - {series: 'sheen_ost_prunable_bytes{target="stalls"}', values: 9x40}
      - {series: 'sheen_ost_pruned_bytes_total{target="stalls"}', values: 7x40}
      - {series: 'sheen_ost_prunable_bytes{target="prunes"}', values: 9x40}
      - {series: 'sheen_ost_pruned_bytes_total{target="prunes"}', values: 7+1x40}
      - {series: 'sheen_target_request_seconds_bucket{target="slow",op="read",le="1.0"}', values: 0+90x40}
      - {series: 'sheen_target_request_seconds_bucket{target="slow",op="read",le="2.5"}', values: 0+100x40}
      - {series: 'sheen_target_request_seconds_bucket{target="slow",op="read",le="+Inf"}', values: 0+100x40}
      - {series: 'sheen_target_request_seconds_bucket{target="scrubs",op="maintenance",le="2.5"}', values: 0+9x40}
      - {series: 'sheen_target_request_seconds_bucket{target="scrubs",op="maintenance",le="+Inf"}', values: 0+9x40}
      - {series: 'sheen_target_requests_in_flight{target="stuck"}', values: 3x40}
      - {series: 'sheen_target_request_seconds_count{target="stuck",op="read"}', values: 8x40}
      - {series: 'sheen_target_requests_in_flight{target="busy"}', values: 3x40}
      - {series: 'sheen_target_request_seconds_count{target="busy",op="read"}', values: 8+1x40}
      - {series: 'sheen_target_request_seconds_count{target="busy",op="write"}', values: 8x40}
      - {series: 'sheen_target_request_failures_total{target="fails"}', values: 0+1x40}
      - {series: 'sheen_target_request_failures_total{target="once"}', values: 0x37 1x2}
      - {series: 'sheen_client_calls_in_flight{instance="hangs"}', values: 1x40}
      - {series: 'sheen_client_calls_in_flight{instance="busy"}', values: 1x40}
      - {series: 'sheen_client_call_seconds_count{instance="busy",op="read"}', values: 0+1x40}
      - {series: 'sheen_mdt_evictions_total{target="evicts"}', values: 0x37 1x2}
      - {series: 'sheen_mdt_evictions_total{target="earlier"}', values: 0x5 1x34}
      - {series: 'sheen_rail_up{instance="detours",server="a",nid="1"}', values: 0x40}
      - {series: 'sheen_rail_up{instance="detours",server="a",nid="2"}', values: 1x40}
      - {series: 'sheen_rail_up{instance="detours",server="dead",nid="3"}', values: 0x40}
      - {series: 'sheen_rail_fallback{instance="detours"}', values: 1x40}
      - {series: 'sheen_rail_fallback{instance="direct"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, target, replica, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {value: 1, labels: '{alertname="SheenEndpointDown",instance="dead"}'}
          - {value: 1, labels: '{alertname="SheenReplicaDown",target="half",replica="1"}'}
          - {value: 1, labels: '{alertname="SheenReplicaDown",target="failed",replica="0"}'}
          - {value: 1, labels: '{alertname="SheenTargetDown",target="MGT"}'}
          - {value: 1, labels: '{alertname="SheenNoRedundancy",target="half"}'}
          - {value: 1, labels: '{alertname="SheenNoRedundancy",target="resyncs"}'}
          - {value: 1, labels: '{alertname="SheenReplicaBehind",target="behind"}'}
          - {value: 1, labels: '{alertname="SheenLeaderFlapping",target="flaps"}'}
          - {value: 1, labels: '{alertname="SheenSpaceLow",target="full"}'}
          - {value: 1, labels: '{alertname="SheenObjectsLow",target="full"}'}
          - {value: 1, labels: '{alertname="SheenChecksumErrors",target="rots"}'}
          - {value: 1, labels: '{alertname="SheenCleanupStalled",target="stalls"}'}
          - {value: 1, labels: '{alertname="SheenTargetSlow",target="slow"}'}
          - {value: 1, labels: '{alertname="SheenTargetStuck",target="stuck"}'}
          - {value: 1, labels: '{alertname="SheenRequestsFailing",target="fails"}'}
          - {value: 1, labels: '{alertname="SheenClientStuck",instance="hangs"}'}
          - {value: 1, labels: '{alertname="SheenClientEvicted",target="evicts"}'}
          - {value: 1, labels: '{alertname="SheenRailDown",instance="detours"}'}
          - {value: 1, labels: '{alertname="SheenFallbackToTcp",instance="detours"}'}
