# Prometheus alert rules for Sheen. docs/reference/metrics.md says what to do about each.
# SheenEndpointDown expects the scrape job to be named `sheen`; the others work with any name.
groups:
  - name: sheen-availability
    rules:
      - alert: SheenEndpointDown
        expr: up{job="sheen"} == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "The server or mount at {{ $labels.instance }} does not answer"
      - alert: SheenReplicaDown
        expr: |
          max by (fs, target, replica) (sheen_map_replica or sheen_target_up + 1)
            unless on (fs, target, replica) sheen_target_up == 1
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.fs }}-{{ $labels.target }} is down"
      - alert: SheenTargetDown
        expr: |
          max by (fs, target) (last_over_time(sheen_map_replica[1d]))
            unless on (fs, target) (sheen_target_leads == 1 and sheen_target_in_sync == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.fs }}-{{ $labels.target }} serves, so calls that need it wait"
      - alert: SheenNoRedundancy
        expr: |
          count by (fs, target) (max by (fs, target, replica) (sheen_target_in_sync) == 1) == 1
            and count by (fs, target) (max by (fs, target, replica) (sheen_map_replica)) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Only one replica of {{ $labels.fs }}-{{ $labels.target }} is in sync"
      - alert: SheenReplicaBehind
        expr: sheen_target_in_sync == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.fs }}-{{ $labels.target }} is not in sync"
      - alert: SheenLeaderFlapping
        expr: max by (fs, target) (changes(sheen_raft_term[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} keeps electing leaders"

  - name: sheen-storage
    rules:
      - alert: SheenSpaceLow
        expr: min by (fs, target) (sheen_target_available_bytes / sheen_target_size_bytes) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} has {{ $value | humanizePercentage }} of its space left"
      - alert: SheenObjectsLow
        expr: |
          min by (fs, target) (
            sheen_target_free_inodes{kind="ost"} / (sheen_target_free_inodes + sheen_target_inodes)
          ) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The index of {{ $labels.fs }}-{{ $labels.target }} is nearly full"
      - alert: SheenChecksumErrors
        expr: increase(sheen_ost_checksum_errors_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.fs }}-{{ $labels.target }} holds damaged data"
      - alert: SheenCleanupStalled
        expr: sheen_ost_prunable_bytes > 0 and increase(sheen_ost_pruned_bytes_total[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} does not free the space of deleted snapshots"

  - name: sheen-service
    rules:
      - alert: SheenTargetSlow
        expr: |
          histogram_quantile(0.99, sum by (fs, target, replica, le) (
            rate(sheen_target_request_seconds_bucket{op!="maintenance"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 100 takes {{ $labels.fs }}-{{ $labels.target }} over a second"
      - alert: SheenTargetStuck
        expr: |
          sheen_target_requests_in_flight > 0
            unless on (fs, target, replica) rate(sheen_target_request_seconds_count[2m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} has requests, and answers none"
      - alert: SheenRequestsFailing
        expr: rate(sheen_target_request_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} keeps answering with errors"
      - alert: SheenClientStuck
        expr: |
          sheen_client_calls_in_flight > 0
            unless on (instance) rate(sheen_client_call_seconds_count[2m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Calls hang at {{ $labels.instance }}"
      - alert: SheenClientEvicted
        expr: increase(sheen_mdt_evictions_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.fs }}-{{ $labels.target }} has suspended or evicted a client"

  - name: sheen-network
    rules:
      - alert: SheenRailDown
        expr: sheen_rail_up == 0 and on (instance, server) sheen_rail_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.nid }}, and uses another rail"
      - alert: SheenFallbackToTcp
        expr: sheen_rail_fallback == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reaches {{ $labels.server }} over TCP, and not RDMA"
