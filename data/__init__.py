"""From files to forks: sources, row layouts, media, encoding and batching. Internal; `engine` is the public API."""
