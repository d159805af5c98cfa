"""Where a model's files are, and their digests."""
