# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 15s

tests:
  - name: two nodes give one alert, which outlives their daemons for five minutes
    interval: 1m
    input_series:
      - series: gradwatch_incident_active{instance="a", training_job="llama", kind="overflow", severity="critical"}
        values: 0 0 1 stale
      - series: gradwatch_incident_active{instance="b", training_job="llama", kind="overflow", severity="critical"}
        values: 0 0 1 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: GradwatchOverflow, exp_alerts: [] }
      - eval_time: 2m
        alertname: GradwatchOverflow
        exp_alerts: &overflow
          - exp_labels: { training_job: llama, kind: overflow, severity: critical }
            exp_annotations:
              summary: llama has a non-finite loss, gradient or parameter
      - { eval_time: 7m, alertname: GradwatchOverflow, exp_alerts: *overflow }
      - { eval_time: 9m, alertname: GradwatchOverflow, exp_alerts: [] }
      - { eval_time: 2m, alertname: GradwatchGradExplosion, exp_alerts: [] }

  - name: a loss scaler's skipped steps alert nobody
    interval: 1m
    input_series:
      - series: gradwatch_incident_active{training_job="llama", kind="overflow", severity="info"}
        values: 1 1 1
    alert_rule_test:
      - { eval_time: 2m, alertname: GradwatchOverflow, exp_alerts: [] }

  - name: an explosion alerts for its own job only
    interval: 1m
    input_series:
      - series: gradwatch_incident_active{training_job="llama", kind="grad_explosion", severity="critical"}
        values: 0 1
      - series: gradwatch_incident_active{training_job="bert", kind="grad_explosion", severity="critical"}
        values: 0 0
    alert_rule_test:
      - eval_time: 1m
        alertname: GradwatchGradExplosion
        exp_alerts:
          - exp_labels: { training_job: llama, kind: grad_explosion, severity: critical }
            exp_annotations:
              summary: The gradient norm of llama has exploded

  - name: every other kind alerts under its own name and severity
    interval: 1m
    input_series:
      - series: gradwatch_incident_active{training_job="llama", kind="stall", severity="warning"}
        values: 0 1
      - series: gradwatch_incident_active{training_job="llama", kind="overflow", severity="critical"}
        values: 0 1
    alert_rule_test:
      - eval_time: 1m
        alertname: GradwatchIncident
        exp_alerts:
          - exp_labels: { training_job: llama, kind: stall, severity: warning }
            exp_annotations:
              summary: llama has a stall incident
