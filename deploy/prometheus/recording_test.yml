# promtool test rules recording_test.yml
rule_files:
  - recording.yml

tests:
  - name: two nodes of one job count once, their parts add, and the worse verdict stands
    interval: 1m
    input_series:
      - { series: 'gradwatch_steps_total{instance="a", training_job="llama"}', values: 0+120x10 }
      - { series: 'gradwatch_steps_total{instance="b", training_job="llama"}', values: 0+120x10 }
      - { series: 'gradwatch_layer_grad_norm_squared{instance="a", training_job="llama", layer="head"}', values: 9x10 }
      - { series: 'gradwatch_layer_grad_norm_squared{instance="b", training_job="llama", layer="head"}', values: 16x10 }
      - { series: 'gradwatch_ranks_connected{instance="a", training_job="llama"}', values: 8x10 }
      - { series: 'gradwatch_ranks_connected{instance="b", training_job="llama"}', values: 7x10 }
      - { series: 'gradwatch_ranks_connected{instance="b", training_job="bert"}', values: 1x10 }
      # It has ended, so it is not counted.
      - { series: 'gradwatch_ranks_connected{instance="b", training_job="t5"}', values: 0x10 }
      - { series: 'gradwatch_verdict{instance="b", training_job="t5", verdict="finished"}', values: 1x10 }
      - { series: 'gradwatch_verdict{instance="a", training_job="llama", verdict="healthy"}', values: 1x10 }
      - { series: 'gradwatch_verdict{instance="b", training_job="llama", verdict="stalled"}', values: 1x10 }
      - { series: 'gradwatch_verdict{instance="b", training_job="bert", verdict="healthy"}', values: 1x10 }
      - { series: 'gradwatch_verdict{instance="b", training_job="bert", verdict="diverged"}', values: 0x10 }
      - { series: 'gradwatch_incident_active{instance="a", training_job="llama", kind="stall", severity="critical"}', values: 1x10 }
      - { series: 'gradwatch_incident_active{instance="b", training_job="llama", kind="rank_lost", severity="critical"}', values: 1x10 }
    promql_expr_test:
      - expr: training_job:gradwatch_steps:rate5m
        eval_time: 10m
        exp_samples:
          - { labels: 'training_job:gradwatch_steps:rate5m{training_job="llama"}', value: 2 }
      - expr: training_job_layer:gradwatch_grad_norm:root_sum
        eval_time: 10m
        exp_samples:
          - { labels: 'training_job_layer:gradwatch_grad_norm:root_sum{training_job="llama", layer="head"}', value: 5 }
      - expr: verdict:gradwatch_jobs:count
        eval_time: 10m
        exp_samples:
          - { labels: 'verdict:gradwatch_jobs:count{verdict="healthy"}', value: 1 }
          - { labels: 'verdict:gradwatch_jobs:count{verdict="stalled"}', value: 1 }
      - expr: severity:gradwatch_jobs_with_incident:count
        eval_time: 10m
        exp_samples:
          - { labels: 'severity:gradwatch_jobs_with_incident:count{severity="critical"}', value: 1 }
      - expr: fleet:gradwatch_ranks_connected:sum
        eval_time: 10m
        exp_samples:
          - { labels: fleet:gradwatch_ranks_connected:sum, value: 16 }

  - name: the overflow share is that of the steps counted
    interval: 1m
    input_series:
      # Every step after the first scrape overflows. The ratio of the two rates is 120% at 2m.
      - { series: 'gradwatch_steps_total{training_job="llama"}', values: 100+10x4 }
      - { series: 'gradwatch_overflow_steps_total{training_job="llama"}', values: 10+10x4 }
      - { series: 'gradwatch_ranks_connected{training_job="llama"}', values: 1x4 }
      - { series: 'gradwatch_steps_total{training_job="bert"}', values: 0+40x4 }
      - { series: 'gradwatch_overflow_steps_total{training_job="bert"}', values: 0 0 20 20 20 }
      - { series: 'gradwatch_ranks_connected{training_job="bert"}', values: 1x4 }
      # Its daemon starts again from nothing.
      - { series: 'gradwatch_steps_total{training_job="gpt"}', values: 900 1000 5 10 15 }
      - { series: 'gradwatch_overflow_steps_total{training_job="gpt"}', values: 0 0 5 10 15 }
      - { series: 'gradwatch_ranks_connected{training_job="gpt"}', values: 1x4 }
    promql_expr_test:
      - expr: training_job:gradwatch_overflow_steps:ratio5m
        eval_time: 2m
        exp_samples:
          - { labels: 'training_job:gradwatch_overflow_steps:ratio5m{training_job="llama"}', value: 1 }
          - { labels: 'training_job:gradwatch_overflow_steps:ratio5m{training_job="bert"}', value: 0.25 }
      - expr: training_job:gradwatch_overflow_steps:ratio5m
        eval_time: 4m
        exp_samples:
          - { labels: 'training_job:gradwatch_overflow_steps:ratio5m{training_job="llama"}', value: 1 }
          - { labels: 'training_job:gradwatch_overflow_steps:ratio5m{training_job="bert"}', value: 0.125 }

  - name: a node that the job has left does not speak for it
    interval: 1m
    input_series:
      # It has a NaN on a, runs again on b from minute 2, and ends there in minute 5.
      - { series: 'gradwatch_ranks_connected{instance="a", training_job="llama"}', values: 8 0x5 }
      - { series: 'gradwatch_last_step_timestamp_seconds{instance="a", training_job="llama"}', values: 0 30x5 }
      - { series: 'gradwatch_step_overflow{instance="a", training_job="llama"}', values: 0 1x5 }
      - { series: 'gradwatch_loss{instance="a", training_job="llama"}', values: 9x6 }
      - { series: 'gradwatch_ranks_connected{instance="b", training_job="llama"}', values: _ _ 8 8 8 0 0 }
      - { series: 'gradwatch_last_step_timestamp_seconds{instance="b", training_job="llama"}', values: _ _ 120 180 240 270 270 }
      - { series: 'gradwatch_step_overflow{instance="b", training_job="llama"}', values: _ _ 0x4 }
      - { series: 'gradwatch_loss{instance="b", training_job="llama"}', values: _ _ 2x4 }
    promql_expr_test:
      - expr: training_job:gradwatch_step_overflow:max
        eval_time: 1m
        exp_samples:
          - { labels: 'training_job:gradwatch_step_overflow:max{training_job="llama"}', value: 1 }
      - expr: training_job:gradwatch_loss:max
        eval_time: 3m
        exp_samples:
          - { labels: 'training_job:gradwatch_loss:max{training_job="llama"}', value: 2 }
      - expr: training_job:gradwatch_running_finite:bool
        eval_time: 3m
        exp_samples:
          - { labels: 'training_job:gradwatch_running_finite:bool{training_job="llama"}', value: 1 }
      - expr: training_job:gradwatch_loss:max
        eval_time: 6m
        exp_samples:
          - { labels: 'training_job:gradwatch_loss:max{training_job="llama"}', value: 2 }
      - expr: training_job:gradwatch_step_overflow:max
        eval_time: 6m
        exp_samples:
          - { labels: 'training_job:gradwatch_step_overflow:max{training_job="llama"}', value: 0 }
      - expr: training_job:gradwatch_running_finite:bool
        eval_time: 6m
        exp_samples:
          - { labels: 'training_job:gradwatch_running_finite:bool{training_job="llama"}', value: 0 }
