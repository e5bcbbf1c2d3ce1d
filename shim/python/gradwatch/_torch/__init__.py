"""All that knows PyTorch and the trainers."""
