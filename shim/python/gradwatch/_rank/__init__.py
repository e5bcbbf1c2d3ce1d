"""A Watch's life, and what the job does about its incidents."""
