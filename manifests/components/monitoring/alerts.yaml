apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: perdure
  namespace: perdure-system
spec:
  groups:
    - name: perdure-workflows
      rules:
        - alert: PerdureRunsStalled
          expr: sum by (namespace, task_queue) (perdure_runs_stalled) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Runs on {{ $labels.task_queue }} need a person: perdure list --stalled -n {{ $labels.namespace }}"
        - alert: PerdureBacklogOld
          expr: max by (namespace, task_queue) (perdure_task_queue_backlog_age_seconds) > 300
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Tasks on {{ $labels.task_queue }} wait for workers: perdure queues -n {{ $labels.namespace }}"
        - alert: PerdureRunsHeldBack
          expr: sum by (namespace) (perdure_runs_held_back) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Runs in {{ $labels.namespace }} take too much of etcd, and stand still. Purge their finished runs.
        - alert: PerdureNamespaceFilling
          expr: >-
            sum by (namespace) (perdure_namespace_stored_bytes)
            / min by (namespace) (perdure_namespace_budget_bytes) > 0.8
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }} has used 80% of its budget in etcd. Shorten its retention, or purge."
        - alert: PerdureNamespaceRefused
          expr: max by (namespace) (perdure_namespace_over_budget) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.namespace }} is past its budget in etcd, so its starts and signals are refused."
    - name: perdure-engine
      rules:
        - alert: PerdureShardsUnowned
          expr: (sum(perdure_history_shards) or vector(0)) < 256
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Some workflows have no History host, and stand still. Check the controller's pods, and etcd.
        - alert: PerdureQueueLagging
          expr: max by (queue) (perdure_history_queue_lag_seconds) > 30
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: History's {{ $labels.queue }} queue is overdue. Check the controller's CPU and its log.
        - alert: PerdureLogTailLong
          expr: max(perdure_history_log_bytes) > 15 * 2^20
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A host's commit log is full, so commits cost more. Check the controller's CPU and its log.
        - alert: PerdureCommitsSlow
          expr: histogram_quantile(0.99, sum by (le) (rate(perdure_store_commit_seconds_bucket[5m]))) > 0.25
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Every step waits for a commit, and commits are slow. Check etcd's disks.
        - alert: PerdureStoreFailing
          expr: sum(rate(perdure_store_failures_total{error!="GuardFailed"}[2m])) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The store keeps failing calls. Check that etcd has a quorum, and space.
        - alert: PerdureDatabaseUnavailable
          expr: max(perdure_database_unavailable) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The database is unavailable, so lists fail and finished runs pile up in etcd. Check PostgreSQL.
        - alert: PerdureMoveLagging
          expr: max(perdure_database_move_lag_seconds) > 900
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Finished runs are not leaving etcd. Check PostgreSQL, and that every server has --database.
        - alert: PerdureEtcdWillFill
          expr: min(perdure_store_seconds_until_full) < 7 * 86400
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: At this rate and retention, etcd refuses starts in {{ $value | humanizeDuration }}. Add a database.
        - alert: PerdureEtcdFilling
          expr: max(perdure_etcd_used_bytes / perdure_etcd_quota_bytes) > 0.6
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: etcd is over 60% full, and at 70% starts are refused. Shorten retention, purge, or raise the quota.
        - alert: PerdureStartsRefused
          expr: max(perdure_etcd_refusing_starts) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: New workflows are refused, because etcd is nearly full. Purge finished runs, or raise the quota.
