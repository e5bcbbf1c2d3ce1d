"""What the job does about its incidents: stop, name the batch, keep it, and run it again."""
