"""Real training runs that show what each method learns: `python -m benchmarks.learning`."""
