# Prometheus's alert rules for a cluster. They expect the services' SANDKEEP_METRICS addresses in a job named `sandkeep`.

groups:
  - name: sandkeep
    rules:
      - alert: SandkeepServiceIsDown
        expr: up{job="sandkeep"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Look at that service's log."

      - alert: SandkeepHasNoReplica
        expr: absent(sandkeep_log_lag_seconds{service="guard"}) or absent(sandkeep_log_lag_seconds{service="policy"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No {{ $labels.service }} service is up, and every node needs one. Start it."

      - alert: SandkeepLogLags
        expr: sandkeep_log_lag_seconds > 10
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.node }} is behind the event log. Look at NATS and the way to it."

      # The median, since a call that waits for an approval takes as long as the person does.
      - alert: SandkeepVerdictsAreSlow
        expr: |
          histogram_quantile(0.5, sum by (le) (rate(sandkeep_request_duration_seconds_bucket{operation="judge"}[5m]))) > 0.1
          and sum(rate(sandkeep_tool_calls_total[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Most verdicts take over 100 ms. Look at the load on the guards and on NATS's disks.

      - alert: SandkeepRunsDoNotStart
        expr: |
          sum by (instance) (rate(sandkeep_request_errors_total{operation="start_run"}[5m]))
          > sum by (instance) (rate(sandkeep_runs_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Most runs fail to start at {{ $labels.instance }}. Start one there to see why."

      - alert: SandkeepDeniesMuch
        expr: rate(sandkeep_egress_denials_total[5m]) > 1 or rate(sandkeep_tool_denials_total[5m]) > 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.node }} sees over a denial a second. `sandkeep events --all` shows whose."

      - alert: SandkeepStoreIsOverItsCap
        expr: sandkeep_store_bytes > sandkeep_store_cap_bytes
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The store on {{ $labels.node }} stays over its cap. Delete snapshots, or raise snapshot.max_size."

      - alert: SandkeepDiskIsNearlyFull
        expr: sandkeep_store_free_bytes < 2^30
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The store on {{ $labels.node }} has under 1 GiB to grow. Free some space."

      - alert: SandkeepStoreIsDamaged
        expr: increase(sandkeep_store_losses_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The store on {{ $labels.node }} lost objects. Check its disk, and run `sandkeep snapshot verify`."

      - alert: SandkeepPushesFail
        expr: increase(sandkeep_request_errors_total{service="snapshot",operation="push"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A push failed at {{ $labels.instance }}, so a snapshot is only on its node. `sandkeep snapshot push` says why."
