"""The machinery that every method shares: processes, passes, updates, references, and the run's folder."""
