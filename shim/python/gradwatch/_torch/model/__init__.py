"""What the job is made of: its modules, parameters, shards, optimizers and devices."""
