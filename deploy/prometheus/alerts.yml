# Alerts about Tallygate itself. docs/guides/monitoring.md has the runbook for each.
groups:
  - name: tallygate
    rules:
      - alert: TallygateDown
        expr: absent(up{job="tallygate"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No Tallygate process answers.}

      - alert: TallygateProcessDown
        expr: up{job="tallygate"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer."}

      - alert: TallygateRestarting
        expr: changes(process_start_time_seconds{job="tallygate"}[30m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps restarting."}

      - alert: TallygateFileHandles
        expr: process_open_fds{job="tallygate"} / process_max_fds{job="tallygate"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is running out of file handles."}

      - alert: TallygateStageMissing
        expr: >-
          absent(tallygate_stage_records_total{stage="filter"}) or absent(tallygate_stage_records_total{stage="map"})
          or absent(tallygate_stage_records_total{stage="match"}) or absent(tallygate_stage_records_total{stage="alert"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No process runs the {{ $labels.stage }} stage."}

      - alert: TallygateStageLagging
        expr: sum by (stage) (tallygate_stage_lag_records{role="active"}) > 1000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.stage }} stage is behind its input."}

      - alert: TallygateDeadLetters
        expr: sum by (stage) (increase(tallygate_stage_records_total{stage!="alert", outcome="dead"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.stage }} stage could not process some records."}

      - alert: TallygateUnverifiableKeys
        expr: max by (rule) (tallygate_unverifiable_keys) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Rule {{ $labels.rule }} has keys that cannot be verified."}

      - alert: TallygateNoticesUndelivered
        expr: sum(increase(tallygate_stage_records_total{stage="alert", outcome="dead"}[1h])) > 0
        labels: {severity: critical}
        annotations: {summary: A receiver has not taken its notices.}

      - alert: TallygateCaptureFailing
        expr: sum by (database, shard) (increase(tallygate_ingest_failures_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Capture keeps failing on database {{ $labels.database }}, shard {{ $labels.shard }}."}

      - alert: TallygateGateRefusing
        expr: increase(tallygate_gate_refused_connections_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The gate at {{ $labels.instance }} is turning clients away."}

      - alert: TallygateMostRecordsFail
        expr: >-
          sum by (topic) (rate(tallygate_gate_failed_records_total[5m]))
          / sum by (topic) (rate(tallygate_gate_checked_records_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Most records on {{ $labels.topic }} break a rule."}
