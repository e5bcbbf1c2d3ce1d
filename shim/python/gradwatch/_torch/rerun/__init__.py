"""Keeping a step's batch, and running it again."""
