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
