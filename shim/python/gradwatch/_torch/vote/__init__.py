"""How the ranks agree on the flag and the norm."""
