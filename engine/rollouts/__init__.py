"""From rows to groups of rewarded trajectories, by the built-in sampler or a vLLM server."""
