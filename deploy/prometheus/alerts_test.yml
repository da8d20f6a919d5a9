# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy system, with a standby that is behind and faults that are long past
    interval: 1m
    input_series:
      - {series: 'up{job="tallygate", instance="a"}', values: 1x120}
      - {series: 'process_start_time_seconds{job="tallygate", instance="a"}', values: 1x110 2x10}
      - {series: 'process_open_fds{job="tallygate", instance="a"}', values: 70x120}
      - {series: 'process_max_fds{job="tallygate", instance="a"}', values: 100x120}
      - {series: 'tallygate_stage_records_total{stage="filter", outcome="read"}', values: 0+10x120}
      - {series: 'tallygate_stage_records_total{stage="map", outcome="dead"}', values: 0 5x120}
      - {series: 'tallygate_stage_records_total{stage="match", outcome="read"}', values: 0+10x120}
      - {series: 'tallygate_stage_records_total{stage="alert", outcome="dead"}', values: 0 5x120}
      - {series: 'tallygate_stage_lag_records{stage="match", role="standby"}', values: 9000x120}
      - {series: 'tallygate_stage_lag_records{stage="match", role="active"}', values: 0x110 9000x10}
      - {series: 'tallygate_ingest_failures_total{database="shop", shard="0"}', values: 0x114 1x6}
      - {series: 'tallygate_gate_refused_connections_total{instance="a"}', values: 0 5x120}
      - {series: 'tallygate_gate_checked_records_total{topic="orders"}', values: 0+10x120}
      - {series: 'tallygate_gate_failed_records_total{topic="orders"}', values: 0+4x120}
      - {series: 'tallygate_unverifiable_keys{rule="booked"}', values: 0x110 3x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 2h, exp_samples: []}

  - name: every process is down
    interval: 1m
    input_series:
      - {series: 'up{job="tallygate", instance="a"}', values: 1 0x10}
    alert_rule_test:
      - {alertname: TallygateDown, eval_time: 2m, exp_alerts: []}
      - alertname: TallygateDown
        eval_time: 3m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: {summary: No Tallygate process answers.}}]

  - name: all else goes wrong
    interval: 1m
    input_series:
      - {series: 'up{job="tallygate", instance="a"}', values: 1x20}
      - {series: 'up{job="tallygate", instance="b"}', values: 0x20}
      - {series: 'process_start_time_seconds{job="tallygate", instance="a"}', values: 0+60x20}
      - {series: 'process_open_fds{job="tallygate", instance="a"}', values: 90x20}
      - {series: 'process_max_fds{job="tallygate", instance="a"}', values: 100x20}
      - {series: 'tallygate_stage_records_total{stage="filter", outcome="read"}', values: 0+10x20}
      - {series: 'tallygate_stage_records_total{stage="map", outcome="dead"}', values: 0x10 1x10}
      - {series: 'tallygate_stage_records_total{stage="alert", outcome="dead"}', values: 0x10 1x10}
      - {series: 'tallygate_stage_lag_records{stage="map", role="active", partition="0"}', values: 600x20}
      - {series: 'tallygate_stage_lag_records{stage="map", role="active", partition="1"}', values: 600x20}
      - {series: 'tallygate_ingest_failures_total{database="shop", shard="0"}', values: 0+2x20}
      - {series: 'tallygate_gate_refused_connections_total{instance="a"}', values: 0+1x20}
      - {series: 'tallygate_gate_checked_records_total{topic="orders"}', values: 0+10x20}
      - {series: 'tallygate_gate_failed_records_total{topic="orders"}', values: 0+6x20}
      - {series: 'tallygate_unverifiable_keys{rule="booked"}', values: 3x20}
    promql_expr_test:
      - expr: sum without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="TallygateProcessDown", instance="b"}'}
          - {value: 1, labels: '{alertname="TallygateRestarting", instance="a"}'}
          - {value: 1, labels: '{alertname="TallygateFileHandles", instance="a"}'}
          - {value: 1, labels: '{alertname="TallygateStageMissing", stage="match"}'}
          - {value: 1, labels: '{alertname="TallygateStageLagging", stage="map"}'}
          - {value: 1, labels: '{alertname="TallygateDeadLetters", stage="map"}'}
          - {value: 1, labels: '{alertname="TallygateUnverifiableKeys", rule="booked"}'}
          - {value: 1, labels: '{alertname="TallygateNoticesUndelivered"}'}
          - {value: 1, labels: '{alertname="TallygateCaptureFailing", database="shop", shard="0"}'}
          - {value: 1, labels: '{alertname="TallygateGateRefusing", instance="a"}'}
          - {value: 1, labels: '{alertname="TallygateMostRecordsFail", topic="orders"}'}
