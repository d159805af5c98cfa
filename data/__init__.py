"""From files to forks: sources, row formats, media, encoding and batching. Internal; `forktune` is the public API."""
