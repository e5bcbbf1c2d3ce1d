# The settings of `gradwatch serve`, `run` and `replay`, given with --config. Every value here is
# its default, so keep only the lines that you change. docs/runbook.md says how each is used.

# A job with no progress for this long is a warning, and critical after four times that.
# A time is in ms, s, m, h, d or w: 90s, 10m, 1h30m.
stall_after: 120s

# A norm above this is a spike, and an explosion if it stays there for three steps.
# At this default, it must also be 100 times the run's calmest norms.
grad_norm_limit: 1e4
# A spike is this many times the median norm of the last 128 steps.
grad_spike_factor: 6
# Or one tensor's gradient is this many times its usual size.
layer_spike_factor: 20

# How far the loss must rise above its best value to count as diverged: 0.1 is from 2.0 to 2.2.
# The rise must also be this share of the loss's fall since the start.
divergence_margin: 0.1
# How many steps the loss must stay that high.
divergence_steps: 30
# Whether the loss is meant to fall: minimize, or other for RL and GANs. Left out, it is inferred.
# objective: minimize

# A block's output has grown when its RMS is above this limit, and this many times its earlier size.
activation_rms_limit: 30
activation_growth_factor: 20
# Attention logits have grown when their bound is above this, and four times its first value.
attention_logit_limit: 1000
# Adam's second moment is out of date when the gradient is this many times what it expects.
update_surprise_limit: 2.3
# A router has collapsed when it leaves this share of its experts idle.
idle_expert_share: 0.125

# Steps in a row with all gradients zero, with no update applied, or with a learning rate of zero.
# The last only warns at first, since it may be planned.
not_learning_steps: 25
# Steps in a row with one tensor's gradient absent, zero or vanishing.
dead_gradient_steps: 30

# A value is near the top of its format at this share of the largest.
headroom_share: 0.5
# Under fp16, this share of the gradient may round to zero.
underflow_share: 0.25

# A rank stands apart when its own gradient is this many times its peers'.
rank_outlier_factor: 10
# The loss scale has collapsed when it has fallen by this factor from where it had settled.
loss_scale_fall: 1024

# Rules on the job's own numbers. docs/guide.md describes them, and scalars/ has examples.
scalars: []
#  - {name: entropy, below: 0.02, severity: critical}

# A severity for a kind, in place of warning and critical: {rank_lost: warning}
severity: {}
# Kinds that are never raised: [headroom]
silence: []
# Tensors and modules that raise no warning of their own: ["pooler.*"]
silence_tensors: []

# Changes for the jobs whose name matches a glob. The first match counts.
jobs: {}
#  "llama-*":
#    stall_after: 10m
#    severity: {dead_gradient: critical}
