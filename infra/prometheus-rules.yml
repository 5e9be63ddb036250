groups:
  - name: backtrail
    rules:
      - alert: BacktrailEventsExpired
        expr: increase(backtrail_expired_events_total[1h]) > 0 or (backtrail_expired_events_total > 0 unless backtrail_expired_events_total offset 1h)
        labels: {severity: page}
        annotations:
          summary: Kafka deleted events before they were archived. Add workers, or raise the topic's retention.
      - alert: BacktrailWorkerBlocked
        expr: backtrail_blocked == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A worker, a watcher or the alerter is waiting for Kafka, the object store or ClickHouse. Its /readyz says which.
      - alert: BacktrailNoWorker
        expr: absent(backtrail_lag_events)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No worker is being scraped, so nothing is archived or checked.
      - alert: BacktrailNoAlerter
        expr: absent(backtrail_alerts_delivered_total)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No alerter is being scraped, so violations page nobody.
      - alert: BacktrailFallingBehind
        expr: sum(backtrail_lag_events) > 100000 and sum(delta(backtrail_lag_events[15m])) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The backlog is growing. Add workers, or use --engine confluent.
      - alert: BacktrailArchiveLag
        expr: sum(backtrail_archive_lag_events) > 3600 * (sum(rate(backtrail_events_total[1h])) + 1)
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: A restart would read more than an hour of events again.
      - alert: BacktrailEvaluatorFallingBehind
        expr: sum by (evaluator) (backtrail_watch_lag_runs) > 100 and sum by (evaluator) (delta(backtrail_watch_lag_runs[15m])) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: An evaluator cannot keep up. Lower its `sample`, or add watchers.
      - alert: BacktrailDeadLetters
        expr: increase(backtrail_dead_letters_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: Records were set aside. `backtrail dead-letters` says why.
      - alert: BacktrailOneClickHouseReplica
        expr: increase(backtrail_unreplicated_inserts_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: Rows went to one ClickHouse replica of two. `backtrail doctor` says whether the other has caught up.
      - alert: BacktrailAlertsUndelivered
        expr: increase(backtrail_alerts_retried_total[15m]) > 10 or increase(backtrail_alerts_dropped_total[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: The alerter cannot reach a route, or a route refuses its alerts.
