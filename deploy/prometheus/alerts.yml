# The daemon decides what is an incident, and holds each one in /metrics for five minutes at least.
# These rules only pass that on, once for each job however many nodes it has. keep_firing_for keeps
# an alert up when the daemon ends with its job.
groups:
  - name: gradwatch-incidents
    rules:
      - alert: GradwatchOverflow
        expr: max by (training_job, kind, severity) (gradwatch_incident_active{kind="overflow", severity!="info"}) > 0
        keep_firing_for: 5m
        annotations:
          summary: "{{ $labels.training_job }} has a non-finite loss, gradient or parameter"

      - alert: GradwatchGradExplosion
        expr: max by (training_job, kind, severity) (gradwatch_incident_active{kind="grad_explosion", severity!="info"}) > 0
        keep_firing_for: 5m
        annotations:
          summary: "The gradient norm of {{ $labels.training_job }} has exploded"

      - alert: GradwatchIncident
        expr: max by (training_job, kind, severity) (gradwatch_incident_active{kind!~"overflow|grad_explosion", severity!="info"}) > 0
        keep_firing_for: 5m
        annotations:
          summary: "{{ $labels.training_job }} has a {{ $labels.kind }} incident"
