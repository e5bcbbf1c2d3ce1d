# The daemon decides what is an incident, and holds each one in /metrics for five minutes at least.
# These rules only pass that on. keep_firing_for, which needs Prometheus 2.42, keeps an alert up when
# the daemon ends with its job. Put the address of your copy of the docs before each runbook_url.
groups:
  - name: gradwatch-incidents
    interval: 1s
    rules:
      # Every node of a job raises the incident. This keeps the one with the best claim to its origin.
      # Daemons that push their alerts say more in them, so those are not sent a second time.
      - record: origin:gradwatch_incident_first_step:max
        expr: >-
          max by (owner, training_job, attempt, kind, severity, rank, host, phase, tensor, id, details, link) (
            gradwatch_incident_first_step
            and bottomk by (owner, training_job, attempt, kind, severity) (1, gradwatch_incident_precedence))
          unless on (owner, training_job) min by (owner, training_job) (gradwatch_alerts_pushed) == 1

      - alert: GradwatchOverflow
        expr: origin:gradwatch_incident_first_step:max{kind="overflow", severity!="info"}
        keep_firing_for: 5m
        labels: &labels
          # The Prometheus Operator gives a team the alerts that have its namespace.
          namespace: "{{ $labels.owner }}"
          # These go into the annotations.
          id: ""
          details: ""
          link: ""
        annotations:
          summary: &summary >-
            {{ $labels.kind }} in {{ $labels.training_job }} at step {{ printf "%.0f" $value }}
            {{- with $labels.rank }}, rank {{ . }}{{ end }}
            {{- with $labels.host }} on {{ . }}{{ end }}
            {{- with $labels.phase }}, {{ . }}{{ end }}
            {{- with $labels.tensor }}, {{ . }}{{ end }}
            {{- with printf "bottomk(1, gradwatch_safe_checkpoint_step and on (instance, attempt) gradwatch_incident_first_step{id=%q})" $labels.id | query }};
            safe checkpoint {{ . | first | label "path" }}{{ end }}
          id: &id "{{ $labels.id }}"
          details: &details "{{ $labels.details }}"
          link: &link "{{ $labels.link }}"
          description: A loss, gradient or parameter is not finite.
          runbook_url: docs/runbook.md#overflow

      - alert: GradwatchLossScaleCollapse
        expr: origin:gradwatch_incident_first_step:max{kind="loss_scale_collapse", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The loss scaler cannot find a scale that works.
          runbook_url: docs/runbook.md#loss_scale_collapse

      - alert: GradwatchGradSpike
        expr: origin:gradwatch_incident_first_step:max{kind="grad_spike", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The gradient jumped.
          runbook_url: docs/runbook.md#grad_spike

      - alert: GradwatchGradExplosion
        expr: origin:gradwatch_incident_first_step:max{kind="grad_explosion", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The gradient norm keeps growing, or stays over its limit.
          runbook_url: docs/runbook.md#grad_explosion

      - alert: GradwatchLossSpike
        expr: origin:gradwatch_incident_first_step:max{kind="loss_spike", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The loss jumped.
          runbook_url: docs/runbook.md#loss_spike

      - alert: GradwatchDivergence
        expr: origin:gradwatch_incident_first_step:max{kind="divergence", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The loss has left its best level and stays away.
          runbook_url: docs/runbook.md#divergence

      - alert: GradwatchNotLearning
        expr: origin:gradwatch_incident_first_step:max{kind="not_learning", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: All gradients are zero, no update is applied, or no weight moves.
          runbook_url: docs/runbook.md#not_learning

      - alert: GradwatchDeadGradient
        expr: origin:gradwatch_incident_first_step:max{kind="dead_gradient", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A trainable tensor gets no gradient.
          runbook_url: docs/runbook.md#dead_gradient

      - alert: GradwatchHeadroom
        expr: origin:gradwatch_incident_first_step:max{kind="headroom", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Values are near the limits of their format.
          runbook_url: docs/runbook.md#headroom

      - alert: GradwatchRankOutlier
        expr: origin:gradwatch_incident_first_step:max{kind="rank_outlier", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: One rank's gradients keep differing from its peers'.
          runbook_url: docs/runbook.md#rank_outlier

      - alert: GradwatchReplicaMismatch
        expr: origin:gradwatch_incident_first_step:max{kind="replica_mismatch", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Copies that must be equal are not.
          runbook_url: docs/runbook.md#replica_mismatch

      - alert: GradwatchStall
        expr: origin:gradwatch_incident_first_step:max{kind="stall", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The job makes no progress.
          runbook_url: docs/runbook.md#stall

      - alert: GradwatchRankLost
        expr: origin:gradwatch_incident_first_step:max{kind="rank_lost", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Ranks ended without a goodbye.
          runbook_url: docs/runbook.md#rank_lost

      - alert: GradwatchCrash
        expr: origin:gradwatch_incident_first_step:max{kind="crash", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A rank raised an exception, or the job's command failed.
          runbook_url: docs/runbook.md#crash

      - alert: GradwatchUnwatched
        expr: origin:gradwatch_incident_first_step:max{kind="unwatched", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: The job goes on, but gradwatch does not see all of it.
          runbook_url: docs/runbook.md#unwatched

      - alert: GradwatchStuckWeights
        expr: origin:gradwatch_incident_first_step:max{kind="stuck_weights", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Some weights get gradients and do not change.
          runbook_url: docs/runbook.md#stuck_weights

      - alert: GradwatchUnclearedGradients
        expr: origin:gradwatch_incident_first_step:max{kind="uncleared_gradients", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Each step's gradients are added to those of the steps before.
          runbook_url: docs/runbook.md#uncleared_gradients

      - alert: GradwatchActivationGrowth
        expr: origin:gradwatch_incident_first_step:max{kind="activation_growth", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A block's output has grown far above its earlier size.
          runbook_url: docs/runbook.md#activation_growth

      - alert: GradwatchAttentionLogits
        expr: origin:gradwatch_incident_first_step:max{kind="attention_logits", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A block's attention logits have grown very large.
          runbook_url: docs/runbook.md#attention_logits

      - alert: GradwatchUpdateSpike
        expr: origin:gradwatch_incident_first_step:max{kind="update_spike", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Adam's update of a weight jumped.
          runbook_url: docs/runbook.md#update_spike

      - alert: GradwatchRouterCollapse
        expr: origin:gradwatch_incident_first_step:max{kind="router_collapse", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A router leaves experts idle.
          runbook_url: docs/runbook.md#router_collapse

      - alert: GradwatchResumeMismatch
        expr: origin:gradwatch_incident_first_step:max{kind="resume_mismatch", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: A resumed job does not go on from where it was.
          runbook_url: docs/runbook.md#resume_mismatch

      - alert: GradwatchScalar
        expr: origin:gradwatch_incident_first_step:max{kind="scalar", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: One of the job's own numbers breaks a rule.
          runbook_url: docs/runbook.md#scalar

      - alert: GradwatchCorruption
        expr: origin:gradwatch_incident_first_step:max{kind="corruption", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Two runs of one computation differ in some bit.
          runbook_url: docs/runbook.md#corruption

      - alert: GradwatchDiscardedGradients
        expr: origin:gradwatch_incident_first_step:max{kind="discarded_gradients", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Some micro-batches' gradients are thrown away.
          runbook_url: docs/runbook.md#discarded_gradients

      - alert: GradwatchDuplicateData
        expr: origin:gradwatch_incident_first_step:max{kind="duplicate_data", severity!="info"}
        keep_firing_for: 5m
        labels: *labels
        annotations:
          summary: *summary
          id: *id
          details: *details
          link: *link
          description: Data-parallel ranks draw the same batches.
          runbook_url: docs/runbook.md#duplicate_data

  - name: gradwatch-health
    rules:
      - alert: GradwatchDaemonDown
        expr: up{job="gradwatch"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The daemon at {{ $labels.instance }} does not answer, so its ranks are not watched
          runbook_url: docs/runbook.md#a-daemon-is-down

      # The second part is for a job that had dropped records before its first scrape.
      - alert: GradwatchRecordsDropped
        expr: >-
          sum by (owner, training_job) (
            increase(gradwatch_records_dropped_total[10m]) > 0
            or (gradwatch_records_dropped_total unless gradwatch_records_dropped_total offset 10m)
          ) > 0
        labels: { severity: warning, namespace: "{{ $labels.owner }}" }
        annotations:
          summary: Some steps of {{ $labels.training_job }} never reached a daemon
          runbook_url: docs/runbook.md#records-are-dropped

      - alert: GradwatchStoreFailing
        expr: gradwatch_store_healthy == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The daemon at {{ $labels.instance }} still alerts, but saves nothing
          runbook_url: docs/runbook.md#the-store-is-failing

      - alert: GradwatchArchiveFailing
        expr: gradwatch_archive_healthy == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The daemon at {{ $labels.instance }} cannot write the archive
          runbook_url: docs/runbook.md#the-archive-is-failing

      - alert: GradwatchClientsLimited
        expr: rate(gradwatch_streams_refused_total[5m]) + rate(gradwatch_batches_slowed_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The daemon at {{ $labels.instance }} keeps refusing or slowing a client
          runbook_url: docs/runbook.md#clients-are-limited
