# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 15s

tests:
  - name: three nodes give one alert that names the best origin, and outlives their daemons
    interval: 1m
    input_series:
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="overflow", severity="critical"}
        values: _ _ 1234567 stale
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="overflow", severity="critical"}
        values: _ _ 900 stale
      - series: gradwatch_incident_first_step{instance="b", training_job="llama", kind="overflow", severity="critical", rank="11", host="b", phase="backward", tensor="blocks.2"}
        values: _ _ 1234567 stale
      - series: gradwatch_incident_precedence{instance="b", training_job="llama", kind="overflow", severity="critical", rank="11", host="b", phase="backward", tensor="blocks.2"}
        values: _ _ 200 stale
      - series: gradwatch_incident_first_step{instance="c", training_job="llama", kind="overflow", severity="critical", rank="16", host="c", phase="backward", tensor="embed.weight"}
        values: _ _ 1234567 stale
      - series: gradwatch_incident_precedence{instance="c", training_job="llama", kind="overflow", severity="critical", rank="16", host="c", phase="backward", tensor="embed.weight"}
        values: _ _ 300 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: GradwatchOverflow, exp_alerts: [] }
      - eval_time: 2m
        alertname: GradwatchOverflow
        exp_alerts: &overflow
          - exp_labels: { training_job: llama, kind: overflow, severity: critical, rank: 11, host: b, phase: backward, tensor: blocks.2 }
            exp_annotations:
              summary: overflow in llama at step 1234567, rank 11 on b, backward, blocks.2
              <<: &plain { id: "", details: "", link: "" }
              description: A loss, gradient or parameter is not finite.
              runbook_url: docs/runbook.md#overflow
      - { eval_time: 7m, alertname: GradwatchOverflow, exp_alerts: *overflow }
      - { eval_time: 9m, alertname: GradwatchOverflow, exp_alerts: [] }
      - { eval_time: 2m, alertname: GradwatchGradExplosion, exp_alerts: [] }

  - name: owners, and attempts, have alerts of their own, each with its oldest safe checkpoint
    interval: 1m
    input_series:
      - series: gradwatch_incident_first_step{instance="a", owner="ada", training_job="train", attempt="2", id="k3", details="gradwatch explain k3", link="http://a/", kind="overflow", severity="critical"}
        values: 110
      - series: gradwatch_incident_precedence{instance="a", owner="ada", training_job="train", attempt="2", id="k3", details="gradwatch explain k3", link="http://a/", kind="overflow", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="b", owner="ada", training_job="train", attempt="2", id="k3", kind="overflow", severity="critical"}
        values: 110
      - series: gradwatch_incident_precedence{instance="b", owner="ada", training_job="train", attempt="2", id="k3", kind="overflow", severity="critical"}
        values: 2
      - series: gradwatch_safe_checkpoint_step{instance="a", owner="ada", training_job="train", attempt="2", path="/ada/100"}
        values: 100
      - series: gradwatch_safe_checkpoint_step{instance="b", owner="ada", training_job="train", attempt="2", path="/ada/80"}
        values: 80
      - series: gradwatch_incident_first_step{instance="c", owner="ada", training_job="train", attempt="1", id="m5", kind="overflow", severity="critical"}
        values: 110
      - series: gradwatch_incident_precedence{instance="c", owner="ada", training_job="train", attempt="1", id="m5", kind="overflow", severity="critical"}
        values: 3
      - series: gradwatch_safe_checkpoint_step{instance="a", owner="bob", training_job="train", attempt="7", path="/bob/5"}
        values: 5
    alert_rule_test:
      - eval_time: 0m
        alertname: GradwatchOverflow
        exp_alerts:
          - exp_labels: { owner: ada, namespace: ada, training_job: train, attempt: 2, kind: overflow, severity: critical }
            exp_annotations:
              summary: overflow in train at step 110; safe checkpoint /ada/80
              id: k3
              details: gradwatch explain k3
              link: http://a/
              description: A loss, gradient or parameter is not finite.
              runbook_url: docs/runbook.md#overflow
          - exp_labels: { owner: ada, namespace: ada, training_job: train, attempt: 1, kind: overflow, severity: critical }
            exp_annotations:
              summary: overflow in train at step 110
              id: m5
              details: ""
              link: ""
              description: A loss, gradient or parameter is not finite.
              runbook_url: docs/runbook.md#overflow

  - name: what the daemons push is sent from here only while one of them cannot
    interval: 1m
    input_series:
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="stall", severity="warning"}
        values: 0 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="stall", severity="warning"}
        values: 1 1
      - series: gradwatch_alerts_pushed{instance="a", training_job="llama"}
        values: 1 1
      - series: gradwatch_alerts_pushed{instance="b", training_job="llama"}
        values: 1 0
      - series: gradwatch_archive_healthy{instance="a"}
        values: 0 0 0
    alert_rule_test:
      - { eval_time: 0m, alertname: GradwatchStall, exp_alerts: [] }
      - eval_time: 1m
        alertname: GradwatchStall
        exp_alerts:
          - exp_labels: { training_job: llama, kind: stall, severity: warning }
            exp_annotations:
              summary: stall in llama at step 0
              <<: *plain
              description: The job makes no progress.
              runbook_url: docs/runbook.md#stall
      - eval_time: 2m
        alertname: GradwatchArchiveFailing
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The daemon at a cannot write the archive
              runbook_url: docs/runbook.md#the-archive-is-failing

  - name: a loss scaler's skipped steps alert nobody
    interval: 1m
    input_series:
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="overflow", severity="info"}
        values: 5 5 5
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="overflow", severity="info"}
        values: 1 1 1
    alert_rule_test:
      - { eval_time: 2m, alertname: GradwatchOverflow, exp_alerts: [] }

  - name: each other kind alerts under its own name, also at step 0
    interval: 1m
    input_series:
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="loss_scale_collapse", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="loss_scale_collapse", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="grad_spike", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="grad_spike", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="grad_explosion", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="grad_explosion", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="loss_spike", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="loss_spike", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="divergence", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="divergence", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="not_learning", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="not_learning", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="dead_gradient", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="dead_gradient", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="headroom", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="headroom", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="rank_outlier", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="rank_outlier", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="replica_mismatch", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="replica_mismatch", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="stall", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="stall", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="rank_lost", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="rank_lost", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="crash", severity="critical"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="crash", severity="critical"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="unwatched", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="unwatched", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="stuck_weights", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="stuck_weights", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="uncleared_gradients", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="uncleared_gradients", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="activation_growth", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="activation_growth", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="attention_logits", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="attention_logits", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="update_spike", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="update_spike", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="router_collapse", severity="warning"}
        values: 0
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="resume_mismatch", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="router_collapse", severity="warning"}
        values: 1
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="resume_mismatch", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="scalar", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="scalar", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="corruption", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="corruption", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="discarded_gradients", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="discarded_gradients", severity="warning"}
        values: 1
      - series: gradwatch_incident_first_step{instance="a", training_job="llama", kind="duplicate_data", severity="warning"}
        values: 0
      - series: gradwatch_incident_precedence{instance="a", training_job="llama", kind="duplicate_data", severity="warning"}
        values: 1
    alert_rule_test:
      - eval_time: 1m
        alertname: GradwatchStuckWeights
        exp_alerts:
          - exp_labels: { training_job: llama, kind: stuck_weights, severity: warning }
            exp_annotations:
              summary: stuck_weights in llama at step 0
              <<: *plain
              description: Some weights get gradients and do not change.
              runbook_url: docs/runbook.md#stuck_weights
      - eval_time: 1m
        alertname: GradwatchUnclearedGradients
        exp_alerts:
          - exp_labels: { training_job: llama, kind: uncleared_gradients, severity: warning }
            exp_annotations:
              summary: uncleared_gradients in llama at step 0
              <<: *plain
              description: Each step's gradients are added to those of the steps before.
              runbook_url: docs/runbook.md#uncleared_gradients
      - eval_time: 1m
        alertname: GradwatchActivationGrowth
        exp_alerts:
          - exp_labels: { training_job: llama, kind: activation_growth, severity: warning }
            exp_annotations:
              summary: activation_growth in llama at step 0
              <<: *plain
              description: A block's output has grown far above its earlier size.
              runbook_url: docs/runbook.md#activation_growth
      - eval_time: 1m
        alertname: GradwatchAttentionLogits
        exp_alerts:
          - exp_labels: { training_job: llama, kind: attention_logits, severity: warning }
            exp_annotations:
              summary: attention_logits in llama at step 0
              <<: *plain
              description: A block's attention logits have grown very large.
              runbook_url: docs/runbook.md#attention_logits
      - eval_time: 1m
        alertname: GradwatchUpdateSpike
        exp_alerts:
          - exp_labels: { training_job: llama, kind: update_spike, severity: warning }
            exp_annotations:
              summary: update_spike in llama at step 0
              <<: *plain
              description: Adam's update of a weight jumped.
              runbook_url: docs/runbook.md#update_spike
      - eval_time: 1m
        alertname: GradwatchRouterCollapse
        exp_alerts:
          - exp_labels: { training_job: llama, kind: router_collapse, severity: warning }
            exp_annotations:
              summary: router_collapse in llama at step 0
              <<: *plain
              description: A router leaves experts idle.
              runbook_url: docs/runbook.md#router_collapse
      - eval_time: 1m
        alertname: GradwatchResumeMismatch
        exp_alerts:
          - exp_labels: { training_job: llama, kind: resume_mismatch, severity: warning }
            exp_annotations:
              summary: resume_mismatch in llama at step 0
              <<: *plain
              description: A resumed job does not go on from where it was.
              runbook_url: docs/runbook.md#resume_mismatch
      - eval_time: 1m
        alertname: GradwatchScalar
        exp_alerts:
          - exp_labels: { training_job: llama, kind: scalar, severity: warning }
            exp_annotations:
              summary: scalar in llama at step 0
              <<: *plain
              description: One of the job's own numbers breaks a rule.
              runbook_url: docs/runbook.md#scalar
      - eval_time: 1m
        alertname: GradwatchCorruption
        exp_alerts:
          - exp_labels: { training_job: llama, kind: corruption, severity: warning }
            exp_annotations:
              summary: corruption in llama at step 0
              <<: *plain
              description: Two runs of one computation differ in some bit.
              runbook_url: docs/runbook.md#corruption
      - eval_time: 1m
        alertname: GradwatchDiscardedGradients
        exp_alerts:
          - exp_labels: { training_job: llama, kind: discarded_gradients, severity: warning }
            exp_annotations:
              summary: discarded_gradients in llama at step 0
              <<: *plain
              description: Some micro-batches' gradients are thrown away.
              runbook_url: docs/runbook.md#discarded_gradients
      - eval_time: 1m
        alertname: GradwatchDuplicateData
        exp_alerts:
          - exp_labels: { training_job: llama, kind: duplicate_data, severity: warning }
            exp_annotations:
              summary: duplicate_data in llama at step 0
              <<: *plain
              description: Data-parallel ranks draw the same batches.
              runbook_url: docs/runbook.md#duplicate_data
      - eval_time: 1m
        alertname: GradwatchLossScaleCollapse
        exp_alerts:
          - exp_labels: { training_job: llama, kind: loss_scale_collapse, severity: critical }
            exp_annotations:
              summary: loss_scale_collapse in llama at step 0
              <<: *plain
              description: The loss scaler cannot find a scale that works.
              runbook_url: docs/runbook.md#loss_scale_collapse
      - eval_time: 1m
        alertname: GradwatchGradSpike
        exp_alerts:
          - exp_labels: { training_job: llama, kind: grad_spike, severity: warning }
            exp_annotations:
              summary: grad_spike in llama at step 0
              <<: *plain
              description: The gradient jumped.
              runbook_url: docs/runbook.md#grad_spike
      - eval_time: 1m
        alertname: GradwatchGradExplosion
        exp_alerts:
          - exp_labels: { training_job: llama, kind: grad_explosion, severity: critical }
            exp_annotations:
              summary: grad_explosion in llama at step 0
              <<: *plain
              description: The gradient norm keeps growing, or stays over its limit.
              runbook_url: docs/runbook.md#grad_explosion
      - eval_time: 1m
        alertname: GradwatchLossSpike
        exp_alerts:
          - exp_labels: { training_job: llama, kind: loss_spike, severity: warning }
            exp_annotations:
              summary: loss_spike in llama at step 0
              <<: *plain
              description: The loss jumped.
              runbook_url: docs/runbook.md#loss_spike
      - eval_time: 1m
        alertname: GradwatchDivergence
        exp_alerts:
          - exp_labels: { training_job: llama, kind: divergence, severity: critical }
            exp_annotations:
              summary: divergence in llama at step 0
              <<: *plain
              description: The loss has left its best level and stays away.
              runbook_url: docs/runbook.md#divergence
      - eval_time: 1m
        alertname: GradwatchNotLearning
        exp_alerts:
          - exp_labels: { training_job: llama, kind: not_learning, severity: critical }
            exp_annotations:
              summary: not_learning in llama at step 0
              <<: *plain
              description: All gradients are zero, no update is applied, or no weight moves.
              runbook_url: docs/runbook.md#not_learning
      - eval_time: 1m
        alertname: GradwatchDeadGradient
        exp_alerts:
          - exp_labels: { training_job: llama, kind: dead_gradient, severity: warning }
            exp_annotations:
              summary: dead_gradient in llama at step 0
              <<: *plain
              description: A trainable tensor gets no gradient.
              runbook_url: docs/runbook.md#dead_gradient
      - eval_time: 1m
        alertname: GradwatchHeadroom
        exp_alerts:
          - exp_labels: { training_job: llama, kind: headroom, severity: warning }
            exp_annotations:
              summary: headroom in llama at step 0
              <<: *plain
              description: Values are near the limits of their format.
              runbook_url: docs/runbook.md#headroom
      - eval_time: 1m
        alertname: GradwatchRankOutlier
        exp_alerts:
          - exp_labels: { training_job: llama, kind: rank_outlier, severity: warning }
            exp_annotations:
              summary: rank_outlier in llama at step 0
              <<: *plain
              description: One rank's gradients keep differing from its peers'.
              runbook_url: docs/runbook.md#rank_outlier
      - eval_time: 1m
        alertname: GradwatchReplicaMismatch
        exp_alerts:
          - exp_labels: { training_job: llama, kind: replica_mismatch, severity: critical }
            exp_annotations:
              summary: replica_mismatch in llama at step 0
              <<: *plain
              description: Copies that must be equal are not.
              runbook_url: docs/runbook.md#replica_mismatch
      - eval_time: 1m
        alertname: GradwatchStall
        exp_alerts:
          - exp_labels: { training_job: llama, kind: stall, severity: warning }
            exp_annotations:
              summary: stall in llama at step 0
              <<: *plain
              description: The job makes no progress.
              runbook_url: docs/runbook.md#stall
      - eval_time: 1m
        alertname: GradwatchRankLost
        exp_alerts:
          - exp_labels: { training_job: llama, kind: rank_lost, severity: critical }
            exp_annotations:
              summary: rank_lost in llama at step 0
              <<: *plain
              description: Ranks ended without a goodbye.
              runbook_url: docs/runbook.md#rank_lost
      - eval_time: 1m
        alertname: GradwatchCrash
        exp_alerts:
          - exp_labels: { training_job: llama, kind: crash, severity: critical }
            exp_annotations:
              summary: crash in llama at step 0
              <<: *plain
              description: A rank raised an exception, or the job's command failed.
              runbook_url: docs/runbook.md#crash
      - eval_time: 1m
        alertname: GradwatchUnwatched
        exp_alerts:
          - exp_labels: { training_job: llama, kind: unwatched, severity: warning }
            exp_annotations:
              summary: unwatched in llama at step 0
              <<: *plain
              description: The job goes on, but gradwatch does not see all of it.
              runbook_url: docs/runbook.md#unwatched

  - name: a daemon that stays down alerts; one that restarts, and other targets, do not
    interval: 1m
    input_series:
      - { series: 'up{job="gradwatch", instance="a"}', values: 1 0 0 0 0 }
      - { series: 'up{job="gradwatch", instance="b"}', values: 1 1 0 1 1 }
      - { series: 'up{job="node", instance="a"}', values: 0 0 0 0 0 }
    alert_rule_test:
      - { eval_time: 2m30s, alertname: GradwatchDaemonDown, exp_alerts: [] }
      - eval_time: 4m
        alertname: GradwatchDaemonDown
        exp_alerts:
          - exp_labels: { job: gradwatch, instance: a, severity: warning }
            exp_annotations:
              summary: The daemon at a does not answer, so its ranks are not watched
              runbook_url: docs/runbook.md#a-daemon-is-down

  - name: dropped records alert for a while, also those from before the first scrape
    interval: 1m
    input_series:
      - { series: 'gradwatch_records_dropped_total{instance="a", training_job="llama"}', values: 0x19 7x20 }
      - { series: 'gradwatch_records_dropped_total{instance="b", training_job="llama"}', values: _x19 3x20 }
      - { series: 'gradwatch_records_dropped_total{instance="a", training_job="bert"}', values: _x19 3x20 }
      - { series: 'gradwatch_records_dropped_total{instance="a", training_job="whole"}', values: 0x40 }
    alert_rule_test:
      - { eval_time: 5m, alertname: GradwatchRecordsDropped, exp_alerts: [] }
      - eval_time: 22m
        alertname: GradwatchRecordsDropped
        exp_alerts:
          - exp_labels: { training_job: llama, severity: warning }
            exp_annotations:
              summary: Some steps of llama never reached a daemon
              runbook_url: docs/runbook.md#records-are-dropped
          - exp_labels: { training_job: bert, severity: warning }
            exp_annotations:
              summary: Some steps of bert never reached a daemon
              runbook_url: docs/runbook.md#records-are-dropped
      - { eval_time: 35m, alertname: GradwatchRecordsDropped, exp_alerts: [] }

  - name: a failing store alerts, and so do refusals that go on, but not one
    interval: 1m
    input_series:
      - { series: 'gradwatch_store_healthy{instance="a"}', values: 1 0x20 }
      - { series: 'gradwatch_store_healthy{instance="b"}', values: 1x20 }
      - { series: 'gradwatch_streams_refused_total{instance="a"}', values: 0+6x20 }
      - { series: 'gradwatch_batches_slowed_total{instance="a"}', values: 0x20 }
      - { series: 'gradwatch_streams_refused_total{instance="b"}', values: 0x12 1x8 }
      - { series: 'gradwatch_batches_slowed_total{instance="b"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: GradwatchStoreFailing
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The daemon at a still alerts, but saves nothing
              runbook_url: docs/runbook.md#the-store-is-failing
      - eval_time: 15m
        alertname: GradwatchClientsLimited
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The daemon at a keeps refusing or slowing a client
              runbook_url: docs/runbook.md#clients-are-limited
