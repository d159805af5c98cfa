"""The loop, and what every method's step works with: models, micro-batches, updates, metrics and ranks."""
