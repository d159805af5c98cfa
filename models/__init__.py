"""Loading, scoring and sampling; every difference between model families. Internal; `forktune` is the public API."""
