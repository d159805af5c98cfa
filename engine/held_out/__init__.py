"""Whether a run worked: its figures on each held-out row, their changes beside the noise, and what those say."""
