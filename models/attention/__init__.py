"""Attention over a packed row, and over the sampler's KV cache."""
