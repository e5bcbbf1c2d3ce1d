# Rules for TRL's DPOTrainer: gradwatch run --attach --config dpo.yml ...
# The limits are starting points.
scalars:
  # The policy has collapsed, or has turned to gibberish.
  - name: entropy
    jump: 5
    severity: critical
  # This is beta times the log-ratio to the reference, and stands in for the KL. Far below zero, the
  # policy is unlearning the chosen answers along with the rejected ones.
  - name: rewards/chosen
    below: -5
  # The margin keeps growing when the policy fits the pairs by heart.
  - name: rewards/margins
    above: 15
