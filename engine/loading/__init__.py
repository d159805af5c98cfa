"""Planning and loading a run's models, and building its rewards and its sampler."""
