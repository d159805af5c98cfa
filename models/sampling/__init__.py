"""The sampler's interface, and the built-in decoding loop."""
