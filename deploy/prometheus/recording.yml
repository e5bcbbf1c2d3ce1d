# A job is its owner and its name. Ranks of an older release give no owner.
# Every node of a job exports the same job-wide values, from the vote, so these take their max. What
# a node exports only for its own ranks is summed.
groups:
  - name: gradwatch-jobs
    # As often as the scrapes: a daemon that ends with its job may tell of the end in only one.
    interval: 5s
    rules:
      # The nodes that speak for a job. A node that the job has left holds its old values for 15
      # minutes. So these are the nodes with ranks, or else those that saw its last minute of steps.
      - record: instance:gradwatch_current:info
        expr: >-
          1 + 0 * (
            gradwatch_ranks_connected > 0
            or on (owner, training_job) (
              gradwatch_last_step_timestamp_seconds >= on (owner, training_job) group_left ()
              (max by (owner, training_job) (gradwatch_last_step_timestamp_seconds) - 60))
            or on (owner, training_job) gradwatch_ranks_connected)

      # These hold their last value after a NaN, and after the job's end.
      - record: training_job:gradwatch_step:max
        expr: max by (owner, training_job) (gradwatch_step and instance:gradwatch_current:info)
      - record: training_job:gradwatch_step_overflow:max
        expr: max by (owner, training_job) (gradwatch_step_overflow and instance:gradwatch_current:info)
      - record: training_job:gradwatch_loss:max
        expr: max by (owner, training_job) (gradwatch_loss and instance:gradwatch_current:info)
      - record: training_job:gradwatch_grad_norm:max
        expr: max by (owner, training_job) (gradwatch_grad_norm and instance:gradwatch_current:info)
      - record: training_job:gradwatch_grad_norm_peak:max
        expr: max by (owner, training_job) (gradwatch_grad_norm_peak and instance:gradwatch_current:info)
      - record: training_job:gradwatch_loss_scale:max
        expr: max by (owner, training_job) (gradwatch_loss_scale and instance:gradwatch_current:info)
      - record: training_job:gradwatch_learning_rate:max
        expr: max by (owner, training_job) (gradwatch_learning_rate and instance:gradwatch_current:info)
      - record: training_job:gradwatch_world_size:max
        expr: max by (owner, training_job) (gradwatch_world_size and instance:gradwatch_current:info)
      - record: training_job:gradwatch_activation_rms_max:max
        expr: max by (owner, training_job) (gradwatch_activation_rms_max and instance:gradwatch_current:info)
      - record: training_job:gradwatch_attention_logit_max:max
        expr: max by (owner, training_job) (gradwatch_attention_logit_max and instance:gradwatch_current:info)
      - record: training_job:gradwatch_update_rms_max:max
        expr: max by (owner, training_job) (gradwatch_update_rms_max and instance:gradwatch_current:info)
      - record: training_job:gradwatch_update_relative_max:max
        expr: max by (owner, training_job) (gradwatch_update_relative_max and instance:gradwatch_current:info)
      - record: training_job:gradwatch_update_surprise_max:max
        expr: max by (owner, training_job) (gradwatch_update_surprise_max and instance:gradwatch_current:info)
      - record: training_job:gradwatch_experts_idle_ratio:max
        expr: max by (owner, training_job) (gradwatch_experts_idle_ratio and instance:gradwatch_current:info)
      - record: training_job:gradwatch_weights_stuck:max
        expr: max by (owner, training_job) (gradwatch_weights_stuck and instance:gradwatch_current:info)
      - record: training_job_layer:gradwatch_grad_norm:root_sum
        expr: >-
          sqrt(sum by (owner, training_job, layer) (
            gradwatch_layer_grad_norm_squared and ignoring (layer) instance:gradwatch_current:info))

      - record: training_job:gradwatch_ranks_connected:sum
        expr: sum by (owner, training_job) (gradwatch_ranks_connected)
      - record: training_job:gradwatch_running:bool
        expr: training_job:gradwatch_ranks_connected:sum > bool 0
      # 1 while the held values above are those of the present.
      - record: training_job:gradwatch_running_finite:bool
        expr: >-
          training_job:gradwatch_running:bool * (1 - training_job:gradwatch_step_overflow:max)
          or training_job:gradwatch_running:bool

      - record: training_job:gradwatch_steps:rate5m
        expr: max by (owner, training_job) (rate(gradwatch_steps_total[5m]) and instance:gradwatch_current:info)
      - record: training_job:gradwatch_overflow_steps:rate5m
        expr: max by (owner, training_job) (rate(gradwatch_overflow_steps_total[5m]) and instance:gradwatch_current:info)
      # Not the ratio of those two: rate() extrapolates each counter by a different amount. This
      # divides one node's counts between the same two scrapes, so it has no value across a reset.
      - record: training_job:gradwatch_overflow_steps:ratio5m
        expr: >-
          max by (owner, training_job) (
            (gradwatch_overflow_steps_total - min_over_time(gradwatch_overflow_steps_total[5m]))
            / (gradwatch_steps_total - min_over_time(gradwatch_steps_total[5m]) > 0)
            and instance:gradwatch_current:info
            unless resets(gradwatch_steps_total[5m]) > 0)

      - record: training_job_kind_severity:gradwatch_incident_active:max
        expr: max by (owner, training_job, kind, severity) (gradwatch_incident_active)
      # Each incident from the node with the best claim to its origin, with its command and its page.
      - record: origin_details:gradwatch_incident_first_step:max
        expr: >-
          max by (owner, training_job, attempt, kind, severity, rank, host, phase, tensor, details, link) (
            gradwatch_incident_first_step and
            bottomk by (owner, training_job, attempt, kind, severity) (1, gradwatch_incident_precedence))
      # One series for each job: where its nodes differ, the worst verdict stands.
      - record: training_job_verdict:gradwatch_verdict:worst
        expr: >-
          max by (owner, training_job, verdict) (gradwatch_verdict{verdict="diverged"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="crashed"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="not learning"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="stalled"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="unwatched"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="recovered"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="unsure"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="interrupted"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="finished"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="healthy"} == 1)
          or on (owner, training_job) max by (owner, training_job, verdict) (gradwatch_verdict{verdict="no data"} == 1)
      - record: training_job_verdict:gradwatch_verdict:timestamp
        expr: timestamp(training_job_verdict:gradwatch_verdict:worst)

      # When a node last told of a job, and of a checkpoint. One that it has stopped calling safe has
      # the earlier time. In this order, a scrape between the two rules cannot make it seem so.
      - record: instance:gradwatch_job:timestamp
        expr: max by (instance, owner, training_job) (timestamp(gradwatch_ranks_connected))
      - record: instance_path:gradwatch_safe_checkpoint_step:timestamp
        expr: timestamp(gradwatch_safe_checkpoint_step)

      # The fleet. These are in the same group so that they see this round's values.
      - record: verdict:gradwatch_jobs:count
        expr: >-
          count by (verdict) (
            training_job_verdict:gradwatch_verdict:worst
            and on (owner, training_job) training_job:gradwatch_running:bool == 1)
      - record: severity:gradwatch_jobs_with_incident:count
        expr: sum by (severity) (max by (owner, training_job, severity) (training_job_kind_severity:gradwatch_incident_active:max))
      - record: fleet:gradwatch_ranks_connected:sum
        expr: sum(training_job:gradwatch_ranks_connected:sum)
