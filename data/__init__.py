"""From files to forks: sources, row layouts, media, encoding and batching. Internal; `forktune` is the public API."""
