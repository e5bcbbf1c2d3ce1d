# Rules for TRL's GRPOTrainer and RLOOTrainer: gradwatch run --attach --config grpo.yml ...
# The limits are starting points.
scalars:
  # The policy has stopped exploring, or has turned to gibberish.
  - name: entropy
    below: 0.02
    jump: 5
    severity: critical
  # It has left the reference far behind. TRL logs this only if beta is above 0.
  - name: kl
    above: 1
  # The rollout engine and the trainer disagree on the log-probabilities of the same tokens.
  # TRL logs this only with vLLM.
  - name: sampling/sampling_logp_difference/mean
    above: 0.1
