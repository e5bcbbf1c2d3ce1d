# Rules for a mixture of experts. Use the names that your trainer logs, or give these with
# watch.scalar. Idle experts need no rule: they raise router_collapse.
scalars:
  # The balancing loss rises when a few experts take most of the tokens.
  - name: "*aux_loss"
    jump: 2
  # In nats, of the router's probabilities. Near zero, its choices no longer change.
  - name: "*router_entropy"
    below: 0.1
  # The share of the tokens that found their expert full.
  - name: "*dropped_tokens"
    above: 0.05
